"""Limits the L2 norm of each client's value, to a fixed bound or to one that adapts."""

import dataclasses

import jax
import jax.numpy as jnp

from tff_jax._language.intrinsics import federated_sum
from tff_jax._language.placed import apply
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Placed, Tree
from tff_jax._support.origins import recorded
from tff_jax.aggregators._base import Aggregator, Contributions
from tff_jax.aggregators._mean import nested
from tff_jax.aggregators._pipeline import Phase, Stage, Staged, pipeline_of


@dataclasses.dataclass(frozen=True)
class Bound:
    """A bound on norms, as `quantile` describes it. A fixed one has a learning rate of zero."""

    initial: float
    target: float = 0.5
    learning_rate: float = 0.0
    multiplier: float = 1.0

    def updated(self, estimate: jax.Array, fraction_below: jax.Array) -> jax.Array:
        """Returns the next estimate, given the fraction of clients that were within this one."""
        step = jnp.exp(-self.learning_rate * (fraction_below - self.target))
        return jnp.clip(estimate * step, 1e-20, 1e20).astype(jnp.float32)


def quantile(
    target: float = 0.5,
    *,
    initial: float = 1.0,
    learning_rate: float = 0.2,
    multiplier: float = 1.0,
) -> Bound:
    """A norm that adapts, to give `clipping`, `zeroing` or `gaussian` in place of a number.

    It follows a quantile of the clients' norms. With `below` the fraction that are within the
    estimate in a round:

        bound = multiplier * estimate
        estimate = estimate * exp(-learning_rate * (below - target))

    Andrew et al., "Differentially Private Learning with Adaptive Clipping" (2021).

    Args:
        target: The quantile, from 0 to 1.
        initial: The first estimate.
        learning_rate: How fast it moves.
        multiplier: The bound is this many times the estimate.

    Returns:
        The bound.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.clipping(tff.aggregators.quantile(0.8, initial=2.0))
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 8]))
        1.5
    """
    return Bound(
        checks.number("initial", initial),
        checks.number("target", target, "[0, 1]"),
        checks.number("learning_rate", learning_rate),
        checks.number("multiplier", multiplier),
    )


def as_bound(norm: float | Bound) -> Bound:
    """Turns a number into a fixed bound."""
    return norm if isinstance(norm, Bound) else Bound(checks.number("The norm", norm))


def clip(value: Tree, norm: jax.Array, limit: jax.Array) -> Tree:
    """Scales `value`, whose norm is `norm`, down to `limit`. What isn't finite becomes zero."""
    factor = limit / jnp.maximum(norm, limit)
    return trees.keep(jnp.isfinite(norm), trees.scale(factor, value))


@recorded
def clipping(norm: float | Bound, inner: Aggregator | None = None) -> Aggregator:
    """Scales each value down to a bound, which limits how far one client can move the result.

        value * min(1, bound / norm(value))

    What isn't finite becomes zero. It acts on the value as it was sent, after any compression.

    Sun et al., "Can You Really Backdoor Federated Learning?" (2019).

    Args:
        norm: The bound on the L2 norm of a client's whole value: a number, or a `quantile`.
        inner: The other steps, and how the values are combined. By default, the weighted mean.

    Returns:
        The aggregator, with the metrics `clipping_norm` and `clipped`, a number of clients.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.clipping(5.0)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 3, 80]))
        3.0
    """
    return _limiting(Phase.CLIP, as_bound(norm), nested(inner, "clipping"))


@recorded
def zeroing(norm: float | Bound, inner: Aggregator | None = None) -> Aggregator:
    """Replaces with zero each value that is over a bound or not finite, as corrupt data gives.

        value if norm(value) <= bound else 0

    The client keeps its weight. It acts on the value as it was sent, after any compression and
    before any clipping.

    Args:
        norm: The bound on the L2 norm of a client's whole value: a number, or a `quantile`.
        inner: The other steps, and how the values are combined. By default, the weighted mean.

    Returns:
        The aggregator, with the metrics `zeroing_norm` and `zeroed`, a number of clients.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.zeroing(10.0)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 5, 80]))
        2.0
    """
    return _limiting(Phase.ZERO, as_bound(norm), nested(inner, "zeroing"))


def _zero(value: Tree, norm: jax.Array, limit: jax.Array) -> Tree:
    """Replaces `value` with zero, unless its `norm` is within `limit`."""
    return trees.keep(norm <= limit, value)


# For each phase: what it does to a value, and the names of its two metrics.
_LIMITS = {
    Phase.ZERO: (_zero, "zeroing_norm", "zeroed"),
    Phase.CLIP: (clip, "clipping_norm", "clipped"),
}


def _limiting(phase: Phase, bound: Bound, inner: Aggregator) -> Aggregator:
    """Adds a stage that zeroes or clips. Its state is the estimate of the bound."""
    limit, norm_name, count_name = _LIMITS[phase]
    if inner.privacy and bound.learning_rate:
        raise ValueError(
            "A quantile outside a private aggregator is estimated without noise, which would void "
            "the guarantee. Use a fixed norm here, or give the quantile to aggregators.gaussian."
        )

    def at_client(value: Tree, weight: jax.Array, estimate: jax.Array) -> tuple[Tree, jax.Array]:
        norm = trees.norm(value)
        largest = bound.multiplier * estimate
        is_present = weight != 0
        is_below = is_present & (norm <= estimate)
        is_over = is_present & ~(norm <= largest)  # A norm of NaN is over any bound.
        return limit(value, norm, largest), jnp.array([is_present, is_below, is_over], jnp.int32)

    def at_server(estimate: jax.Array, counts: jax.Array) -> tuple[jax.Array, ...]:
        present, below, over = counts
        updated = jnp.where(present > 0, bound.updated(estimate, below / present), estimate)
        return updated, bound.multiplier * estimate, over

    def next(estimate: Placed, clients: Contributions) -> Staged:
        values, counts = apply(at_client, clients.values, clients.weights, estimate)
        if inner.privacy:  # The counts have no noise, so they stay with the clients.
            return Staged(values, estimate, {norm_name: estimate})
        estimate, used, over = apply(at_server, estimate, federated_sum(counts))
        return Staged(values, estimate, {norm_name: used, count_name: over})

    def init(zero: Tree, key: jax.Array) -> Tree:
        return jnp.float32(bound.initial), inner.init(zero, key)

    pipeline = pipeline_of(inner).around(Stage(phase, next))
    return dataclasses.replace(inner, next=pipeline, init=init)
