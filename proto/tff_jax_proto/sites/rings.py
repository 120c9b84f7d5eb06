"""The numbers in which a sum travels. Masks cancel only in integers that wrap around."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_jax_proto.schemas.sites_pb2 import Item
from tff_jax_proto.sites import wire

SUMS = Item.PLAIN_SUM, Item.MASKED_SUM, Item.MASKED_RESIDUES
MASKED = Item.MASKED_SUM, Item.MASKED_RESIDUES
MOST_WIDE = 4096  # Numbers in a tensor. A larger one would cost too much to send whole.


class Ring:
    """As it stands it changes nothing, which is for a sum without masks."""

    limit = math.inf  # The size that no total may reach.

    def __init__(self, dtype: Any) -> None:
        self.sent = self.added = np.dtype(dtype)  # Of one number, on the wire and in a total.

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        """An array to add to."""
        return numbers.astype(self.added)

    def packed(self, total: np.ndarray) -> bytes:
        return total.tobytes()

    def decoded(self, total: np.ndarray) -> np.ndarray:
        return total

    def pieces(self, count: int) -> Iterator[slice]:
        """Of so many numbers, those in each frame."""
        step = wire.CHUNK_BYTES // self.sent.itemsize
        return (slice(start, min(start + step, count)) for start in range(0, count, step))

    def holds(self, numbers: np.ndarray, sites: int) -> bool:
        if self.limit == math.inf or not numbers.size:
            return True
        return all(abs(x.item()) * sites < self.limit for x in (numbers.min(), numbers.max()))


class _Residues(Ring):
    limit = 2**64


class _Narrow(Ring):
    """64 bits, of which 32 are after the point."""

    limit = 2**31 - 1

    def __init__(self) -> None:
        super().__init__(np.int64)

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        scaled = numbers * 2.0**32
        return np.rint(scaled, out=scaled).astype(np.int64)

    def decoded(self, total: np.ndarray) -> np.ndarray:
        return total * 2.0**-32


class _Wide(Ring):
    """Nine digits of 32 bits, of which 150 are after the point. It holds any float32 exactly."""

    limit = 2**136
    _PLACES = 2.0 ** (32 * np.arange(10) - 150)

    def __init__(self) -> None:
        self.sent, self.added = np.dtype((np.uint32, 9)), np.dtype((np.int64, 9))

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        rounded = np.rint(numbers.astype(np.float64) / self._PLACES[0]) * self._PLACES[0]
        above = np.floor(rounded[:, None] / self._PLACES)
        return (above[:, :-1] - above[:, 1:] * 2.0**32).astype(np.int64)

    def packed(self, total: np.ndarray) -> bytes:
        return self._carried(total).tobytes()

    def decoded(self, total: np.ndarray) -> np.ndarray:
        signs = np.where(self._carried(total)[:, -1] >> 31, -1, 1)
        return signs * (self._carried(signs[:, None] * total) @ self._PLACES[:-1])

    def _carried(self, total: np.ndarray) -> np.ndarray:
        digits = total.copy()
        for place in range(digits.shape[1] - 1):
            digits[:, place + 1] += digits[:, place] >> 32
        return digits.astype(np.uint32)


def numbers_in(array: np.ndarray) -> np.ndarray:
    """A flat view, in which a complex number is two."""
    flat = array.reshape(-1)
    return flat.view(flat.real.dtype)


def of(numbers: np.ndarray, way: int) -> Ring:
    if way == Item.PLAIN_SUM:
        return Ring(numbers.dtype)
    if way == Item.MASKED_RESIDUES:
        return _Residues(np.uint64)
    if numbers.dtype.kind in "iu":  # Their sums wrap around in a simulation too.
        return Ring(np.uint64)
    return _Wide() if numbers.size <= MOST_WIDE else _Narrow()
