"""Sets of items and exact numbers as integers that can be summed, and read back from the sum.

A table is an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). The sum of several
gives the union of their items and how many had each, but not which.
"""

import hashlib
import secrets
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np

SIZES = [512, 4096, 32768, 262144]  # A table holds about three pieces of text for each.
DIGITS = 16

_PIECE = struct.Struct("<8sII32s")  # A text's hash and length, and its bytes from some place on.
_PARTS, _WORDS = 4, _PIECE.size // 4
_ONE = 2**192


def shape(size: int) -> tuple[int, int, int]:
    """A cell has its number of pieces, and the sums of their checks and their words."""
    return _PARTS, size, 2 + _WORDS


def table(items: Iterable[bytes], size: int) -> np.ndarray:
    cells = np.zeros(shape(size), np.int64)
    for item in set(items):
        for piece in _pieces(item):
            places, check = _hashed(piece, size)
            cells[range(_PARTS), places] += [1, check, *np.frombuffer(piece, "<u4").tolist()]
    return cells


def union(total: np.ndarray) -> dict[bytes, int] | None:
    """Each item, and how many tables had it. Returns `None` if the table is too full to read."""
    cells = total.copy()
    pending = list(zip(*np.nonzero(cells[..., 0])))
    pieces: dict[bytes, int] = {}
    while pending:
        cell = cells[pending.pop()].copy()
        if (holders := int(cell[0])) <= 0:
            continue
        words, rest = np.divmod(cell[2:], holders)
        piece = words.astype("<u4").tobytes()
        places, check = _hashed(piece, total.shape[1])
        if not rest.any() and check * holders == int(cell[1]) and piece not in pieces:
            pieces[piece] = holders
            cells[range(_PARTS), places] -= cell
            pending += enumerate(places)
    if cells.any():
        return None
    items: dict[tuple[bytes, int], tuple[int, dict[int, bytes]]] = {}
    for piece, holders in pieces.items():
        name, length, start, content = _PIECE.unpack(piece)
        items.setdefault((name, length), (holders, {}))[1][start] = content
    return {
        b"".join(map(own.__getitem__, sorted(own)))[:length]: holders
        for (_, length), (holders, own) in items.items()
    }


def _pieces(text: bytes) -> Iterator[bytes]:
    name = hashlib.blake2b(text, digest_size=8).digest()
    for start in range(0, len(text) or 1, 32):
        yield _PIECE.pack(name, len(text), start, text[start : start + 32])


def _hashed(piece: bytes, size: int) -> tuple[list[int], int]:
    """Its place in each part, and a check that shows it to be alone in a cell."""
    *places, check = struct.unpack("<4IQ", hashlib.blake2b(piece, digest_size=24).digest())
    return [place % size for place in places], check >> 16


def digits(number: Fraction) -> list[int]:
    """In base 2**32, with random carries, so that their sums show only the total."""
    whole = round(number * _ONE)
    if abs(whole) >= 2 ** (32 * DIGITS - 8):
        raise ValueError("A column's numbers are too large to standardize. Rescale them.")
    carries = [0, *(secrets.randbits(23) for _ in range(DIGITS))]
    plain = ((whole >> 32 * place) % 2**32 for place in range(DIGITS))
    return [x + (out << 32) - into for x, into, out in zip(plain, carries, carries[1:])]


def number(total: np.ndarray) -> Fraction:
    whole, half = sum(x << 32 * n for n, x in enumerate(total.tolist())), 2 ** (32 * DIGITS - 1)
    return Fraction((whole + half) % (2 * half) - half, _ONE)
