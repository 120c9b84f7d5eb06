"""The numbers in which a sum travels. Masks cancel only in integers that wrap around: a *ring*.

Floats are therefore sent in fixed point. A small tensor takes as many bits as the whole range of
float32 needs. For a large one the sites first agree on a `Scale`, the exponents between which all
their numbers lie, and then 64 bits are usually enough.

A `way` is an `Item.Way`, which says how a value leaves a site.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tff_jax_proto.schemas.sites_pb2 import Item, Scale
from tff_jax_proto.sites import wire

SUMS = Item.PLAIN_SUM, Item.MASKED_SUM, Item.MASKED_RESIDUES
MASKED = Item.MASKED_SUM, Item.MASKED_RESIDUES
MOST_WIDE = 4096  # A tensor of more floats than this is sent on a scale that the sites agree on.
WHOLE_RANGE = Scale(lowest=-150, highest=136)  # It holds any sum of float32 exactly.

_NARROW_BITS = 62
_FEWEST_BITS = 12  # The smallest number must keep so many bits, or the narrow ring won't do.
_PIECE = 1 << 16  # So many numbers fit in the processor's cache.

# A site tells the sizes of its numbers only by comparing them with these powers of two.
_EXPONENTS = np.arange(WHOLE_RANGE.lowest, WHOLE_RANGE.highest + 4, 4)
LEVELS = 2 * len(_EXPONENTS)  # The length of what `levels` returns.


class Ring:
    """Turns numbers into what is summed, and back. This base class only casts them to a dtype.

    Attributes:
        sent: The dtype of one number on the wire.
        added: The dtype of one number in a total.
    """

    def __init__(self, dtype: Any) -> None:
        self.sent = np.dtype(dtype)
        self.added = self.sent

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the numbers in the ring, as a new array that may be added to."""
        return numbers.astype(self.added)

    def packed(self, total: np.ndarray) -> bytes:
        """Returns the bytes that are sent for numbers in the ring."""
        return total.tobytes()

    def decoded(self, total: np.ndarray) -> np.ndarray:
        """Returns the numbers that a total in the ring stands for."""
        return total

    def pieces(self, count: int) -> Iterator[slice]:
        """Divides so many numbers into frames."""
        step = wire.CHUNK_BYTES // self.sent.itemsize
        return (slice(start, min(start + step, count)) for start in range(0, count, step))


class _Narrow(Ring):
    """Integers of 64 bits, with the point placed so that the largest possible total just fits."""

    def __init__(self, scale: Scale) -> None:
        super().__init__(np.int64)
        self._point = _NARROW_BITS - scale.highest

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        # It scales in two steps, since the whole factor may be beyond float32.
        half = self._point // 2
        with np.errstate(all="ignore"):
            scaled = numbers.astype(np.promote_types(numbers.dtype, np.float32)) * 2.0**half
            scaled *= 2.0 ** (self._point - half)
            return np.rint(scaled, out=scaled).astype(np.int64)

    def decoded(self, total: np.ndarray) -> np.ndarray:
        return total * 2.0**-self._point


class _Wide(Ring):
    """Long integers in two's complement, whose lowest bit stands for `2**lowest`.

    A number has digits of 32 bits, the lowest first. They are added in 64 bits, so the carries can
    wait until the end.
    """

    def __init__(self, lowest: int, highest: int) -> None:
        digits = (highest - lowest) // 32 + 1
        self.sent = np.dtype((np.uint32, (digits,)))
        self.added = np.dtype((np.int64, (digits,)))
        self._places = 2.0 ** (32 * np.arange(digits + 1) + lowest)

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        unit = self._places[0]
        rounded = np.rint(numbers.astype(np.float64) / unit) * unit
        # A digit is the number shifted down to its place, without the digits above it.
        shifted = np.floor(rounded[:, None] / self._places)
        return (shifted[:, :-1] - shifted[:, 1:] * 2.0**32).astype(np.int64)

    def packed(self, total: np.ndarray) -> bytes:
        return self._carried(total).tobytes()

    def decoded(self, total: np.ndarray) -> np.ndarray:
        is_negative = self._carried(total)[:, -1] >> 31
        signs = np.where(is_negative, -1, 1)
        magnitudes = self._carried(signs[:, None] * total)
        return signs * (magnitudes @ self._places[:-1])

    def _carried(self, total: np.ndarray) -> np.ndarray:
        """Returns digits of 32 bits, by carrying each one's overflow into the next."""
        digits = total.copy()
        for place in range(digits.shape[1] - 1):
            digits[:, place + 1] += digits[:, place] >> 32
        return digits.astype(np.uint32)


