"""A sum of real values on top of the secure sum of integers. It uses no cryptography."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language.intrinsics import federated_secure_sum_bitwidth
from tff_jax._language.placed import apply
from tff_jax._support import checks
from tff_jax._support.trees import Tree
from tff_jax.aggregators._base import Aggregated, Aggregator, Contributions, zeros

_WEIGHT_BITS = 24


def secure_sum(bound: float, bits: int = 24) -> Aggregator:
    """As `sum`, with each coordinate clamped to `±bound` and rounded to `2**bits` steps.

    `mean(secure_sum(bound))` is a secure mean. Weights go from 0 to `2**24`. The metric `clamped`
    counts the clients that had a coordinate out of range; NaN counts as zero.
    """
    checks.number("bound", bound)
    # A 64-bit argument makes the functions trace in 64 bits, where no cohort overflows.
    half = np.int64(2 ** (checks.integer("bits", bits, 2, 32) - 1))

    def encode(value: Tree, weight: Any, half: Any) -> Any:
        weight = weight.astype(jnp.float64)
        offset = jnp.ceil(weight).astype(jnp.int64) * half  # Inputs may not be negative.

        def integers(x: jax.Array) -> jax.Array:
            unit = jnp.clip(jnp.nan_to_num(x.astype(jnp.float64)) / bound, -1, 1)
            return jnp.round(unit * weight * half).astype(jnp.int64) + offset

        inside = jnp.array([(jnp.abs(x) <= bound).all() for x in jax.tree.leaves(value)]).all()
        return jax.tree.map(integers, value), offset, (~inside & (weight != 0)).astype(jnp.int64)

    def next(state: Any, clients: Contributions) -> Aggregated:
        def decode(totals: Any) -> Any:
            integers, offset, clamped = totals

            def real(x: jax.Array, like: np.ndarray) -> jax.Array:
                total = (x - offset).astype(jnp.float64) * (bound / int(half))
                return total.astype(jnp.promote_types(like.dtype, jnp.float32))

            value = jax.tree.map(real, integers, zeros(clients.values.type_signature))
            return value, clamped.astype(jnp.int32)

        encoded = apply(encode, clients.values, clients.weights, half)
        totals = federated_secure_sum_bitwidth(encoded, np.int64(bits + _WEIGHT_BITS + 1))
        value, clamped = apply(decode, totals)
        return Aggregated(value, state, {"clamped": clamped}, clients.memories)

    return Aggregator(next)
