"""Moves columns into a compiled stage, and its outputs back into columns.

Buffers have more room than they need, and counts are run-time values, so that new cohort sizes
and dataset lengths seldom compile anything.
"""

from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.compiled.rows import Feed
from tff_jax_executor.devices import Device
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.stores import ArrayStore, ListStore, Part
from tff_jax_proto import structs

# On the CPU, the part of a buffer that is never written costs nothing.
SPARE_BYTES = 8 << 20
_SPARE_ROWS = 1 << 16


def bucket(size: int, spare: int = 1) -> int:
    """`spare` if `size` fits in that, else the next power of two."""
    return max(spare, 1) if size <= max(spare, 1) else 1 << (int(size) - 1).bit_length()


def feed(column: Column, kinds: Sequence[int], capacity: int, device: Device | None) -> Feed:
    """`column` for a chunk with room for `capacity` clients. Under a trace `device` is `None`."""
    store, starts, lengths = column.store, column.starts, column.lengths
    if isinstance(store, ListStore):
        rows = column.rows()
        if lengths is None:
            room, starts = capacity, np.arange(len(starts))
        else:
            spare = min(SPARE_BYTES // max(store.copied_bytes(), 1), _SPARE_ROWS)
            room, starts = bucket(len(rows), spare), np.cumsum(lengths) - lengths
        packed = store.pack(rows, kinds, max(len(rows), 1) if device is None else room, device)
    else:
        assert isinstance(store, ArrayStore)
        packed = store.packed(device)
        packed = packed._replace(parts=tuple(packed.parts[kind] for kind in kinds))
        if len(kinds) > 1:
            packed = packed._replace(part_kinds=np.array(kinds, np.int32))
    if lengths is None:
        return Feed(packed, _padded(starts, capacity), None)
    starts = _padded(np.where(lengths > 0, starts, 0), capacity)
    return Feed(packed, starts, int(lengths[0]) if device is None else _padded(lengths, capacity))


def _padded(values: np.ndarray, capacity: int) -> np.ndarray:
    padded = np.zeros(capacity, np.int32)
    padded[: len(values)] = values
    return padded


def on_device(value: Any, device: Device | None) -> Any:
    """Moves what is on another device. NumPy arrays go faster as arguments of the call."""
    if device is None or not isinstance(value, jax.Array) or value.devices() == {device}:
        return value
    return jax.device_put(value, device)


def output_column(
    type_spec: fl.Type, part: Part, count: int, stride: int, lengths: np.ndarray | None
) -> Column:
    """The column of `count` clients whose rows start `stride` apart in `part`."""
    types = structs.leaf_types(type_spec if lengths is None else type_spec.element)
    store = ArrayStore(types, [tuple(array.shape[1:] for array in part)], [part], None, None)
    return Column(type_spec, store, np.arange(count) * stride, lengths)


def join(pieces: Sequence[tuple[np.ndarray, Column]], device: Device | None, xp: Any) -> Column:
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
        own = np.array([kind_of[shape] for shape in store.shapes], np.int32)
        counts = [len(part[0]) if part else 0 for part in store.parts]
        kinds.append(np.repeat(own, counts) if store.kinds is None else own[store.kinds])
        places = (
            np.arange(counts[0], dtype=np.int32) if store.positions is None else store.positions
        )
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
