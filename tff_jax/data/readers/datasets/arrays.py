"""Reads arrays that are stored as raw bytes, in step with each other and a piece at a time."""

import math
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from tff_jax.data import _table
from tff_jax.data._table import Features

MAX_EXAMPLE_BYTES = 1 << 30


class Stream(NamedTuple):
    """An open file that is at the next row of an array."""

    file: IO[bytes]
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, count: int) -> np.ndarray:
        """Returns the next `count` rows."""
        raw = self.file.read(count * self.row_bytes)
        if len(raw) != count * self.row_bytes:
            raise ValueError("It ends before its last example. Download or copy it again.")
        return np.frombuffer(raw, self.dtype).reshape(count, *self.shape[1:])


def together(streams: dict[str, Stream]) -> Iterator[Features]:
    """Yields the same few rows of each array, until all are read."""
    lengths = {name: stream.shape[0] for name, stream in streams.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"Its arrays must have one number of examples, but they have {lengths}.")
    count = max(lengths.values())
    example_bytes = sum(stream.row_bytes for stream in streams.values())
    if example_bytes > MAX_EXAMPLE_BYTES or count >= 2**31:
        shapes = {name: list(stream.shape) for name, stream in streams.items()}
        raise ValueError(
            f"It claims the shapes {shapes}, past the limits of 2**31 examples and 1 GiB for each. "
            "It may be damaged, or its examples may not be along the first axis."
        )
    step = _table.rows_in_a_piece(example_bytes)
    for start in range(0, count, step):
        yield {name: stream.read(min(step, count - start)) for name, stream in streams.items()}
