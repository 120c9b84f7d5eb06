"""Storage for the rows of a column, on the host or on a device.

A *row* is one client's tensor, or one element of a sequence, which may be a struct of tensors.
Where a type has `None` dimensions, rows may differ in shape. Rows with the same shapes are of one
*kind*, and a *part* is the rows of one kind, stacked. Most stores have just one kind.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.values import buffers
from tff_jax_executor.values.devices import Device
from tff_jax_executor.values.examples import Batches, Gather, InMemory
from tff_jax_proto import structs

Shapes = tuple[tuple[int, ...], ...]  # The shape of each tensor in a row.
Part = tuple[Any, ...]  # For each tensor in a row, the rows of one kind, stacked.


class Packed(NamedTuple):
    """Rows as a compiled program reads them. With one part, the other fields are `None`."""

    parts: tuple[Part, ...]
    part_kinds: Any = None  # Each part's kind.
    kinds: Any = None  # Each row's kind.
    positions: Any = None  # Each row's index in its part.


class Store:
    """Base class of what holds a column's rows."""

    types: list[fl.TensorType]  # The type of each tensor in a row.
    shapes: list[Shapes]  # The shapes of each kind, sorted.
    kinds: np.ndarray | None  # Each row's kind, or `None` if there is just one kind.

    def row(self, index: int) -> list[Any]:
        """Returns the tensors of one row."""
        raise NotImplementedError

    def reordered(self, order: tuple[int, ...]) -> "Store":
        """Returns a view with the tensors of each row in another order."""
        raise NotImplementedError

    def row_bytes(self) -> int:
        """Returns the size of the largest kind of row. Strings count for nothing."""
        itemsizes = [0 if structs.is_string(t) else t.dtype.itemsize for t in self.types]
        sizes = (
            sum(itemsize * math.prod(shape) for itemsize, shape in zip(itemsizes, shapes))
            for shapes in self.shapes
        )
        return max(sizes, default=0)


class ListStore(Store):
    """Refers to the caller's own arrays, and copies only those that a chunk of clients needs."""

    def __init__(self, types: list[fl.TensorType], leaves: list[Any]) -> None:
        """For each of `types`, `leaves` has its rows: a list, a stacked array or `Batches`."""
        self.types = types
        self.leaves = leaves
        self.kinds = None
        if all(fl.array_shape_is_fully_defined(t.shape) for t in types):
            self.shapes = [tuple(t.shape for t in types)]
            return
        rows = list(zip(*([item.shape for item in items] for items in leaves)))
        self.shapes = list(dict.fromkeys(rows))
        if len(self.shapes) > 1:
            self.shapes.sort(key=str)
            kind_of = {shapes: kind for kind, shapes in enumerate(self.shapes)}
            self.kinds = np.array([kind_of[row] for row in rows], np.int32)

    def row(self, index: int) -> list[Any]:
        return [items[index, ...] if _is_stacked(items) else items[index] for items in self.leaves]

    def reordered(self, order: tuple[int, ...]) -> "ListStore":
        return ListStore([self.types[i] for i in order], [self.leaves[i] for i in order])

    def copied_bytes(self) -> int:
        """Returns how many bytes of a row `pack` copies.

        Of batches whose examples stay on the device, it copies only the indexes.
        """
        copied = self.row_bytes()
        for batches in filter(_is_resident, self.leaves):
            batch_size = batches.indexes.shape[1]
            copied -= (batches.examples.row_bytes - batches.indexes.itemsize) * batch_size
        return copied

    def pack(
        self, rows: np.ndarray, kinds: Sequence[int], capacity: int, device: Device | None
    ) -> Packed:
        """Copies `rows`, which are of these `kinds`, into buffers of `capacity` rows, in order."""
        if self.kinds is None or len(kinds) < 2:
            return Packed(tuple(self._stack(rows, kind, capacity, device) for kind in kinds))
        row_kinds, positions = np.zeros((2, capacity), np.int32)
        row_kinds[: len(rows)] = self.kinds[rows]
        parts = []
        for kind in kinds:
            (chosen,) = np.nonzero(row_kinds[: len(rows)] == kind)
            positions[chosen] = np.arange(len(chosen))
            parts.append(self._stack(rows[chosen], kind, capacity))
        return Packed(tuple(parts), np.array(kinds, np.int32), row_kinds, positions)

    def stacked(self) -> "ArrayStore":
        """Stacks every row, into buffers of the size that they will have on a device."""
        count = len(self.leaves[0]) if self.leaves else 0
        kinds = np.zeros(count, np.int32) if self.kinds is None else self.kinds
        positions = np.zeros(count, np.int32)
        parts = []
        counts = []
        for kind in range(len(self.shapes)):
            (rows,) = np.nonzero(kinds == kind)
            positions[rows] = np.arange(len(rows))
            counts.append(max(len(rows), 1))
            capacity = buffers.resident_rows(counts[-1], self.row_bytes())
            parts.append(self._stack(rows, kind, capacity, with_strings=True))
        return ArrayStore(self.types, self.shapes, parts, self.kinds, positions, counts)

    def _stack(
        self,
        rows: np.ndarray,
        kind: int,
        capacity: int,
        device: Device = None,
        with_strings: bool = False,
    ) -> Part:
        """Makes a part of `rows`. XLA has no strings, so by default they become `None`."""
        # A dataset's features share one array of indexes, which is stacked only once.
        stacked_indexes: dict[int, np.ndarray] = {}

        def stack(items: Any, shape: tuple[int, ...], type_spec: fl.TensorType) -> Any:
            if structs.is_string(type_spec):
                return _stack(items, rows, shape, object, capacity) if with_strings else None
            if device is not None and _is_resident(items):
                indexes = items.indexes
                key = id(indexes)
                if key not in stacked_indexes:
                    stacked_indexes[key] = _stack(indexes, rows, shape[:1], indexes.dtype, capacity)
                return Gather(items.examples.on(device), stacked_indexes[key])
            return _stack(items, rows, shape, type_spec.dtype, capacity)

        return tuple(map(stack, self.leaves, self.shapes[kind], self.types))


