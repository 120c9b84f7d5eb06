"""Moves columns into a compiled stage, and its outputs back into columns.

Buffers have more room than they need, and counts are run-time values, so that new cohort sizes
and dataset lengths seldom compile anything.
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
from tff_jax_executor.values.buffers import bucket
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Device, Target
from tff_jax_executor.values.stores import ArrayStore, ListStore, Part
from tff_jax_proto import structs

_SPARE_ROWS = 1 << 16


def feed(column: Column, kinds: Sequence[int], capacity: int, target: Target | None) -> Feed:
    """`column` for a chunk with room for `capacity` clients. Under a trace `target` is `None`."""
    store, starts, lengths = column.store, column.starts, column.lengths
    device = target and target.device
    if isinstance(store, ListStore):
        rows = column.rows()
        if lengths is None:
            return Feed(store.pack(rows, kinds, capacity, device), None, None)
        room, starts = max(len(rows), 1), np.cumsum(lengths) - lengths
        if target is not None:
            spare = strategy.spare_bytes(target) // max(store.copied_bytes(), 1)
            room = bucket(len(rows), min(spare, _SPARE_ROWS))
        packed = store.pack(rows, kinds, room, device)
    else:
        assert isinstance(store, ArrayStore)
        packed = store.packed(device)
        packed = packed._replace(parts=tuple(packed.parts[kind] for kind in kinds))
        if len(kinds) > 1:
            packed = packed._replace(part_kinds=np.array(kinds, np.int32))
    if lengths is None:
        return Feed(packed, padded(starts, capacity), None)
    starts = padded(np.where(lengths > 0, starts, 0), capacity)
    return Feed(packed, starts, int(lengths[0]) if target is None else padded(lengths, capacity))


def padded(values: np.ndarray, capacity: int) -> np.ndarray:
    result = np.zeros(capacity, np.int32)
    result[: len(values)] = values
    return result


def is_on(value: Any, device: Device) -> bool:
    return isinstance(value, jax.Array) and value.devices() == {device}


def on_device(value: Any, device: Device | None) -> Any:
    """Moves what is on another device. NumPy arrays go faster as arguments of the call."""
    if device is None or not isinstance(value, jax.Array) or is_on(value, device):
        return value
    return jax.device_put(value, device)


def tensor_column(type_spec: fl.TensorType, array: Any, count: int) -> Column:
    """The column of `count` clients that have a row of `array` each."""
    return Column(type_spec, _store([type_spec], (array,)), np.arange(count), None)


def sequence_column(type_spec: fl.SequenceType, arrays: Any, lengths: np.ndarray) -> Column:
    """The column of clients whose rows follow one another in `arrays`."""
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
    """Joins the output columns of all chunks, given with their clients, into one.

    `xp` is NumPy to gather them on the host, or `jax.numpy` to do so on `device`.
    """
    first = pieces[0][1]
    count = sum(len(clients) for clients, _ in pieces)
    starts, lengths = np.zeros((2, count), np.int64)
    shapes = sorted({shape for _, column in pieces for shape in column.store.shapes}, key=str)
    kind_of = {shape: kind for kind, shape in enumerate(shapes)}
    alike: list[list[Part]] = [[] for _ in shapes]
    sizes, kinds, positions, offset = np.zeros(len(shapes), np.int32), [], [], 0
    for clients, column in pieces:
        store = column.store
        assert isinstance(store, ArrayStore)
        if xp is np and store.kinds is None:
            store = _without_spare_rows(column, store)
        own = np.array([kind_of[shape] for shape in store.shapes], np.int32)
        counts = [len(part[0]) if part else 0 for part in store.parts]
        kinds.append(np.repeat(own, counts) if store.kinds is None else own[store.kinds])
        rows = store.positions
        places = np.arange(counts[0], dtype=np.int32) if rows is None else rows
        positions.append(sizes[kinds[-1]] + places)
        for kind, part in zip(own, store.parts):
            alike[kind].append(tuple(on_device(a, device) if xp is jnp else a for a in part))
        sizes[own] += counts
        starts[clients] = column.starts + offset
        lengths[clients] = 1 if column.lengths is None else column.lengths
        offset += len(kinds[-1])
    parts = [tuple(map(xp.concatenate, zip(*group))) for group in alike]
    row_kinds = np.concatenate(kinds) if len(shapes) > 1 else None
    store = ArrayStore(first.store.types, shapes, parts, row_kinds, np.concatenate(positions))
    return Column(first.type_signature, store, starts, None if first.lengths is None else lengths)
