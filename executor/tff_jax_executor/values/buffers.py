"""Arrays with more rows than they need. Every distinct shape is compiled, so there are few."""

import math
from typing import Any

import numpy as np

_LEAST_BYTES, _LEAST_ROWS, _LARGEST_STEP_BYTES = 1 << 20, 1 << 12, 256 << 20


def bucket(size: int, spare: int = 1) -> int:
    """`spare` if `size` fits in that, else the next power of two."""
    return max(spare, 1) if size <= max(spare, 1) else 1 << (int(size) - 1).bit_length()


def resident_rows(count: int, row_bytes: int) -> int:
    """The room for `count` rows that stay on a device.

    All small data gets the same. Then the room doubles, and for very large data it grows in steps.
    On the CPU, rows that are never written take no memory.
    """
    least, step = (bucket(n // max(row_bytes, 1)) for n in (_LEAST_BYTES, _LARGEST_STEP_BYTES))
    if count > step:
        return math.ceil(count / step) * step
    return bucket(count, min(least, _LEAST_ROWS))


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """XLA's CPU backend uses an array in place, without a copy, if it is aligned to 64 bytes."""
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return _aligned(np.empty, shape, dtype)


def _aligned(allocate: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    if dtype == object:
        return np.empty(shape, object)
    size = math.prod(shape) * dtype.itemsize
    raw = allocate(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def with_rows(array: Any, count: int) -> Any:
    """`array` with zeros after it, to `count` rows. Only an array on the host changes."""
    if not isinstance(array, np.ndarray) or len(array) >= count:
        return array
    room = aligned_zeros((count, *array.shape[1:]), array.dtype)
    room[: len(array)] = array
    return room
