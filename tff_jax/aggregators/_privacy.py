"""Differentially private means, with one client as the unit of privacy.

They take no inner aggregator: anything between the clipping and the noise could change how much
one client counts.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_jax._language.intrinsics import federated_sum
from tff_jax._language.placed import apply
from tff_jax._support import checks, trees
from tff_jax._support.trees import Tree
from tff_jax.aggregators._base import (
    Aggregated,
    Aggregator,
    Contributions,
    Privacy,
    restore_floats,
)
from tff_jax.aggregators._clipping import Bound, as_bound, clip


def gaussian(
    noise_multiplier: float,
    clip_norm: float | Bound,
    clients_per_round: float,
    *,
    count_noise: float | None = None,
) -> Aggregator:
    """Clips each value, sums them, adds Gaussian noise and divides by `clients_per_round`.

    Every client of nonzero weight counts once, whatever its weight.

    Args:
        noise_multiplier: The standard deviation of the noise over `clip_norm`.
        clip_norm: A number, or a `quantile`. Estimating that spends part of the noise multiplier,
            so the values get more noise and the guarantee stays the same.
        clients_per_round: The expected size of a cohort.
        count_noise: The standard deviation on a quantile's count of unclipped clients. By default
            it is `clients_per_round / 20`, and at least twice the noise multiplier.
    """
    privacy, bound = _mechanism(noise_multiplier, clients_per_round), as_bound(clip_norm)
    total = privacy.noise_multiplier
    if not bound.learning_rate or not total:
        return _private_mean(privacy, bound, total, 0.0, _independent_noise)
    if count_noise is None:
        count_noise = max(clients_per_round / 20, 2 * total)
    if checks.number("count_noise", count_noise) <= total / 2:
        raise ValueError(
            f"With count_noise={count_noise}, the count alone spends more privacy than the noise "
            f"multiplier {total} allows. Make it more than {total / 2}."
        )
    on_values = (total**-2 - (2 * count_noise) ** -2) ** -0.5  # Andrew et al. (2021), theorem 1.
    return _private_mean(privacy, bound, on_values, count_noise, _independent_noise)


def tree_aggregation(
    noise_multiplier: float,
    clip_norm: float,
    clients_per_round: float,
    *,
    restart_every: int | None = None,
) -> Aggregator:
    """As `gaussian`, with the correlated noise of DP-FTRL (Kairouz et al., 2021).

    The sum of the first t results has the noise of one node for each set bit of t. The guarantee
    needs no random sampling, but a client may take part only once in a tree: use a
    `data.CyclicSampler`, and give its `period` as `restart_every`.
    """
    if isinstance(clip_norm, Bound):
        raise ValueError("The noise of a tree's nodes must cancel, so clip_norm must be a number.")
    period = None if restart_every is None else checks.integer("restart_every", restart_every)
    privacy = _mechanism(noise_multiplier, clients_per_round, tree=True, restart_every=period)

    def noise(key: jax.Array, round: Any, like: Tree) -> Tree:
        tree, before = jnp.divmod(round, period or 2**31 - 1)

        def node(level: Any, leaves: Any) -> Tree:
            """The noise of the node on `level` that ends the first `leaves` leaves."""
            by_level = jax.random.fold_in(jax.random.fold_in(key, tree), level)
            return _normal(jax.random.fold_in(by_level, leaves >> level), like)

        # Adding one to `before` clears its trailing ones, and sets the next bit.
        height = lax.population_count(before ^ (before + 1)) - 1
        remove = lambda level, total: trees.subtract(total, node(level, before))  # noqa: E731
        return lax.fori_loop(jnp.int32(0), height, remove, node(height, before + 1))

    return _private_mean(privacy, as_bound(clip_norm), privacy.noise_multiplier, 0.0, noise)


def _mechanism(noise_multiplier: float, clients_per_round: float, **tree: Any) -> Privacy:
    return Privacy(
        checks.number("noise_multiplier", noise_multiplier, f"[0, {math.inf})"),
        checks.number("clients_per_round", clients_per_round),
        **tree,
    )


def _normal(key: jax.Array, like: Tree) -> Tree:
    def draw(key: jax.Array, x: Any) -> Any:  # Each part of a complex number needs unit variance.
        return jax.random.normal(key, x.shape, x.dtype) * (2**0.5 if jnp.iscomplexobj(x) else 1)

    return jax.tree.map(draw, trees.split_key(key, like), like)


def _independent_noise(key: jax.Array, round: Any, like: Tree) -> Tree:
    return _normal(jax.random.fold_in(key, round), like)


def _private_mean(
    privacy: Privacy, bound: Bound, on_values: float, on_count: float, noise: Callable[..., Tree]
) -> Aggregator:
    cohort = privacy.clients_per_round

    def at_client(value: Tree, weight: Any, estimate: Any) -> Any:
        norm = trees.norm(value)
        clipped = clip(trees.widen(value), norm, bound.multiplier * estimate)
        below = jnp.where(norm <= estimate, 0.5, -0.5)  # Centred, which halves its sensitivity.
        return trees.keep(weight != 0, (clipped, below.astype(jnp.float32)))

    def next(state: Any, clients: Contributions) -> Aggregated:
        def at_server(state: Any, totals: Any) -> Any:
            (estimate, round, key), (total, below) = state, totals
            value_key, count_key = jax.random.split(key)
            norm = bound.multiplier * estimate
            total = trees.add(total, noise(value_key, round, total), on_values * norm)
            below += on_count * _independent_noise(count_key, round, below)
            state = bound.updated(estimate, below / cohort + 0.5), round + 1, key
            return restore_floats(trees.scale(1 / cohort, total), clients), state, norm

        totals = federated_sum(apply(at_client, clients.values, clients.weights, state[0]))
        value, state, norm = apply(at_server, state, totals)
        return Aggregated(value, state, {"clipping_norm": norm}, clients.memories)

    def init(zero: Tree, key: jax.Array) -> Tree:
        return jnp.float32(bound.initial), jnp.int32(0), key

    return Aggregator(next, init, privacy=privacy)
