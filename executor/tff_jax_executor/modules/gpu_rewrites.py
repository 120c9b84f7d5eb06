"""Faster forms of operations for XLA's GPU backend. `convolutions` has those for groups."""

from jax import Array, lax

from tff_jax_executor.modules import pooling
from tff_jax_executor.modules.operations import Operation, Rule


def _select(op: Operation, condition: Array, new: Array, old: Array) -> Array:
    """Hides the scalar condition of a select between matrices behind a barrier.

    A step that may be skipped ends in such a select for each weight. XLA fuses it into the product
    that gives the gradient only if it can't see how the condition is computed.
    """
    if condition.ndim or new.ndim < 2:
        raise NotImplementedError
    return lax.select(lax.optimization_barrier(condition), new, old)


RULES: dict[str, Rule] = {
    "stablehlo.select": _select,
    "stablehlo.select_and_scatter": pooling.gradient,  # XLA's own is a scatter of atomic sums.
}
