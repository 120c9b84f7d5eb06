"""Held arrays: those that never change, such as frozen weights, and so need never be copied again.

To its user a held array is a read-only NumPy array. This module knows it by its identity. A call
that returns it unchanged gives the same object, the CPU computes on it in place, and another device
or a worker gets it only once.
"""

import functools
import hashlib
import weakref
from typing import Any

import jax
import numpy as np

from tff_jax_executor.values import buffers
from tff_jax_executor.values.devices import Device

LEAST_BYTES = 1 << 20  # Frozen weights that are smaller than this in all are simply copied.


class Held:
    """A held array's digest and its copies on devices. They live as long as the array does."""

    def __init__(self, view: np.ndarray) -> None:
        self._view = view  # The user's own object would be kept alive for ever by `_by_id`.
        self._placed: dict[Device, jax.Array] = {}

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(bytes_of(self._view)).hexdigest()

    def on(self, device: Device) -> jax.Array:
        """Returns the array on `device`, copying it there the first time."""
        if device not in self._placed:
            with jax.enable_x64(True):
                self._placed[device] = jax.device_put(self._view, device)
        return self._placed[device]

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes it arrive at a cluster's worker as an array that is held there."""
        return hold, (self._view,)


_by_id: dict[int, Held] = {}


def of(array: object) -> Held | None:
    """Returns the record of `array` if it is held, and otherwise `None`."""
    return _by_id.get(id(array))


def hold(array: Any) -> np.ndarray:
    """Returns a held copy of `array`, or `array` itself if it is held already."""
    if of(array):
        return array
    own = buffers.aligned_empty(array.shape, array.dtype)
    own[...] = array
    # NumPy refuses to make an array writable again if its buffer is read-only.
    sealed = np.frombuffer(bytes_of(own).toreadonly(), own.dtype).reshape(own.shape)
    _by_id[id(sealed)] = Held(sealed.view())
    weakref.finalize(sealed, _by_id.pop, id(sealed))
    return sealed


def bytes_of(array: np.ndarray) -> memoryview:
    """Returns the bytes of `array`, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def reusing(known: np.ndarray, array: Any) -> np.ndarray:
    """Holds `array`, but returns `known` in its place if the two are the same, bit for bit."""
    if of(array):
        return array
    is_alike = (array.dtype, array.shape) == (known.dtype, known.shape)
    return known if is_alike and digest(array) == digest(known) else hold(array)


def digest(array: np.ndarray) -> str:
    """Returns the SHA-256 of any array's bytes. A held array is hashed only once."""
    return (of(array) or Held(array)).digest
