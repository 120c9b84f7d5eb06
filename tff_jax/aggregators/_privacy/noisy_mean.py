"""The mean that all mechanisms share: it clips, sums, adds their noise and divides.

It takes no inner aggregator, since anything between the clipping and the noise could change how
much one client counts.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from tff_jax._language.intrinsics import federated_sum, federated_zip
from tff_jax._language.placed import apply
from tff_jax._support import origins, trees
from tff_jax._support.aliases import Placed, Tree
from tff_jax.aggregators._base import Aggregated, Aggregator, Contributions, restore_floats
from tff_jax.aggregators._clipping import Bound, as_bound, clip
from tff_jax.aggregators._privacy.mechanism import Mechanism

# The divisor of a noisy mean that is traced inside `expecting`.
_expected_cohort = contextvars.ContextVar[float | None]("expected_cohort", default=None)


def noisy_mean(mechanism: Mechanism, clip_norm: float | Bound) -> Aggregator:
    """Makes the private aggregator of a mechanism.

    Its state is the estimate of the clipping norm, the number of the round, and the noise's key.
    """
    bound = as_bound(clip_norm)
    is_adaptive = bound.learning_rate != 0
    if is_adaptive:
        value_multiplier, count_noise = mechanism.adaptive_noise()
    else:
        value_multiplier = mechanism.noise_multiplier
        count_noise = 0.0

    def init(zero: Tree, key: jax.Array) -> Tree:
        return jnp.float32(bound.initial), jnp.int32(0), key

    def at_client(value: Tree, weight: jax.Array, estimate: jax.Array) -> Tree:
        """Gives the clipped value, and for a quantile whether it was within the estimate."""
        norm = trees.norm(value)
        clipped = clip(trees.widen(value), norm, bound.multiplier * estimate)
        below = jnp.where(norm <= estimate, 0.5, -0.5)  # Centred, which halves its sensitivity.
        # With a fixed norm the count would get no noise, so it must not be sent.
        counted = below.astype(jnp.float32) if is_adaptive else ()
        return trees.keep(weight != 0, (clipped, counted))

    def scales_and_keys(state: Tree) -> Tree:
        """Gives the noise's scale and its key: one pair for the values, and one for the count."""
        estimate, _, key = state
        value_noise = value_multiplier * (bound.multiplier * estimate)
        value_key, count_key = jax.random.split(key)
        return (value_noise, value_key), (jnp.float32(count_noise), count_key)

    def next(state: Placed, clients: Contributions) -> Aggregated:
        cohort = _expected_cohort.get() or mechanism.clients_per_round

        def at_server(state: Tree, total: Tree, below: Tree) -> Tree:
            estimate, round, key = state
            norm = bound.multiplier * estimate
            if is_adaptive:
                estimate = bound.updated(estimate, below / cohort + 0.5)
            state = estimate, round + 1, key
            return restore_floats(trees.scale(1 / cohort, total), clients), state, norm

        estimate, round, _ = state
        total, below = federated_sum(apply(at_client, clients.values, clients.weights, estimate))
        for_values, for_count = apply(scales_and_keys, state)
        total = _with_noise(mechanism, total, for_values, round)
        if is_adaptive:
            below = _with_noise(mechanism, below, for_count, round)
        value, state, norm = apply(at_server, state, total, below)
        return Aggregated(value, state, {"clipping_norm": norm}, clients.memories)

    settings = {
        "noise_multiplier": mechanism.noise_multiplier,
        "clip_norm": clip_norm,
        "clients_per_round": mechanism.clients_per_round,
        **mechanism.own_settings(),
    }
    aggregator = Aggregator(next, init, privacy=mechanism, averages=True)
    return origins.remember(aggregator, mechanism.name, settings)


def _with_noise(
    mechanism: Mechanism, total: Placed, scale_and_key: Placed, round: Placed
) -> Placed:
    """Adds noise in a step of its own, which the executor knows by the names of its arguments."""

    def add(given: dict[str, Tree]) -> Tree:
        noise = mechanism.noise(given["key"], given["round"], given[mechanism.mark])
        return trees.add(given[mechanism.mark], noise, given["deviation"])

    scale, key = scale_and_key
    given = {mechanism.mark: total, "deviation": scale, "key": key, "round": round}
    return apply(add, federated_zip(given))


def standard_normal(key: jax.Array, like: Tree) -> Tree:
    """Draws independent noise of unit variance, in the shapes and dtypes of `like`."""

    def draw(key: jax.Array, x: jax.Array) -> jax.Array:
        # JAX gives each part of a complex number half of the variance.
        factor = 2**0.5 if jnp.iscomplexobj(x) else 1
        return jax.random.normal(key, x.shape, x.dtype) * factor

    return jax.tree.map(draw, trees.split_key(key, like), like)


@contextlib.contextmanager
def expecting(aggregator: Aggregator, cohort: float) -> Iterator[Aggregator]:
    """Yields a private aggregator that divides by `cohort`, if it is traced inside the `with`.

    The noisy mean may be inside wrappers of the user's own, which can't be built again with
    another divisor. That is why it gets the divisor from the context.
    """
    assert aggregator.privacy
    mechanism = dataclasses.replace(aggregator.privacy, clients_per_round=cohort)
    token = _expected_cohort.set(cohort)
    try:
        yield origins.inherited(dataclasses.replace(aggregator, privacy=mechanism), aggregator)
    finally:
        _expected_cohort.reset(token)
