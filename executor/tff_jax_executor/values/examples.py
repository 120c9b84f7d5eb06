"""Batches that are only indexes into an array of examples, which is in memory or in a file.

Shuffling and epochs then copy nothing, and a round sends only the indexes to the device.
"""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_jax_executor.values import buffers
from tff_jax_executor.values.devices import Device

_GAP_BYTES = 1 << 12  # Rows that are at most this far apart in a file are fetched by one read.
_READ_BYTES = 1 << 23  # About the most that one read fetches.


class Examples:
    """One feature of many examples, along the first axis."""

    dtype: np.dtype
    shape: tuple[int, ...]

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Returns the examples at `rows`, which may have any shape."""
        raise NotImplementedError

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class InMemory(Examples):
    """Examples in RAM. They are copied to a device once, when a round there first needs them."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Allocates `array`, which the caller then fills."""
        self.dtype = dtype
        self.shape = shape
        rows = shape[0] if dtype == object else buffers.resident_rows(shape[0], self.row_bytes)
        self._padded = buffers.aligned_zeros((rows, *shape[1:]), dtype)
        self.array = self._padded[: shape[0]]
        self._placed: dict[Device, jax.Array] = {}

    @classmethod
    def of(cls, array: np.ndarray) -> "InMemory":
        """Makes examples from a copy of `array`."""
        examples = cls(array.shape, array.dtype)
        examples.array[...] = array
        return examples

    def first(self, count: int) -> "InMemory":
        """Returns the first `count` examples, in the same memory. The rest must be zero."""
        examples = InMemory((0, *self.shape[1:]), self.dtype)
        examples.shape = (count, *self.shape[1:])
        examples._padded = self._padded[: buffers.resident_rows(count, self.row_bytes)]
        examples.array = self._padded[:count]
        return examples

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory.of, (self.array,)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows]

    def on(self, device: Device) -> jax.Array:
        """Returns the examples on `device`, followed by spare rows."""
        if device not in self._placed:
            self._placed.setdefault(device, jax.device_put(self._padded, device))
        return self._placed[device]


@dataclasses.dataclass(eq=False)
class InFile(Examples):
    """Examples in a file of raw rows, in C order.

    The file is read and not memory-mapped, so that its rows don't stay in the process's memory.
    """

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]

    def take(self, rows: np.ndarray) -> np.ndarray:
        is_ordered = rows.ndim == 1 and (rows[1:] > rows[:-1]).all()
        if is_ordered:
            distinct = rows
            inverse = np.arange(len(rows))
        else:
            distinct, inverse = np.unique(rows, return_inverse=True)
        raw = self._read(distinct.astype(np.int64))
        examples = raw.view(self.dtype).reshape(len(raw), *self.shape[1:])
        return examples[inverse.reshape(rows.shape)]

    def _read(self, rows: np.ndarray) -> np.ndarray:
        """Returns the bytes of `rows`, which are sorted and distinct."""
        size = self.row_bytes
        # Rows that are close together come in one read, with those between them.
        starts_a_read = (np.diff(rows, prepend=-1) - 1) * size > _GAP_BYTES
        starts_a_read |= np.diff(rows * size // _READ_BYTES, prepend=-1) > 0
        firsts = np.flatnonzero(starts_a_read).tolist()
        raw = np.empty((len(rows), size), np.uint8)
        with open(self.path, "rb") as file:
            for first, end in zip(firsts, [*firsts[1:], len(rows)]):
                start = int(rows[first])
                count = int(rows[end - 1]) - start + 1
                has_gaps = count != end - first
                span = np.empty((count, size), np.uint8) if has_gaps else raw[first:end]
                file.seek(start * size)
                if size and file.readinto(span.data) != count * size:
                    raise OSError(f"{self.path} was cut short while it was in use.")
                if has_gaps:
                    raw[first:end] = span[rows[first:end] - start]
        return raw


@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """Stands for the stacked array `examples[indexes]`, which has a row for each batch."""

    examples: Examples
    indexes: np.ndarray

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.examples.take(self.indexes[rows])


class Gather(NamedTuple):
    """`Batches` as a compiled program reads them."""

    examples: Any
    indexes: Any
