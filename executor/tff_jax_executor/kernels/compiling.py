"""Tells when a kernel must be compiled again, and compiles it on another thread.

XLA needs no Python for that, so the caller can trace meanwhile.
"""

import functools
import os
from collections.abc import Hashable, Sequence
from concurrent import futures
from typing import Any

import jax


def form(layout: Hashable, arguments: Sequence[Any]) -> Hashable:
    """Returns all that a traced or compiled kernel depends on."""
    leaves, structure = jax.tree.flatten(arguments)
    return layout, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def in_background(lowered: jax.stages.Lowered) -> futures.Future[Any]:
    """Begins to compile, and returns the future executable."""

    def compile() -> jax.stages.Compiled:
        with jax.enable_x64(True):  # The setting is per thread, and part of the key of JAX's cache.
            return lowered.compile()

    return _pool().submit(compile)


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(thread_name_prefix="tff-jax-compile")


if hasattr(os, "register_at_fork"):  # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)
