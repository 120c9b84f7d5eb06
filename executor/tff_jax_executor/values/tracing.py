"""Tells whether the caller is inside `jax.jit`, `jax.grad` or another transformation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


def is_tracing() -> bool:
    return get_opaque_trace_state() != _NOT_TRACING


def array_module() -> Any:
    """Returns `jax.numpy` under a trace, and otherwise NumPy, which compiles nothing."""
    return jnp if is_tracing() else np
