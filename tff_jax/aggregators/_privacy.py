"""Differentially private means, with one client as the unit of privacy.

They take no inner aggregator: anything between the clipping and the noise could change how much
one client counts.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_jax._language.intrinsics import federated_sum, federated_zip
from tff_jax._language.placed import apply
from tff_jax._support import checks, origins, trees
from tff_jax._support.aliases import Placed, Tree
from tff_jax._support.origins import recorded
from tff_jax.aggregators import _accounting
from tff_jax.aggregators._base import (
    Aggregated,
    Aggregator,
    Contributions,
    Privacy,
    restore_floats,
)
from tff_jax.aggregators._clipping import Bound, as_bound, clip
from tff_jax.aggregators._ledger import Ledger
from tff_jax.data._samplers import SeededSampler
from tff_jax_executor import api

# The divisor of a private mean that is traced inside `expecting`.
_expected = contextvars.ContextVar[float | None]("expected_cohort", default=None)


@recorded
def gaussian(
    noise_multiplier: float,
    clip_norm: float | Bound,
    clients_per_round: float,
    *,
    count_noise: float | None = None,
) -> Aggregator:
    """A mean with differential privacy for each client, by the Gaussian mechanism.

    Every client of nonzero weight counts once, whatever its weight:

        noise = normal(0, noise_multiplier * clip_norm)
        (sum(clip(value, clip_norm)) + noise) / clients_per_round

    The noise's key is a secret, which each call of an `initialize` gets from the operating system.

    McMahan et al., "Learning Differentially Private Recurrent Language Models" (2018).
    Andrew et al., "Differentially Private Learning with Adaptive Clipping" (2021).

    Args:
        noise_multiplier: The standard deviation of the noise over `clip_norm`.
        clip_norm: A number, or a `quantile`. Estimating that spends part of the noise multiplier,
            so the values get more noise and the guarantee stays the same.
        clients_per_round: The expected size of a cohort.
        count_noise: The standard deviation on a quantile's count of unclipped clients. By default
            it is `clients_per_round / 20`, and at least twice the noise multiplier.

    Returns:
        The aggregator, with the metric `clipping_norm`. `epsilon` says what it spends.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.gaussian(1.0, clip_norm=2.0, clients_per_round=1000)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> round(float(combine([1, 50] * 500)), 1)
        1.5
    """
    privacy, bound = _mechanism(noise_multiplier, clients_per_round), as_bound(clip_norm)
    total = privacy.noise_multiplier
    if not bound.learning_rate or not total:
        return _noisy_mean(privacy, bound, total, 0.0, _independent_noise)
    if count_noise is None:
        count_noise = max(clients_per_round / 20, 2 * total)
    if checks.number("count_noise", count_noise) <= total / 2:
        raise ValueError(
            f"With count_noise={count_noise}, the count alone spends more privacy than the noise "
            f"multiplier {total} allows. Make it more than {total / 2}."
        )
    on_values = total / (1 - (total / count_noise / 2) ** 2) ** 0.5  # Andrew et al., theorem 1.
    return _noisy_mean(privacy, bound, on_values, count_noise, _independent_noise)


@recorded
def tree_aggregation(
    noise_multiplier: float,
    clip_norm: float | Bound,
    clients_per_round: float,
    *,
    restart_every: int | None = None,
) -> Aggregator:
    """As `gaussian`, with the correlated noise of DP-FTRL, which needs no random sampling.

    Rounds are the leaves of a binary tree, and each node has its own noise. The sum of the first t
    results has the noise of one node for each set bit of t, and not of t rounds. A client may take
    part only once in a tree, so use a `data.CyclicSampler`.

    Kairouz et al., "Practical and Private (Deep) Learning without Sampling or Shuffling" (2021).

    Args:
        noise_multiplier: The standard deviation of a node's noise over `clip_norm`.
        clip_norm: The largest L2 norm of a client's value. It must be a number.
        clients_per_round: The size of a cohort.
        restart_every: The rounds in a tree: the sampler's `period`. By default it never restarts.

    Returns:
        The aggregator, with the metric `clipping_norm`. `epsilon` says what it spends.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.tree_aggregation(1.0, 2.0, clients_per_round=1000)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> round(float(combine([1, 50] * 500)), 1)
        1.5
    """
    if isinstance(clip_norm, Bound):
        raise ValueError("The noise of a tree's nodes must cancel, so clip_norm must be a number.")
    period = None if restart_every is None else checks.integer("restart_every", restart_every)
    privacy = _mechanism(noise_multiplier, clients_per_round, tree=True, restart_every=period)

    def noise(key: jax.Array, round: jax.Array, like: Tree) -> Tree:
        tree, before = jnp.divmod(round, period or 2**31 - 1)

        def node(level: jax.Array, leaves: jax.Array) -> Tree:
            """The noise of the node on `level` that ends the first `leaves` leaves."""
            by_level = jax.random.fold_in(jax.random.fold_in(key, tree), level)
            return _normal(jax.random.fold_in(by_level, leaves >> level), like)

        def remove(level: jax.Array, total: Tree) -> Tree:
            return trees.subtract(total, node(level, before))

        # Adding one to `before` clears its trailing ones, and sets the next bit.
        height = lax.population_count(before ^ (before + 1)) - 1
        return lax.fori_loop(jnp.int32(0), height, remove, node(height, before + 1))

    return _noisy_mean(privacy, as_bound(clip_norm), privacy.noise_multiplier, 0.0, noise)


def private_mean(
    sampler: SeededSampler,
    *,
    clip_norm: float | Bound = 1.0,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    rounds: int = 0,
    delta: float | None = None,
    tree: bool = False,
    accountant: str = "rdp",
) -> Aggregator:
    """`gaussian` or `tree_aggregation`, set up for a sampler as `tff-jax train` does it.

    It divides by the sampler's mean cohort after dropout, and restarts a tree at its `period`.

    Args:
        sampler: The one to give `train` too: Poisson, uniform or cyclic; for a tree, cyclic.
        clip_norm: The largest L2 norm of a client's value: a number, or a `quantile`.
        noise_multiplier: The standard deviation of the noise over `clip_norm`.
        epsilon: Instead, take the least noise that spends at most this. It needs `rounds`.
        rounds: Those of the whole run. `train` refuses more, if they would exceed `epsilon`.
        delta: For `epsilon`, and then for `train`. By default 1e-5, or less for a large population.
        tree: Use the correlated noise of `tree_aggregation`.
        accountant: "rdp" or "pld", as for `epsilon`. `train` then reports by the same one.

    Returns:
        The aggregator. Compression and `zeroing` nest around it, and run before its clipping.

    Example:
        >>> from tff_jax import aggregators, data
        >>> sampler = data.PoissonSampler(10_000, 100)
        >>> private = aggregators.private_mean(sampler, epsilon=3.0, rounds=500)
        >>> round(aggregators.epsilon(private, sampler, 500, 1e-5), 1)
        3.0
    """
    return private_mean_after(
        (),
        sampler,
        clip_norm=clip_norm,
        noise_multiplier=noise_multiplier,
        epsilon=epsilon,
        rounds=rounds,
        delta=delta,
        tree=tree,
        accountant=accountant,
    )


def private_mean_after(
    earlier: Sequence[Ledger],
    sampler: SeededSampler,
    *,
    clip_norm: float | Bound,
    noise_multiplier: float | None,
    epsilon: float | None,
    rounds: int,
    delta: float | None,
    tree: bool,
    accountant: str,
) -> Aggregator:
    """As `private_mean`, with an `epsilon` of which the `earlier` runs have spent a part."""
    if (noise_multiplier is None) == (epsilon is None):
        raise ValueError("Give either noise_multiplier=, or epsilon= and rounds=.")
    _accounting.accountable(sampler)
    _accounting.check_accountant(accountant, type(sampler).__name__)
    cohort = sampler.clients_per_round * (1 - sampler.dropout)
    period = getattr(sampler, "period", None)

    delta = _accounting.default_delta(sampler.population) if delta is None else delta

    def make(noise: Any) -> Any:
        made: Any = (
            tree_aggregation(noise, clip_norm, cohort, restart_every=period)
            if tree
            else gaussian(noise, clip_norm, cohort)
        )
        privacy = dataclasses.replace(made.privacy, accountant=accountant)
        if epsilon is not None:
            privacy = _accounting.limited(privacy, epsilon, delta)
        return origins.inherited(dataclasses.replace(made, privacy=privacy), made)

    if epsilon is None:
        return make(noise_multiplier)
    rounds = checks.integer("With epsilon, rounds", rounds)
    return make(_accounting.least_noise(make(1.0).privacy, sampler, rounds, earlier))


@contextlib.contextmanager
def expecting(aggregator: Aggregator, cohort: float) -> Iterator[Aggregator]:
    """Gives the aggregator with `cohort` as the expected number of clients, to trace meanwhile.

    The user's own wrappers can't be made anew, so the private mean in them learns it in this way.
    """
    assert aggregator.privacy
    privacy = dataclasses.replace(aggregator.privacy, clients_per_round=cohort)
    token = _expected.set(cohort)
    try:
        yield origins.inherited(dataclasses.replace(aggregator, privacy=privacy), aggregator)
    finally:
        _expected.reset(token)


def _mechanism(noise_multiplier: float, clients_per_round: float, **tree: Any) -> Privacy:
    return Privacy(
        checks.number("noise_multiplier", noise_multiplier, "[0, inf)"),
        checks.number("clients_per_round", clients_per_round),
        **tree,
    )


def _normal(key: jax.Array, like: Tree) -> Tree:
    def draw(key: jax.Array, x: jax.Array) -> jax.Array:
        # Each part of a complex number needs unit variance.
        return jax.random.normal(key, x.shape, x.dtype) * (2**0.5 if jnp.iscomplexobj(x) else 1)

    return jax.tree.map(draw, trees.split_key(key, like), like)


def _independent_noise(key: jax.Array, round: jax.Array, like: Tree) -> Tree:
    return _normal(jax.random.fold_in(key, round), like)


def _noisy_mean(
    privacy: Privacy, bound: Bound, on_values: float, on_count: float, noise: Callable[..., Tree]
) -> Aggregator:
    def at_client(value: Tree, weight: jax.Array, estimate: jax.Array) -> Tree:
        norm = trees.norm(value)
        clipped = clip(trees.widen(value), norm, bound.multiplier * estimate)
        below = jnp.where(norm <= estimate, 0.5, -0.5)  # Centred, which halves its sensitivity.
        counted = below.astype(jnp.float32) if bound.learning_rate else ()  # Only that is noised.
        return trees.keep(weight != 0, (clipped, counted))

    def scales(state: Tree) -> Tree:
        """For the values and for the count: the deviation and the key."""
        estimate, _, key = state
        deviations = on_values * (bound.multiplier * estimate), jnp.float32(on_count)
        return tuple(zip(deviations, jax.random.split(key)))

    def noised(values: Placed, scale: Placed, round: Placed, noise: Callable[..., Tree]) -> Placed:
        """By these names the server of real sites knows the step, and draws secret noise in it."""
        name = api.noise.CORRELATED if privacy.tree else api.noise.INDEPENDENT

        def add(given: dict[str, Tree]) -> Tree:
            drawn = noise(given["key"], given["round"], given[name])
            return trees.add(given[name], drawn, given["deviation"])

        given = {name: values, "deviation": scale[0], "key": scale[1], "round": round}
        return apply(add, federated_zip(given))

    def next(state: Placed, clients: Contributions) -> Aggregated:
        cohort = _expected.get() or privacy.clients_per_round

        def at_server(state: Tree, total: Tree, below: Tree) -> Tree:
            estimate, round, key = state
            norm = bound.multiplier * estimate
            if bound.learning_rate:
                estimate = bound.updated(estimate, below / cohort + 0.5)
            state = estimate, round + 1, key
            return restore_floats(trees.scale(1 / cohort, total), clients), state, norm

        total, below = federated_sum(apply(at_client, clients.values, clients.weights, state[0]))
        for_values, for_count = apply(scales, state)
        total = noised(total, for_values, state[1], noise)
        if bound.learning_rate:
            below = noised(below, for_count, state[1], _independent_noise)
        value, state, norm = apply(at_server, state, total, below)
        return Aggregated(value, state, {"clipping_norm": norm}, clients.memories)

    def init(zero: Tree, key: jax.Array) -> Tree:
        return jnp.float32(bound.initial), jnp.int32(0), key

    return Aggregator(next, init, privacy=privacy, averages=True)
