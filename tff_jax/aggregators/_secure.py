"""A sum of real values on top of the secure sum of integers."""

import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language.intrinsics import federated_secure_sum_bitwidth
from tff_jax._language.placed import apply, zeros
from tff_jax._support import checks
from tff_jax._support.aliases import Placed, Tree
from tff_jax._support.origins import recorded
from tff_jax.aggregators._base import Aggregated, Aggregator, Contributions
from tff_jax.aggregators._pipeline import Phase, Pipeline, Stage, Staged
from tff_jax_executor import api

_WEIGHT_BITS = 24


@recorded
def secure_sum(bound: float, bits: int = 24) -> Aggregator:
    """As `sum`, through a secure sum of integers, which uses cryptography only at real sites.

    A client sends `round(clamp(value / bound, -1, 1) * weight * 2**(bits - 1))` for each
    coordinate, with NaN as zero. Weights go from 0 to `2**24`. `mean(secure_sum(bound))` is a
    secure mean.

    Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning" (2017).

    Args:
        bound: The largest size of a coordinate.
        bits: From 2 to 32. The range `±bound` has `2**bits` steps.

    Returns:
        The aggregator, with the metric `clamped`: the clients with a coordinate out of range.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.secure_sum(4.0)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 2, 1000]))
        7.0
    """
    checks.number("bound", bound)
    checks.integer("bits", bits, 2, 32)
    # The steps from zero to the bound. As an argument of 64 bits, it makes `encode` trace in 64
    # bits, where no cohort overflows.
    steps = np.int64(2 ** (int(bits) - 1))

    def encode(value: Tree, weight: jax.Array, steps: jax.Array) -> Tree:
        """Gives the client's integers, and the offset that keeps them from being negative."""
        weight = weight.astype(jnp.float64)
        offset = jnp.ceil(weight).astype(jnp.int64) * steps

        def integers(x: jax.Array) -> jax.Array:
            unit = jnp.clip(jnp.nan_to_num(x.astype(jnp.float64)) / bound, -1, 1)
            return jnp.round(unit * weight * steps).astype(jnp.int64) + offset

        return jax.tree.map(integers, value), offset

    def combine(state: Placed, clients: Contributions) -> Aggregated:
        def decode(totals: Tree) -> Tree:
            integers, offset = totals

            def real(x: jax.Array, like: np.ndarray) -> jax.Array:
                total = (x - offset).astype(jnp.float64) * (bound / int(steps))
                return total.astype(jnp.promote_types(like.dtype, jnp.float32))

            return jax.tree.map(real, integers, zeros(clients.values.type_signature))

        encoded = apply(encode, clients.values, clients.weights, steps)
        totals = federated_secure_sum_bitwidth(encoded, np.int64(bits + _WEIGHT_BITS + 1))
        return Aggregated(apply(decode, totals), state, {}, clients.memories)

    return Aggregator(Pipeline(combiner=Aggregator(combine), stages=(_clamping(bound),)))


def _clamping(bound: float) -> Stage:
    """Clamps on arrival, so that a round's discount can't bring a value back into the range."""

    def clamp(x: jax.Array) -> jax.Array:
        # Integers can't hold the bound. The encoding clamps them.
        return jnp.clip(x, -bound, bound) if api.is_inexact(x) else x

    def at_client(value: Tree, weight: jax.Array) -> tuple[Tree, jax.Array]:
        are_inside = jnp.array([(jnp.abs(x) <= bound).all() for x in jax.tree.leaves(value)])
        is_clamped = ~are_inside.all() & (weight != 0)
        return jax.tree.map(clamp, value), is_clamped.astype(jnp.int32)

    def next(state: Placed, clients: Contributions) -> Staged:
        values, is_clamped = apply(at_client, clients.values, clients.weights)
        count = federated_secure_sum_bitwidth(is_clamped, np.int32(1))
        return Staged(values, state, {"clamped": count})

    return Stage(Phase.CLAMP, next, has_state=False)
