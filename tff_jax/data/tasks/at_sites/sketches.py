"""Sets of items and exact numbers as 64-bit integers that can be summed, and read from the sum.

A set goes into a *table*: an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). The
sum of several gives the union of their items and how many tables had each, but not which. An item
is cut into chunks of one size, and each chunk is added to one cell in each of the table's parts. A
cell that has a single chunk shows it, and taking that chunk out of its other cells frees more.

A number becomes the *digits* of a long fixed-point integer, so that its sum loses nothing.
"""

import collections
import hashlib
import secrets
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np

SIZES = [512, 4096, 32768, 262144]  # The cells in a part. A table holds three chunks for each.
DIGITS = 16

_PARTS = 4
_CONTENT_BYTES = 32
# A chunk has its item's hash and length, its own offset in the item, and the content from there.
_CHUNK = struct.Struct(f"<8sII{_CONTENT_BYTES}s")
_WORDS = _CHUNK.size // 4

_DIGIT_BITS = 32
_CARRY_BITS = 23
_ONE = 2**192  # In fixed point.


def shape(size: int) -> tuple[int, int, int]:
    """Returns a table's shape. A cell counts its chunks, and sums their checksums and words."""
    return _PARTS, size, 2 + _WORDS


def table(items: Iterable[bytes], size: int) -> np.ndarray:
    """Returns the table of a set of items."""
    cells = np.zeros(shape(size), np.int64)
    for item in set(items):
        for chunk in _chunks(item):
            places, checksum = _places_and_checksum(chunk, size)
            entry = np.array([1, checksum, *struct.unpack(f"<{_WORDS}I", chunk)])
            for part, place in enumerate(places):
                cells[part, place] += entry
    return cells


def union(total: np.ndarray) -> dict[bytes, int] | None:
    """Returns each item in a sum of tables and how many had it, or `None` if it is too full."""
    chunk_counts = _peel(total)
    if chunk_counts is None:
        return None
    contents = collections.defaultdict[tuple[bytes, int], dict[int, bytes]](dict)
    item_counts = {}
    for chunk, count in chunk_counts.items():
        item_hash, length, offset, content = _CHUNK.unpack(chunk)
        contents[item_hash, length][offset] = content
        item_counts[item_hash, length] = count
    items = {}
    for (item_hash, length), by_offset in contents.items():
        padded = b"".join(by_offset[offset] for offset in sorted(by_offset))
        items[padded[:length]] = item_counts[item_hash, length]
    return items


def _peel(total: np.ndarray) -> dict[bytes, int] | None:
    """Takes the chunks out one by one. Returns their counts, or `None` if some can't be reached."""
    cells = total.copy()
    size = total.shape[1]
    to_visit = list(zip(*np.nonzero(cells[..., 0])))
    chunk_counts: dict[bytes, int] = {}
    while to_visit:
        cell = cells[to_visit.pop()].copy()
        count = int(cell[0])
        if count <= 0:
            continue
        # If the cell has only copies of one chunk, all its sums are multiples of their count.
        words, remainders = np.divmod(cell[2:], count)
        chunk = words.astype("<u4").tobytes()
        places, checksum = _places_and_checksum(chunk, size)
        is_single = not remainders.any() and checksum * count == int(cell[1])
        if is_single and chunk not in chunk_counts:
            chunk_counts[chunk] = count
            cells[range(_PARTS), places] -= cell
            to_visit += enumerate(places)
    return None if cells.any() else chunk_counts


def _chunks(item: bytes) -> Iterator[bytes]:
    item_hash = hashlib.blake2b(item, digest_size=8).digest()
    for offset in range(0, max(len(item), 1), _CONTENT_BYTES):
        yield _CHUNK.pack(item_hash, len(item), offset, item[offset : offset + _CONTENT_BYTES])


def _places_and_checksum(chunk: bytes, size: int) -> tuple[list[int], int]:
    """Returns a chunk's cell in each part, and a checksum of 48 bits, which leaves room to sum."""
    *hashes, checksum = struct.unpack("<4IQ", hashlib.blake2b(chunk, digest_size=24).digest())
    return [each % size for each in hashes], checksum >> 16


def digits(number: Fraction) -> list[int]:
    """Returns a number's digits in base 2**32, lowest first and in two's complement.

    The sums of plain digits would show more than the total, such as how many sites had a negative
    number. So each digit borrows a random amount from the next, which leaves the number as it is.
    """
    fixed_point = round(number * _ONE)
    if abs(fixed_point) >= 2 ** (_DIGIT_BITS * DIGITS - 8):  # That leaves room for 128 sites.
        raise ValueError("A column's numbers are too large to standardize. Rescale them.")
    result = []
    lent = 0
    for place in range(DIGITS):
        digit = (fixed_point >> _DIGIT_BITS * place) % 2**_DIGIT_BITS
        borrowed = secrets.randbits(_CARRY_BITS)
        result.append(digit + (borrowed << _DIGIT_BITS) - lent)
        lent = borrowed
    return result


def number(total: np.ndarray) -> Fraction:
    """Returns the number that a sum of `digits` stands for."""
    modulus = 2 ** (_DIGIT_BITS * DIGITS)
    fixed_point = sum(x << _DIGIT_BITS * place for place, x in enumerate(total.tolist())) % modulus
    if fixed_point >= modulus // 2:
        fixed_point -= modulus
    return Fraction(fixed_point, _ONE)
