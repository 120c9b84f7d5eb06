"""Turns a tensor or a sequence from the server into the arrays of a message, and back.

A tensor is one array. A sequence is cut into *runs* of elements that have the same shapes. Each run
is an array with a zero byte for each element, which gives the count even if elements are empty,
and then the elements' tensors, stacked.
"""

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
    """The arrays for a tensor, or for a sequence that is given as a list of its elements."""
    if isinstance(type_spec, fl.TensorType):
        return [_numeric(value)]
    elements = ([_numeric(x) for x in structs.flatten(element)] for element in value)
    arrays = []
    for _, alike in itertools.groupby(elements, lambda leaves: [x.shape for x in leaves]):
        run = list(alike)
        arrays.append(np.zeros(len(run), np.uint8))
        arrays += [np.stack(leaves) for leaves in zip(*run)]
    return arrays


def decoded(arrays: Sequence[np.ndarray], type_spec: fl.Type) -> np.ndarray | Column:
    """The value that the arrays stand for. It raises `Refusal` if they don't fit the type."""
    if isinstance(type_spec, fl.TensorType):
        _require(len(arrays) == 1)
        return _checked(arrays[0], type_spec, leading=())

    leaf_types = structs.leaf_types(type_spec.element)
    arrays_in_a_run = 1 + len(leaf_types)
    _require(len(arrays) % arrays_in_a_run == 0)
    rows_by_leaf: list[list[np.ndarray]] = [[] for _ in leaf_types]
    length = 0
    for start in range(0, len(arrays), arrays_in_a_run):
        counter, *stacks = arrays[start : start + arrays_in_a_run]
        length += counter.size
        for rows, stack, leaf_type in zip(rows_by_leaf, stacks, leaf_types):
            checked = _checked(stack, leaf_type, leading=(counter.size,))
            rows += [checked[row, ...] for row in range(counter.size)]
    return Column.of_sequences(type_spec, list(rows_by_leaf), [length])


def _numeric(value: Value) -> np.ndarray:
    """Replaces strings by zeros. No stage can read a string, so only its shape need travel."""
    array = np.asarray(value)
    return np.zeros(array.shape, np.uint8) if array.dtype == object else array


def _checked(array: np.ndarray, leaf_type: fl.TensorType, leading: tuple[int, ...]) -> np.ndarray:
    """Returns `array` if it fits the type, after first axes of the sizes in `leading`."""
    _require(array.shape[: len(leading)] == leading)
    _require(tensors.fits_shape(array.shape[len(leading) :], leaf_type.shape))
    if structs.is_string(leaf_type):
        return np.full(array.shape, "", object)
    _require(array.dtype == leaf_type.dtype)
    return array


def _require(fits: bool) -> None:
    if not fits:
        raise Refusal(MISFIT)
