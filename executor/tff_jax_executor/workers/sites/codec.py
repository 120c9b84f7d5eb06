"""A tensor or a sequence from the server, as the arrays of a message and back."""

import itertools
from collections.abc import Sequence

import federated_language as fl
import numpy as np

from tff_jax_executor.values import tensors
from tff_jax_executor.values.columns import Column, Value
from tff_jax_proto import structs
from tff_jax_proto.sites.wire import Refusal

MISFIT = "The server's request doesn't fit the program."


def encoded(value: Value, type_spec: fl.Type) -> list[np.ndarray]:
    """A sequence is a list of its elements."""
    if isinstance(type_spec, fl.TensorType):
        return [_numeric(value)]
    elements = ([_numeric(x) for x in structs.flatten(element)] for element in value)
    arrays = []
    for _, alike in itertools.groupby(elements, lambda leaves: [x.shape for x in leaves]):
        rows = list(alike)
        arrays += [np.zeros(len(rows), np.uint8), *map(np.stack, zip(*rows))]
    return arrays


def _numeric(value: Value) -> np.ndarray:
    """No stage can read a string, so only its shape goes."""
    array = np.asarray(value)
    return np.zeros(array.shape, np.uint8) if array.dtype == object else array


def decoded(arrays: Sequence[np.ndarray], type_spec: fl.Type) -> np.ndarray | Column:
    if isinstance(type_spec, fl.TensorType):
        _require(len(arrays) == 1)
        return _checked(arrays[0], type_spec, ())
    types = structs.leaf_types(type_spec.element)
    leaves, count, step = [list[np.ndarray]() for _ in types], 0, len(types) + 1
    _require(len(arrays) % step == 0)
    for start in range(0, len(arrays), step):
        marks, *stacked = arrays[start : start + step]
        count += marks.size
        for rows, array, leaf in zip(leaves, stacked, types):
            checked = _checked(array, leaf, (marks.size,))
            rows += [checked[row, ...] for row in range(marks.size)]
    return Column.of_sequences(type_spec, list(leaves), [count])


def _checked(array: np.ndarray, leaf: fl.TensorType, first: tuple[int, ...]) -> np.ndarray:
    outer, inner = array.shape[: len(first)], array.shape[len(first) :]
    _require(outer == first and tensors.fits_shape(inner, leaf.shape))
    if structs.is_string(leaf):
        return np.full(array.shape, "", object)
    _require(array.dtype == leaf.dtype)
    return array


def _require(fits: bool) -> None:
    if not fits:
        raise Refusal(MISFIT)
