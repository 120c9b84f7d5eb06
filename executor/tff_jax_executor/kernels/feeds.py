"""Moves columns into a compiled stage, and its outputs back into columns.

Buffers have spare rows, and counts are run-time values, so that new cohort sizes and dataset
lengths seldom compile anything.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.kernels import strategy
from tff_jax_executor.plan.rows import Feed
from tff_jax_executor.values import held
from tff_jax_executor.values.buffers import bucket
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Device, Target
from tff_jax_executor.values.stores import ArrayStore, ListStore, Part
from tff_jax_proto import structs

_SPARE_ROWS = 1 << 16  # The smallest buffer for a chunk's sequences has at most this many rows.


def feed(column: Column, kinds: Sequence[int], capacity: int, target: Target | None) -> Feed:
    """Makes a stage's argument from the column of a chunk, padded to `capacity` clients.

    `kinds` are the kinds of row that it has. Under a trace `target` is `None`.
    """
    store = column.store
    starts = column.starts
    lengths = column.lengths
    device = None if target is None else target.device
    if isinstance(store, ListStore):  # Only this chunk's rows are copied, one after another.
        rows = column.rows()
        if lengths is None:
            return Feed(store.pack(rows, kinds, capacity, device), None, None)
        starts = np.cumsum(lengths) - lengths
        packed = store.pack(rows, kinds, row_capacity(store, len(rows), target), device)
    else:  # The whole store stays on the device.
        assert isinstance(store, ArrayStore)
        packed = store.packed(device)
        packed = packed._replace(parts=tuple(packed.parts[kind] for kind in kinds))
        if len(kinds) > 1:
            packed = packed._replace(part_kinds=np.array(kinds, np.int32))
    if lengths is None:
        return Feed(packed, padded(starts, capacity), None)
    starts = padded(np.where(lengths > 0, starts, 0), capacity)
    if target is None:  # Under a trace, the clients of a chunk have one static length.
        return Feed(packed, starts, int(lengths[0]))
    return Feed(packed, starts, padded(lengths, capacity))


def row_capacity(store: ListStore, count: int, target: Target | None) -> int:
    """Returns the size of the buffer for `count` elements of a chunk's sequences."""
    if target is None:
        return max(count, 1)
    smallest = strategy.spare_bytes(target) // max(store.copied_bytes(), 1)
    return bucket(count, min(smallest, _SPARE_ROWS))


def padded(values: np.ndarray, capacity: int) -> np.ndarray:
    """Returns `values` as int32, with zeros after them up to `capacity`."""
    result = np.zeros(capacity, np.int32)
    result[: len(values)] = values
    return result


def is_on(value: Any, device: Device) -> bool:
    """Whether `value` is a JAX array on `device` alone."""
    return isinstance(value, jax.Array) and value.devices() == {device}


def on_device(value: Any, device: Device | None) -> Any:
    """Moves a JAX array to `device`. A NumPy array is left alone: a call transfers it faster."""
    if device is None or not isinstance(value, jax.Array) or is_on(value, device):
        return value
    return jax.device_put(value, device)


def placed(tensor: Any, device: Device | None) -> Any:
    """Does what `on_device` does, but gives a held array's one copy on that device."""
    if device and (known := held.of(tensor)):
        return known.on(device)
    return on_device(tensor, device)


def tensor_column(type_spec: fl.TensorType, array: Any, count: int) -> Column:
    """Makes a column of `count` clients, who have one row of `array` each."""
    return Column(type_spec, _store([type_spec], (array,)), np.arange(count), None)


def sequence_column(type_spec: fl.SequenceType, arrays: Any, lengths: np.ndarray) -> Column:
    """Makes a column of clients whose rows follow one another in `arrays`."""
    store = _store(structs.leaf_types(type_spec.element), tuple(arrays))
    return Column(type_spec, store, np.cumsum(lengths) - lengths, lengths)


def _store(types: list[fl.TensorType], part: Part) -> ArrayStore:
    return ArrayStore(types, [tuple(array.shape[1:] for array in part)], [part], None, None)


def _without_spare_rows(column: Column, store: ArrayStore) -> ArrayStore:
    end = column.rows().max(initial=0) + 1
    return _store(store.types, tuple(np.asarray(array)[:end] for array in store.parts[0]))


def join(
    pieces: Sequence[tuple[np.ndarray, Column]], device: Device | None, xp: ModuleType
) -> Column:
    """Joins the output columns of all chunks into one, in the cohort's order.

    Args:
        pieces: Each chunk's clients and its column.
        device: Where `jax.numpy` joins them.
        xp: NumPy to join them on the host, or `jax.numpy` to do so on `device`.
    """
    _, first = pieces[0]
    count = sum(len(clients) for clients, _ in pieces)
    starts, lengths = np.zeros((2, count), np.int64)
    # Each chunk numbers its kinds of row by itself, so they get new numbers here.
    shapes = sorted({shape for _, column in pieces for shape in column.store.shapes}, key=str)
    kind_of = {shape: kind for kind, shape in enumerate(shapes)}
    parts_by_kind: list[list[Part]] = [[] for _ in shapes]
    rows_by_kind = np.zeros(len(shapes), np.int32)
    kinds = []  # For each chunk, its rows' kinds.
    positions = []  # For each chunk, its rows' indexes in the joined parts.
    total_rows = 0
    for clients, column in pieces:
        store = column.store
        assert isinstance(store, ArrayStore)
        if xp is np and store.kinds is None:
            store = _without_spare_rows(column, store)
        part_kinds = np.array([kind_of[shape] for shape in store.shapes], np.int32)
        part_sizes = [len(part[0]) if part else 0 for part in store.parts]
        if store.kinds is None:
            row_kinds = np.repeat(part_kinds, part_sizes)
            row_positions: Any = np.arange(part_sizes[0], dtype=np.int32)
        else:
            row_kinds = part_kinds[store.kinds]
            row_positions = store.positions
        kinds.append(row_kinds)
        positions.append(rows_by_kind[row_kinds] + row_positions)
        for kind, part in zip(part_kinds, store.parts):
            if xp is jnp:
                part = tuple(on_device(array, device) for array in part)
            parts_by_kind[kind].append(part)
        rows_by_kind[part_kinds] += part_sizes
        starts[clients] = column.starts + total_rows
        lengths[clients] = 1 if column.lengths is None else column.lengths
        total_rows += len(row_kinds)
    store = ArrayStore(
        first.store.types,
        shapes,
        parts=[tuple(map(xp.concatenate, zip(*parts))) for parts in parts_by_kind],
        kinds=np.concatenate(kinds) if len(shapes) > 1 else None,
        positions=np.concatenate(positions),
    )
    return Column(first.type_signature, store, starts, None if first.lengths is None else lengths)
