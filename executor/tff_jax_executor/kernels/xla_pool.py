"""Helps client stages, one for each core, to share the one thread pool of XLA's CPU backend."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir

from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module

_LARGE_WEIGHT = 1 << 15  # A product with a weight of this many elements counts as large.
_WIDE_START = 64  # The number of operations that `move_onto` makes ready at once.
_ONE_AT_A_TIME = threading.Lock()


def move_onto(count: Any, weights: Sequence[Any]) -> Any:
    """Returns `count` unchanged, but computed so that what follows runs on a thread of the pool.

    A large product offers parts of itself to the pool. If its threads are idle they wake for
    nothing, since every core has its own clients, and that costs a fifth of the time. XLA hands a
    program to the pool when more than eight of its operations are ready at once.
    """
    if all(x.size < _LARGE_WEIGHT for x in weights):
        return count
    ready = lax.optimization_barrier([count + np.int32(i) for i in range(_WIDE_START)])
    return functools.reduce(lax.min, ready)


@functools.lru_cache(maxsize=256)
def may_wait(module: Module) -> bool:
    """Whether `module` may give the pool work and wait for it, as an FFT or batched LAPACK does."""

    def waits(op: Any) -> bool:
        if (
            op.name == "stablehlo.custom_call"
            and "lapack" in op.attributes["call_target_name"].value
        ):
            return any(operand.type.rank > 2 for operand in op.operands)
        return op.name == "stablehlo.fft"

    with mlir_tools.context():
        parsed = ir.Module.parse(module.bytecode)
        return any(map(waits, mlir_tools.nested_operations(parsed.operation)))


def pool_lock() -> contextlib.AbstractContextManager[Any]:
    """Returns the lock to hold while a stage that `may_wait` runs.

    In older JAX those libraries wait even on a thread of the pool. With a stage on each of its
    threads, none would be left to do the work. Newer JAX needs no lock.
    """
    return _ONE_AT_A_TIME if jax.__version_info__ < (0, 12, 1) else contextlib.nullcontext()
