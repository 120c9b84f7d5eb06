"""Calls the user's functions after a round, and takes their answers."""

import hashlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tff_jax._support.aliases import Row
from tff_jax.learning.algorithms.records import State
from tff_jax.learning.training.experiment import Progress
from tff_jax.learning.training.residence import DeviceState
from tff_jax_executor import api

Callback = Callable[[State, Row], bool | Mapping[str, Any] | None]


def call(
    callbacks: Sequence[Callback], residence: DeviceState, progress: Progress, before: State
) -> None:
    """Each sees the metrics that those before it added."""
    lent, row, ended_by = residence.lent(progress.state, before), progress.rows[-1], None
    for callback in callbacks:
        own = dict(row)
        answer = callback(lent, own)
        row = row | _added(own | dict(answer) if isinstance(answer, Mapping) else own, row)
        if getattr(answer, "dtype", type(answer)) == bool and answer:
            ended_by = ended_by or signature(callback)
    state = residence.returned(lent, progress.state)
    progress.state, progress.rows[-1], progress.ended_by = state, row, ended_by


def _added(answer: Mapping[str, Any], row: Row) -> Row:
    """What the run measured itself can't be changed."""
    added = {}
    for name in (name for name in answer if name not in row and answer[name] is not None):
        value = np.asarray(answer[name])
        kind = api.kind(value.dtype)
        if isinstance(name, str) and kind in "bifU":
            added[name] = (value.astype(float) if kind == "f" else value).tolist()
        else:
            warnings.warn(
                f"A callback's metric {name!r} is not recorded. Give it a text as its name, and a "
                "number, a text or an array as its value.",
                stacklevel=5,
            )
    return added


def signature(callback: Callback) -> str:
    """Tells it from others in a later process: its name, or what a lambda names and holds."""
    function = inspect.unwrap(getattr(callback, "func", callback))
    name = getattr(function, "__qualname__", type(function).__qualname__)
    code = getattr(function, "__code__", None)
    if code is None or not name.endswith("<lambda>"):
        return name
    constants = [x for x in code.co_consts if isinstance(x, int | float | str)]
    return f"{name} {hashlib.sha256(repr((code.co_names, constants)).encode()).hexdigest()[:8]}"