def numbers_in(array: np.ndarray) -> np.ndarray:
    """Returns a flat view of real numbers, in which a complex number is two."""
    flat = array.reshape(-1)
    return flat.view(flat.real.dtype)


def is_fixed_point(numbers: np.ndarray, way: int) -> bool:
    """Whether these are floats that must become integers, in order to be masked."""
    return way == Item.MASKED_SUM and numbers.dtype.kind not in "iu"


def is_scaled(numbers: np.ndarray, way: int) -> bool:
    """Whether the sites must agree on a scale for these numbers."""
    return is_fixed_point(numbers, way) and numbers.size > MOST_WIDE


def of(numbers: np.ndarray, way: int, scale: Scale | None = None) -> Ring:
    """Returns the ring for a sum of such numbers."""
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
    """Returns each sum's ring, from its way and numbers, and a scale for each that needs one."""
    places = [place for place, (way, numbers) in enumerate(sums) if is_scaled(numbers, way)]
    if len(places) != len(scales):
        raise wire.Broken("sent a malformed scale")
    by_place = dict(zip(places, scales))
    return [of(numbers, way, by_place.get(place)) for place, (way, numbers) in enumerate(sums)]


def extremes(numbers: np.ndarray) -> tuple[float, float]:
    """Returns the least magnitude that isn't zero, and the largest, which is NaN if any is."""
    smallest = [np.inf]
    largest = [0.0]
    for start in range(0, len(numbers), _PIECE):
        magnitudes = np.abs(numbers[start : start + _PIECE])
        largest.append(float(magnitudes.max()))
        if largest[-1] != 0:
            smallest.append(_least_above_zero(magnitudes))
    return float(np.min(smallest)), float(np.max(largest))


def _least_above_zero(magnitudes: np.ndarray) -> float:
    """Finds it without a copy, by overwriting `magnitudes`."""
    # Magnitudes are in the order of their bits. One less than zero wraps around to the very end.
    bits = magnitudes.view(f"u{magnitudes.itemsize}")
    bits -= 1
    least_bits = bits.min(keepdims=True) + 1
    return float(least_bits.view(magnitudes.dtype)[0])


def holds(numbers: np.ndarray, way: int, sites: int) -> bool:
    """Whether a total of such numbers from so many sites is sure to fit in its ring."""
    if way == Item.MASKED_RESIDUES:
        return int(numbers.max(initial=0)) * sites < 2**64
    if not is_fixed_point(numbers, way):
        return True
    _, largest = extremes(numbers)
    return largest * sites < 2**WHOLE_RANGE.highest


def levels(numbers: np.ndarray) -> np.ndarray:
    """Marks each power of two that some magnitude is below, and then each that some reaches."""
    smallest, largest = extremes(numbers)
    powers = 2.0**_EXPONENTS
    return np.concatenate([smallest < powers, largest >= powers])


def scale_of(levels: np.ndarray, sites: int) -> Scale:
    """Returns the scale for a sum over so many sites, from the `levels` that any has marked."""
    has_one_below, is_reached = levels.reshape(2, -1)
    first_unreached = min(is_reached.sum(), len(_EXPONENTS) - 1)
    last_with_none_below = max((~has_one_below).sum() - 1, 0)
    headroom = (sites - 1).bit_length()  # A total may be `sites` times the largest number.
    highest = min(int(_EXPONENTS[first_unreached]) + headroom, WHOLE_RANGE.highest)
    lowest = min(int(_EXPONENTS[last_with_none_below]), highest)
    return Scale(lowest=lowest, highest=highest)