class ArrayStore(Store):
    """Stacked rows. They go to a device once, after which a call sends only indexes."""

    def __init__(
        self,
        types: list[fl.TensorType],
        shapes: list[Shapes],
        parts: list[Part],
        kinds: np.ndarray | None,
        positions: np.ndarray | None,
        counts: list[int] | None = None,
    ) -> None:
        """If the parts have spare rows, `counts` says how many rows of each are in use."""
        self.types = types
        self.shapes = shapes
        self.parts = parts
        self.kinds = kinds
        self.positions = None if kinds is None else positions
        self._counts = counts or [max(map(len, part), default=0) for part in parts]
        self._placed: dict[Device, Packed] = {}
        self._reordered: dict[tuple[int, ...], ArrayStore] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Sends a cluster's worker only the rows in use, as NumPy arrays."""
        counted = zip(jax.device_get(self.parts), self._counts)
        parts = [tuple(array[:count] for array in part) for part, count in counted]
        return ArrayStore, (self.types, self.shapes, parts, self.kinds, self.positions)

    def row(self, index: int) -> list[Any]:
        part = self.parts[0 if self.kinds is None else self.kinds[index]]
        position = index if self.positions is None else self.positions[index]
        # On a device, indexing by a NumPy integer compiles once for all rows.
        return [array[np.int32(position), ...] for array in part]

    def reordered(self, order: tuple[int, ...]) -> "ArrayStore":
        if order == tuple(range(len(order))):
            return self
        if order not in self._reordered:
            types = [self.types[i] for i in order]
            shapes = [tuple(row[i] for i in order) for row in self.shapes]
            parts = [tuple(part[i] for i in order) for part in self.parts]
            store = ArrayStore(types, shapes, parts, self.kinds, self.positions, self._counts)
            self._reordered[order] = store
        return self._reordered[order]

    def place(self, device: Device) -> None:
        """Moves the rows to `device`, and lets go of the copy on the host. Strings stay."""
        self.parts = [
            tuple(old if new is None else new for old, new in zip(part, placed))
            for part, placed in zip(self.parts, self.packed(device).parts)
        ]

    def packed(self, device: Device | None) -> Packed:
        """Returns all the parts on `device`, with spare rows and without strings.

        Under a trace `device` is `None`, and nothing is moved or padded.
        """
        if device in self._placed:
            return self._placed[device]
        are_strings = [structs.is_string(t) for t in self.types]
        parts = tuple(
            tuple(None if is_string else array for array, is_string in zip(part, are_strings))
            for part in self.parts
        )
        packed = Packed(parts, None, self.kinds, self.positions)
        if device is None:
            return packed
        row_bytes = self.row_bytes()

        def place(array: Any) -> jax.Array:
            rows = buffers.resident_rows(len(array), row_bytes)
            return jax.device_put(buffers.with_rows(array, rows), device)

        with jax.enable_x64(True):
            return self._placed.setdefault(device, jax.tree.map(place, packed))


def _is_stacked(items: Sequence[Any]) -> bool:
    return not isinstance(items, list)


def _is_resident(items: Any) -> bool:
    """Whether `items` are batches of examples that can stay on a device."""
    return isinstance(items, Batches) and isinstance(items.examples, InMemory)


def _stack(items: Any, rows: np.ndarray, shape: tuple[int, ...], dtype: Any, capacity: int) -> Any:
    """Copies `items[rows]` into a new array of `capacity` rows. Tracers get no spare rows."""
    if isinstance(items, jax.core.Tracer):
        return items[rows]
    if _is_stacked(items):
        stacked = buffers.aligned_empty((capacity, *shape), dtype)
        if isinstance(items, Batches):
            stacked[: len(rows)] = items[rows]
        else:
            np.take(items, rows, axis=0, out=stacked[: len(rows)], mode="clip")
        return stacked
    chosen = [items[row] for row in rows.tolist()]
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, chosen))):
        return jnp.stack(chosen)
    stacked = buffers.aligned_empty((capacity, *shape), dtype)
    if not shape:
        stacked[: len(rows)] = [item[()] for item in chosen] if dtype is object else chosen
    elif chosen:
        np.concatenate(chosen, out=stacked[: len(rows)].reshape(len(rows) * shape[0], *shape[1:]))
    return stacked
