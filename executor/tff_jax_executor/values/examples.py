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
        distinct, inverse = np.unique(rows, return_inverse=True)
        size = self.row_bytes
        raw = np.empty((len(distinct), size), np.uint8)
        firsts = np.flatnonzero(np.diff(distinct, prepend=-2) != 1).tolist()
        with open(self.path, "rb") as file:
            for first, end in zip(firsts, [*firsts[1:], len(distinct)]):
                file.seek(int(distinct[first]) * size)
                if size and file.readinto(raw[first:end].data) != (end - first) * size:
                    raise OSError(f"{self.path} was cut short while it was in use.")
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
