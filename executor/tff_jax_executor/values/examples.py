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

_GAP_BYTES, _READ_BYTES = 1 << 12, 1 << 23


class Examples:
    """One feature of many examples, along the first axis."""

    dtype: np.dtype
    shape: tuple[int, ...]

    def take(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class InMemory(Examples):
    """Goes to each device once, when a round there first needs it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """The caller fills `array`."""
        self.dtype, self.shape = dtype, shape
        rows = shape[0] if dtype == object else buffers.resident_rows(shape[0], self.row_bytes)
        self._room = buffers.aligned_zeros((rows, *shape[1:]), dtype)
        self.array = self._room[: shape[0]]
        self._placed: dict[Device, jax.Array] = {}

    @classmethod
    def of(cls, array: np.ndarray) -> "InMemory":
        examples = cls(array.shape, array.dtype)
        examples.array[...] = array
        return examples

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory.of, (self.array,)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows]

    def on(self, device: Device) -> jax.Array:
        """The examples, and then spare rows."""
        if device not in self._placed:
            self._placed.setdefault(device, jax.device_put(self._room, device))
        return self._placed[device]


@dataclasses.dataclass(eq=False)
class InFile(Examples):
    """Raw rows in C order. They are read, not mapped, so they don't stay in the process."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]

    def take(self, rows: np.ndarray) -> np.ndarray:
        is_ordered = rows.ndim == 1 and (rows[1:] > rows[:-1]).all()
        distinct, inverse = (
            (rows, np.arange(len(rows))) if is_ordered else np.unique(rows, return_inverse=True)
        )
        distinct, size = distinct.astype(np.int64), self.row_bytes
        # Rows that are close together come in one read, with those between them.
        is_apart = (np.diff(distinct, prepend=-1) - 1) * size > _GAP_BYTES
        is_apart |= np.diff(distinct * size // _READ_BYTES, prepend=-1) > 0
        raw, firsts = np.empty((len(distinct), size), np.uint8), np.flatnonzero(is_apart).tolist()
        with open(self.path, "rb") as file:
            for first, end in zip(firsts, [*firsts[1:], len(distinct)]):
                start, count = int(distinct[first]), int(distinct[end - 1] - distinct[first]) + 1
                span = raw[first:end] if count == end - first else np.empty((count, size), np.uint8)
                file.seek(start * size)
                if size and file.readinto(span.data) != count * size:
                    raise OSError(f"{self.path} was cut short while it was in use.")
                if count != end - first:
                    raw[first:end] = span[distinct[first:end] - start]
        return raw.view(self.dtype).reshape(len(raw), *self.shape[1:])[inverse.reshape(rows.shape)]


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
