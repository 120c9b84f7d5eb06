"""Keeps XLA's CPU backend from holding all of a model's half-precision weights in float32."""

import math
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.mlir import ir

from tff_jax_executor.modules import operations
from tff_jax_executor.modules.operations import Operation

_LARGE = 1 << 16  # Elements.
_HALVES = "bf16", "f16"


def product(op: Operation, a: Array, b: Array) -> Array:
    """Multiplies by a large half-precision weight, widening it only here.

    XLA would widen every weight before a loop, once for each core. A barrier that ties the weight
    to the other operand makes it widen one at a time instead, where it is used.
    """
    sources = [_source(value) for value in op.mlir.operands]
    if not any(sources) or "algorithm" in op or op.dtype.itemsize > 4:
        raise NotImplementedError
    narrow = [op.values[source[0]] if source else x for source, x in zip(sources, (a, b))]
    wide = [x.astype(np.float32) for x in lax.optimization_barrier(narrow)]
    for index, source in enumerate(sources):
        for order in source[1] if source else ():
            wide[index] = lax.transpose(wide[index], order)
    dimensions = operations.dot_dimensions(op)
    return lax.dot_general(wide[0], wide[1], dimensions, op.precision()).astype(op.dtype)


def _source(value: Any) -> tuple[ir.Value, list[tuple[int, ...]]] | None:
    """Finds the large half-precision argument that `value` is a transposed or widened form of.

    Returns that argument and the permutations, or `None`.
    """
    orders: list[tuple[int, ...]] = []
    while not isinstance(value.owner, ir.Block):
        maker = value.owner.operation
        if maker.name == "stablehlo.transpose":
            orders.insert(0, Operation(maker).integers("permutation"))
        elif maker.name != "stablehlo.convert" or str(value.type.element_type) != "f32":
            return None
        value = maker.operands[0]
    is_half = str(value.type.element_type) in _HALVES
    return (value, orders) if is_half and math.prod(value.type.shape) >= _LARGE else None
