"""Calls the user's functions after a round, and acts on what they return."""

import hashlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tff_jax._support.aliases import Row
from tff_jax.learning.algorithms.records import State
from tff_jax.learning.training.device_state import DeviceState
from tff_jax.learning.training.experiment import Progress
from tff_jax.learning.training.later import Later, now
from tff_jax_executor import api

Callback = Callable[[State, Row], bool | Mapping[str, Any] | None]


def call_all(
    callbacks: Sequence[Callback],
    device_state: DeviceState,
    progress: Progress,
    state_before: State | Later[State],
) -> None:
    """Calls each in turn on the last round, and puts what they changed into `progress`.

    A callback sees the metrics that those before it added.
    """
    if not callbacks:
        return
    state = device_state.lend(progress.state, now(state_before))
    row = progress.rows[-1]
    ended_by = None
    for callback in callbacks:
        own_row = dict(row)
        answer = callback(state, own_row)
        if isinstance(answer, Mapping):
            own_row = own_row | dict(answer)
        row = row | _new_metrics(own_row, row)
        if _is_true(answer) and ended_by is None:
            ended_by = signature(callback)
    progress.latest = device_state.take_back(state, progress.state)
    progress.rows[-1] = row
    progress.ended_by = ended_by


def has_ended(progress: Progress, callbacks: Sequence[Callback]) -> bool:
    """Whether one of these callbacks has ended the run. It stays ended while that one is given."""
    return progress.ended_by is not None and progress.ended_by in map(signature, callbacks)


def signature(callback: Callback) -> str:
    """Returns a text by which a later process can recognize the callback.

    That is its name. A lambda has none of its own, so it gets a digest of its names and constants.
    """
    function = inspect.unwrap(getattr(callback, "func", callback))
    name = getattr(function, "__qualname__", type(function).__qualname__)
    code = getattr(function, "__code__", None)
    if code is None or not name.endswith("<lambda>"):
        return name
    constants = [value for value in code.co_consts if isinstance(value, int | float | str)]
    digest = hashlib.sha256(repr((code.co_names, constants)).encode()).hexdigest()
    return f"{name} {digest[:8]}"


def _is_true(answer: Any) -> bool:
    """Whether it is Python's, NumPy's or JAX's `True`, and not merely a value that is truthy."""
    return getattr(answer, "dtype", type(answer)) == bool and bool(answer)


def _new_metrics(proposed: Mapping[str, Any], row: Row) -> Row:
    """Returns those that `row` lacks, as plain values. What the run measured can't be changed."""
    new = {}
    for name, given in proposed.items():
        if name in row or given is None:
            continue
        value = np.asarray(given)
        kind = api.kind(value.dtype)
        if not isinstance(name, str) or kind not in "bifU":
            warnings.warn(
                f"A callback's metric {name!r} is not recorded. Give it a text as its name, and a "
                "number, a text or an array as its value.",
                stacklevel=5,
            )
        elif kind == "f":
            new[name] = value.astype(float).tolist()
        else:
            new[name] = value.tolist()
    return new
