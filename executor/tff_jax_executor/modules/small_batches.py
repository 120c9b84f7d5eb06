"""Multiplies a small batch by a weight one vector at a time, on the CPU.

XLA's product of two matrices first copies the weight into a layout of its own. If that means
transposing it, the copy takes longer than a small batch's arithmetic. Its product with a vector
reads the weight where it is.
"""

import numpy as np
from jax import Array, lax

from tff_jax_executor.modules import operations
from tff_jax_executor.modules.operations import Operation
from tff_jax_executor.modules.updates import VECTOR_LANES

_MOST_EXAMPLES = 20
_LEAST_TERMS = 128  # In each sum. With fewer, the loop over the vectors costs more than it saves.
_CACHED_ELEMENTS = 1 << 16  # A weight up to this size stays in a core's cache between vectors.


def product(op: Operation, x: Array, weight: Array) -> Array:
    """Computes the product, or raises `NotImplementedError` if it is no such case."""
    is_float32 = x.dtype == weight.dtype == op.dtype == np.float32
    if "algorithm" in op or op.active is not None or not is_float32:
        raise NotImplementedError
    is_small = x.ndim == weight.ndim == 2 and 1 < len(x) <= _MOST_EXAMPLES
    if not is_small or x.shape[1] < _LEAST_TERMS or weight.size > _CACHED_ELEMENTS:
        raise NotImplementedError

    dimensions = operations.dot_dimensions(op)
    # A loop holds a narrow weight transposed, so each of its columns is contiguous.
    if dimensions == (((1,), (0,)), ((), ())) and 1 < weight.shape[1] < VECTOR_LANES:
        return lax.map(lambda column: lax.dot(x, column), weight.T).T
    # This is how a gradient passes back through a dense layer.
    if dimensions == (((1,), (1,)), ((), ())) and len(weight) >= VECTOR_LANES:
        return lax.map(lambda row: lax.dot(weight, row), x)
    raise NotImplementedError
