"""Storage for the rows of a column, on the host or on a device.

A row is one client's tensor, or one element of a sequence. Where a type has `None` dimensions,
rows may differ in shape; the rows that share their shapes are of one *kind*.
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
    """Rows as a compiled program reads them."""

    parts: tuple[Part, ...]
    # Only with several parts: each part's kind, then each row's kind and its place in its part.
    part_kinds: Any = None
    kinds: Any = None
    positions: Any = None


class Store:
    types: list[fl.TensorType]
    shapes: list[Shapes]  # Of each kind, sorted.
    kinds: np.ndarray | None  # Of each row; `None` when there is just one.

    def row(self, index: int) -> list[Any]:
        raise NotImplementedError

    def reordered(self, order: tuple[int, ...]) -> "Store":
        """A view with the tensors of each row in another order."""
        raise NotImplementedError

    def row_bytes(self) -> int:
        """The size of the largest kind of row."""
        sizes = [0 if structs.is_string(t) else t.dtype.itemsize for t in self.types]
        rows = (sum(s * math.prod(shape) for s, shape in zip(sizes, row)) for row in self.shapes)
        return max(rows, default=0)


class ListStore(Store):
    """Refers to the caller's own arrays, and copies only those that a chunk of clients needs."""

    def __init__(self, types: list[fl.TensorType], leaves: list[Any]) -> None:
        self.types, self.leaves, self.kinds = types, leaves, None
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
        """How much of a row `pack` copies."""
        resident = filter(_is_resident, self.leaves)
        saved = ((x.examples.row_bytes - x.indexes.itemsize) * x.indexes.shape[1] for x in resident)
        return self.row_bytes() - sum(saved)

    def pack(
        self, rows: np.ndarray, kinds: Sequence[int], capacity: int, device: Device | None
    ) -> Packed:
        """Copies `rows`, in order, into buffers with room for `capacity` of them."""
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
        """Every row, in one array for each tensor and kind, with the room that a device needs."""
        count = len(self.leaves[0]) if self.leaves else 0
        kinds = np.zeros(count, np.int32) if self.kinds is None else self.kinds
        parts, counts, positions = [], [], np.zeros(count, np.int32)
        for kind in range(len(self.shapes)):
            (rows,) = np.nonzero(kinds == kind)
            positions[rows] = np.arange(len(rows))
            counts.append(max(len(rows), 1))
            room = buffers.resident_rows(counts[-1], self.row_bytes())
            parts.append(self._stack(rows, kind, room, texts=True))
        return ArrayStore(self.types, self.shapes, parts, self.kinds, positions, counts)

    def _stack(
        self, rows: np.ndarray, kind: int, capacity: int, device: Device = None, texts: bool = False
    ) -> Part:
        """Strings are left out, unless `texts` are asked for."""
        indexes: dict[int, np.ndarray] = {}  # The features of a dataset share theirs.

        def stack(items: Any, shape: tuple[int, ...], type_spec: fl.TensorType) -> Any:
            if structs.is_string(type_spec):
                return _stack(items, rows, shape, object, capacity) if texts else None
            if device is not None and _is_resident(items):
                own = items.indexes
                if id(own) not in indexes:
                    indexes[id(own)] = _stack(own, rows, shape[:1], own.dtype, capacity)
                return Gather(items.examples.on(device), indexes[id(own)])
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
        """`counts` are those of each part's rows, if it has spare ones."""
        self.types, self.shapes, self.parts = types, shapes, parts
        self.kinds, self.positions = kinds, None if kinds is None else positions
        self._counts = counts or [max(map(len, part), default=0) for part in parts]
        self._placed: dict[Device, Packed] = {}
        self._reordered: dict[tuple[int, ...], ArrayStore] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """For a cluster: the rows alone, from the host."""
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
        """Moves the rows to `device`, letting go of any copy on the host."""
        pairs = zip(self.parts, self.packed(device).parts)
        self.parts = [tuple(a if b is None else b for a, b in zip(*pair)) for pair in pairs]

    def packed(self, device: Device | None) -> Packed:
        """All the parts on `device`, with spare rows. Under a trace, `None` changes nothing."""
        if device in self._placed:
            return self._placed[device]
        numeric = [not structs.is_string(t) for t in self.types]
        parts = tuple(tuple(a if n else None for a, n in zip(p, numeric)) for p in self.parts)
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
    return isinstance(items, Batches) and isinstance(items.examples, InMemory)


def _stack(items: Any, rows: np.ndarray, shape: tuple[int, ...], dtype: Any, capacity: int) -> Any:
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
