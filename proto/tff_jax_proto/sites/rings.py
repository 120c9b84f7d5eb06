"""The numbers in which a sum travels. Masks cancel only in integers that wrap around."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tff_jax_proto.schemas.sites_pb2 import Item, Scale
from tff_jax_proto.sites import wire

SUMS = Item.PLAIN_SUM, Item.MASKED_SUM, Item.MASKED_RESIDUES
MASKED = Item.MASKED_SUM, Item.MASKED_RESIDUES
MOST_WIDE = 4096  # Floats in a tensor. A larger one is sent on a scale that the sites agree on.
WHOLE_RANGE = Scale(lowest=-150, highest=136)  # It holds any sum of float32 exactly.

_NARROW_BITS = 62
_FEWEST_BITS = 12  # That the smallest number must keep in the narrow ring.
_LEVELS = np.arange(WHOLE_RANGE.lowest, WHOLE_RANGE.highest + 4, 4)  # Exponents of a scale.
_PIECE = 1 << 16  # Numbers that fit in the processor's cache.


class Ring:
    """As it stands it changes nothing, which is for a sum without masks."""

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


class _Narrow(Ring):
    """64 bits, with the point placed so that the largest possible total just fits."""

    def __init__(self, scale: Scale) -> None:
        super().__init__(np.int64)
        self._point = _NARROW_BITS - scale.highest

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        # In two halves, since the whole factor may be beyond float32.
        half = self._point // 2
        with np.errstate(all="ignore"):
            scaled = numbers.astype(np.promote_types(numbers.dtype, np.float32)) * 2.0**half
            scaled *= 2.0 ** (self._point - half)
            return np.rint(scaled, out=scaled).astype(np.int64)

    def decoded(self, total: np.ndarray) -> np.ndarray:
        return total * 2.0**-self._point


class _Wide(Ring):
    """As many digits of 32 bits as it takes from the bit `2**lowest` up to the sign."""

    def __init__(self, lowest: int, highest: int) -> None:
        digits = (highest - lowest) // 32 + 1
        self.sent = np.dtype((np.uint32, (digits,)))
        self.added = np.dtype((np.int64, (digits,)))
        self._places = 2.0 ** (32 * np.arange(digits + 1) + lowest)

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        rounded = np.rint(numbers.astype(np.float64) / self._places[0]) * self._places[0]
        above = np.floor(rounded[:, None] / self._places)
        return (above[:, :-1] - above[:, 1:] * 2.0**32).astype(np.int64)

    def packed(self, total: np.ndarray) -> bytes:
        return self._carried(total).tobytes()

    def decoded(self, total: np.ndarray) -> np.ndarray:
        signs = np.where(self._carried(total)[:, -1] >> 31, -1, 1)
        return signs * (self._carried(signs[:, None] * total) @ self._places[:-1])

    def _carried(self, total: np.ndarray) -> np.ndarray:
        digits = total.copy()
        for place in range(digits.shape[1] - 1):
            digits[:, place + 1] += digits[:, place] >> 32
        return digits.astype(np.uint32)


def numbers_in(array: np.ndarray) -> np.ndarray:
    """A flat view, in which a complex number is two."""
    flat = array.reshape(-1)
    return flat.view(flat.real.dtype)


def is_fixed_point(numbers: np.ndarray, way: int) -> bool:
    return way == Item.MASKED_SUM and numbers.dtype.kind not in "iu"


def is_scaled(numbers: np.ndarray, way: int) -> bool:
    """Whether its ring needs a scale."""
    return is_fixed_point(numbers, way) and numbers.size > MOST_WIDE


def of(numbers: np.ndarray, way: int, scale: Scale | None = None) -> Ring:
    if way == Item.PLAIN_SUM:
        return Ring(numbers.dtype)
    if not is_fixed_point(numbers, way):  # Sums of integers wrap around in a simulation too.
        return Ring(np.uint64)
    if scale is None:
        return _Wide(WHOLE_RANGE.lowest, WHOLE_RANGE.highest)
    if not WHOLE_RANGE.lowest <= scale.lowest <= scale.highest <= WHOLE_RANGE.highest:
        raise wire.Broken("sent a malformed scale")
    if scale.highest - scale.lowest <= _NARROW_BITS - _FEWEST_BITS:
        return _Narrow(scale)
    precision = 53 if numbers.dtype == np.float64 else 24
    return _Wide(max(scale.lowest - precision, WHOLE_RANGE.lowest), scale.highest)


def of_each(sums: Sequence[tuple[int, np.ndarray]], scales: Sequence[Scale]) -> list[Ring]:
    """From the way and the numbers of each sum, and a scale for each that needs one."""
    places = [place for place, (way, numbers) in enumerate(sums) if is_scaled(numbers, way)]
    if len(places) != len(scales):
        raise wire.Broken("sent a malformed scale")
    by_place = dict(zip(places, scales))
    return [of(numbers, way, by_place.get(place)) for place, (way, numbers) in enumerate(sums)]


def extremes(numbers: np.ndarray) -> tuple[float, float]:
    """The smallest size that isn't zero, and the largest, which is NaN if any number is."""
    smallest = [np.inf]
    largest = [0.0]
    for start in range(0, len(numbers), _PIECE):
        sizes = np.abs(numbers[start : start + _PIECE])
        largest.append(float(sizes.max()))
        # Sizes are in the order of their bits. One less than zero wraps around to the end.
        bits = sizes.view(f"u{sizes.itemsize}")
        bits -= 1
        if largest[-1]:
            smallest.append(float((bits.min(keepdims=True) + 1).view(sizes.dtype)[0]))
    return float(np.min(smallest)), float(np.max(largest))


def holds(numbers: np.ndarray, way: int, sites: int) -> bool:
    """Whether a total of such numbers from so many sites is sure to fit."""
    if way == Item.MASKED_RESIDUES:
        return int(numbers.max(initial=0)) * sites < 2**64
    return not is_fixed_point(numbers, way) or extremes(numbers)[1] * sites < 2**WHOLE_RANGE.highest


def levels(numbers: np.ndarray) -> np.ndarray:
    """For each level, whether a size is below it; and then whether one reaches it."""
    smallest, largest = extremes(numbers)
    return np.concatenate([smallest < 2.0**_LEVELS, largest >= 2.0**_LEVELS])


LEVELS = 2 * len(_LEVELS)


def scale_of(levels: np.ndarray, sites: int) -> Scale:
    """From whether any site has marked each of the `levels`."""
    below, reached = levels.reshape(2, -1)
    top = _LEVELS[min(reached.sum(), len(_LEVELS) - 1)]
    highest = min(int(top) + (sites - 1).bit_length(), WHOLE_RANGE.highest)
    lowest = _LEVELS[max((~below).sum() - 1, 0)]
    return Scale(lowest=min(int(lowest), highest), highest=highest)
