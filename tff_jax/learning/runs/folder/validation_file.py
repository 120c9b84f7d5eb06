"""`validation.json`: what a run was judged by, so that a sweep ranks only what is comparable.

A validation metric depends on more than the model: on the examples and their weights, and on the
function behind the metric's name. The file has digests of those. A private run keeps the digests
of its data in its checkpoints instead.
"""

import functools
import hashlib
import json
import numbers
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_jax._support import origins, trees
from tff_jax.data import _dataset
from tff_jax.data._dataset import FederatedData
from tff_jax.data._table import path_of
from tff_jax.learning.models.model import network_of
from tff_jax.learning.models.objectives import losses
from tff_jax.learning.models.objectives.metrics import Builtin
from tff_jax.learning.models.objectives.objective import Objective
from tff_jax.learning.runs.folder import checkpointer
from tff_jax.learning.training.experiment import Experiment
from tff_jax.learning.training.federations import federation_of
from tff_jax_proto.files import write_atomically

NAME = "validation.json"
_DEPTH = 6  # How far a function's parts, and their parts, are followed.
_PLAIN = numbers.Number | str | np.ndarray | jax.Array


class Criterion(NamedTuple):
    """What a run's validation metric measured, and on which examples."""

    monitor: str  # The column of `metrics.csv`.
    definition: str  # A digest of what that column computes.
    examples: str  # A digest of the validation set.
    labels: str | None  # The same without its inputs, if the metric compares outputs with labels.


def write(folder: Path, experiment: Experiment) -> None:
    """Writes the file, if the run has validation data."""
    if experiment.selection is None:
        return
    algorithm = experiment.algorithm
    data = experiment.evaluators.sets["validation"]
    column = experiment.selection.column
    origin = origins.of(algorithm)
    is_clustering = origin is not None and origin.name == "k_means"
    content = {
        "version": 1,
        "monitor": column,
        "definition": digest(_definition(network_of(algorithm.model).objective, column)),
    }
    if not algorithm.aggregator.privacy:
        content["examples"] = _dataset.digest(data)
        content["labels"] = None if is_clustering else _labels_digest(data)
    write_atomically(folder / NAME, (json.dumps(content, indent=2) + "\n").encode())


def read(folder: Path) -> Criterion | None:
    """Gives what `train` has just written, or `None` for a run without validation data."""
    if not (folder / NAME).exists():
        return None
    content = json.loads((folder / NAME).read_bytes())
    examples = content.get("examples") or checkpointer.settings_of(folder)["validation_digest"]
    return Criterion(content["monitor"], content["definition"], examples, content.get("labels"))


def digest(value: object) -> str:
    """Digests anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _labels_digest(data: FederatedData) -> str | None:
    """Digests the clients' sizes, their labels and the weights of their examples."""
    rows = federation_of(data).rows()
    if rows is None:  # Real sites have them.
        return None
    names = sorted(name for name in rows.table.numeric if path_of(name)[0] != "x")
    if not any(path_of(name)[0] == "y" for name in names):
        return None
    hashes = [hashlib.sha256(data.sizes.tobytes()) for _ in names]
    for piece in rows.pieces(*names):
        for name, each in zip(names, hashes):
            each.update(piece[name].tobytes())
    return digest([each.hexdigest() for each in hashes])


def _definition(objective: Objective, column: str) -> list[Any]:
    """Lists what the column's value depends on, besides the outputs and the examples."""
    name = column.removeprefix("validation_").removeprefix("personal_")
    if name == "loss":
        parts: list[Any] = [objective.loss, objective.class_weights]
    else:
        metric = objective.metrics.get(name)
        is_builtin = isinstance(metric, Builtin) or metric is losses.accuracy
        parts = [None if is_builtin else metric]
    return [name, objective.ignore_label, _described(parts, _DEPTH)]


def _described(value: Any, depth: int) -> Any:
    """Describes a function by its code and by the values that it holds, such as a smoothing."""
    if value is None or isinstance(value, numbers.Number | str):
        return str(value)
    if isinstance(value, np.ndarray | jax.Array):
        return hashlib.sha256(trees.to_array(value).tobytes()).hexdigest()
    if depth == 0 or isinstance(value, type | types.ModuleType):
        return getattr(value, "__name__", type(value).__name__)
    return [_described(part, depth - 1) for part in _parts(value)]


def _parts(value: Any) -> list[Any]:
    """Lists the values that a container, a function or another object is made of."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        held = list(map(_content, value.__closure__ or ()))
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        constants = [each for each in named if isinstance(each, _PLAIN)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *held, *constants]
    if hasattr(value, "__wrapped__"):  # As after jax.jit.
        return [value.__wrapped__]
    return [type(value).__name__, getattr(value, "__dict__", None)]


def _content(cell: types.CellType) -> Any:
    """Returns the value of a variable that a function closes over."""
    try:
        return cell.cell_contents
    except ValueError:  # The enclosing function never set that variable.
        return None
