"""Arrays that never change, such as frozen weights, and so need never be copied again.

To its user a held array is a read-only NumPy array. A call that returns it unchanged gives the same
object, the CPU computes on it in place, and another device or a worker gets it once.
"""

import functools
import hashlib
import weakref
from typing import Any

import jax
import numpy as np

from tff_jax_executor.values import buffers
from tff_jax_executor.values.devices import Device

LEAST_BYTES = 1 << 20  # Of a model's frozen weights together. Fewer are simply copied.


class Held:
    """What is known of one such array. It lives as long as that does."""

    def __init__(self, view: np.ndarray) -> None:
        self._view = view  # Another object than the user's, which it must not keep alive.
        self._placed: dict[Device, jax.Array] = {}

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(bytes_of(self._view)).hexdigest()

    def on(self, device: Device) -> jax.Array:
        if device not in self._placed:
            with jax.enable_x64(True):
                self._placed[device] = jax.device_put(self._view, device)
        return self._placed[device]

    def __reduce__(self) -> tuple[Any, ...]:
        """For a cluster: it arrives as an array that is held there."""
        return hold, (self._view,)


_by_id: dict[int, Held] = {}


def of(array: object) -> Held | None:
    return _by_id.get(id(array))


def hold(array: Any) -> np.ndarray:
    """A copy of `array` that is held, unless it already is."""
    if of(array):
        return array
    own = buffers.aligned_empty(array.shape, array.dtype)
    own[...] = array
    # Through a read-only buffer, so that NumPy refuses to make it writable again.
    sealed = np.frombuffer(bytes_of(own).toreadonly(), own.dtype).reshape(own.shape)
    _by_id[id(sealed)] = Held(sealed.view())
    weakref.finalize(sealed, _by_id.pop, id(sealed))
    return sealed


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def reusing(known: np.ndarray, array: Any) -> np.ndarray:
    """`array`, held. That is `known` itself if they are the same, bit for bit."""
    if of(array):
        return array
    is_alike = (array.dtype, array.shape) == (known.dtype, known.shape)
    return known if is_alike and digest(array) == digest(known) else hold(array)


def digest(array: np.ndarray) -> str:
    """The SHA-256 of any array's bytes. A held one is hashed only once."""
    return (of(array) or Held(array)).digest
