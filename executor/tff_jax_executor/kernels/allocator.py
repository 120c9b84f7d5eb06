"""Keeps glibc from holding on to freed memory while a large model runs on the CPU."""

import contextlib
import ctypes
import functools
import platform
import threading
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Of `mallopt`.
_SMALL, _LARGEST = 256 << 10, 32 << 20  # glibc raises its own threshold as far as the second.
_lock, _users = threading.Lock(), 0


@functools.cache
def _version() -> tuple[int, ...]:
    name, version = platform.libc_ver()
    return tuple(map(int, version.split(".")[:2])) if name == "glibc" else ()


def release_freed() -> None:
    """Compiling a language model leaves over 100 MB in pieces that no array can reuse."""
    if _version():
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def without_holes() -> Iterator[None]:
    """Each of XLA's matrix products takes an aligned megabyte, which glibc before 2.38 often can't
    reuse: a deep model leaves 300 MB of them. In here they go straight back to the system."""
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _users
    if _version() and _version() < (2, 38):
        with _lock:
            _users += change
            ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _SMALL if _users else _LARGEST)
            ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2 * _LARGEST)
