"""Limits the L2 norm of each client's value, to a fixed bound or to one that adapts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tff_jax._language.intrinsics import federated_sum, federated_zip
from tff_jax._language.placed import apply
from tff_jax._support import checks, trees
from tff_jax._support.trees import Tree
from tff_jax.aggregators._base import Aggregated, Aggregator, Contributions, nested, with_metrics


@dataclasses.dataclass(frozen=True)
class Bound:
    """A norm that follows a quantile of the clients' norms. A fixed one never learns."""

    initial: float
    target: float = 0.5
    learning_rate: float = 0.0
    multiplier: float = 1.0

    def updated(self, estimate: Any, fraction_below: Any) -> jax.Array:
        step = jnp.exp(-self.learning_rate * (fraction_below - self.target))
        return jnp.clip(estimate * step, 1e-20, 1e20).astype(jnp.float32)


def quantile(
    target: float = 0.5,
    *,
    initial: float = 1.0,
    learning_rate: float = 0.2,
    multiplier: float = 1.0,
) -> Bound:
    """A bound of `multiplier` times a running estimate of a quantile of the clients' norms.

    The estimate moves geometrically, as in Andrew et al., "Differentially Private Learning with
    Adaptive Clipping" (2021).
    """
    return Bound(
        checks.number("initial", initial),
        checks.number("target", target, "[0, 1]"),
        checks.number("learning_rate", learning_rate),
        checks.number("multiplier", multiplier),
    )


def as_bound(norm: float | Bound) -> Bound:
    return norm if isinstance(norm, Bound) else Bound(checks.number("The norm", norm))


def clip(value: Tree, norm: Any, limit: Any) -> Tree:
    """`value`, whose norm is `norm`, scaled down to `limit`. What isn't finite becomes zero."""
    factor = limit / jnp.maximum(norm, limit)
    return trees.keep(jnp.isfinite(norm), trees.scale(factor, value))


def clipping(norm: float | Bound, inner: Aggregator | None = None) -> Aggregator:
    """Scales each value down to at most `norm`, then hands them to `inner`: by default, a mean."""
    return _limiting(clip, "clipping_norm", "clipped", as_bound(norm), nested(inner, "clipping"))


def zeroing(norm: float | Bound, inner: Aggregator | None = None) -> Aggregator:
    """Replaces with zero each value that is over `norm` or not finite. It keeps its weight."""

    def zero(value: Tree, norm: Any, limit: Any) -> Tree:
        return trees.keep(norm <= limit, value)

    return _limiting(zero, "zeroing_norm", "zeroed", as_bound(norm), nested(inner, "zeroing"))


def _limiting(
    limit: Callable[..., Tree], norm_name: str, count_name: str, bound: Bound, inner: Aggregator
) -> Aggregator:
    if inner.privacy and bound.learning_rate:
        raise ValueError(
            "A quantile outside a private aggregator is estimated without noise, which would void "
            "the guarantee. Use a fixed norm here, or give the quantile to aggregators.gaussian."
        )

    def at_client(value: Tree, weight: Any, estimate: Any) -> Any:
        norm, largest, present = trees.norm(value), bound.multiplier * estimate, weight != 0
        counts = present, present & (norm <= estimate), present & ~(norm <= largest)
        return limit(value, norm, largest), jnp.array(counts, jnp.int32)

    def at_server(estimate: Any, counts: Any) -> Any:
        present, below, over = counts
        updated = jnp.where(present > 0, bound.updated(estimate, below / present), estimate)
        return updated, bound.multiplier * estimate, over

    def next(state: Any, clients: Contributions) -> Aggregated:
        values, counts = apply(at_client, clients.values, clients.weights, state[0])
        result = inner.next(state[1], clients._replace(values=values))
        estimate, used, over = apply(at_server, state[0], federated_sum(counts))
        metrics = {norm_name: used} | ({} if inner.privacy else {count_name: over})
        return with_metrics(result, **metrics)._replace(
            state=federated_zip((estimate, result.state))
        )

    def init(zero: Tree, key: jax.Array) -> Tree:
        return jnp.float32(bound.initial), inner.init(zero, key)

    return dataclasses.replace(inner, next=next, init=init)
