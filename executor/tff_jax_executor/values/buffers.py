"""Allocates arrays with spare rows.

XLA compiles again for every new shape, so sizes are rounded up to a few buckets.
"""

import math
from typing import Any

import numpy as np

# The smallest bucket on a device has this many bytes or this many rows, whichever is less.
_LEAST_BYTES = 1 << 20
_LEAST_ROWS = 1 << 12
_LARGEST_STEP_BYTES = 256 << 20  # Above this size, buckets grow by it and no longer double.
_ALIGNMENT = 64  # XLA's CPU backend uses an array in place, without a copy, if it is so aligned.


def bucket(size: int, smallest: int = 1) -> int:
    """Rounds `size` up to `smallest` if it fits in that, and otherwise to a power of two."""
    smallest = max(smallest, 1)
    if size <= smallest:
        return smallest
    return 1 << (int(size) - 1).bit_length()


def resident_rows(count: int, row_bytes: int) -> int:
    """Returns how many rows to allocate for `count` rows that stay on a device.

    All small data gets the same size. Then the size doubles, and for very large data it grows in
    steps. On the CPU, rows that are never written take no memory.
    """
    row_bytes = max(row_bytes, 1)
    step = bucket(_LARGEST_STEP_BYTES // row_bytes)
    if count > step:
        return math.ceil(count / step) * step
    smallest = min(bucket(_LEAST_BYTES // row_bytes), _LEAST_ROWS)
    return bucket(count, smallest)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns zeros that XLA's CPU backend can use without a copy."""
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an uninitialized array that XLA's CPU backend can use without a copy."""
    return _aligned(np.empty, shape, dtype)


def _aligned(allocate: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    if dtype == object:
        return np.empty(shape, object)
    size = math.prod(shape) * dtype.itemsize
    raw = allocate(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def with_rows(array: Any, count: int) -> Any:
    """Pads a NumPy array with zeros, to `count` rows. Any other array is returned as it is."""
    if not isinstance(array, np.ndarray) or len(array) >= count:
        return array
    padded = aligned_zeros((count, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
