"""Builds the private mean of any registered mechanism, from its noise or from an epsilon."""

import dataclasses
from collections.abc import Sequence

from tff_jax._support import checks
from tff_jax.aggregators._base import Aggregator
from tff_jax.aggregators._clipping import Bound
from tff_jax.aggregators._privacy import accounting, registry
from tff_jax.aggregators._privacy.ledger import Ledger
from tff_jax.aggregators._privacy.mechanism import Mechanism
from tff_jax.aggregators._privacy.noisy_mean import noisy_mean
from tff_jax.data._samplers import SeededSampler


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
    mechanism: str | None = None,
) -> Aggregator:
    """A private mean that is set up for a sampler, as `tff-jax train` does it.

    It divides by the sampler's mean cohort after dropout, and restarts a tree at its `period`.

    Args:
        sampler: The one to give `train` too: Poisson, uniform or cyclic; for a tree, cyclic.
        clip_norm: The largest L2 norm of a client's value: a number, or a `quantile`.
        noise_multiplier: The standard deviation of the noise over `clip_norm`.
        epsilon: Instead, take the least noise that spends at most this. It needs `rounds`.
        rounds: How many the whole run has. `train` refuses more, if they would exceed `epsilon`.
        delta: For `epsilon`, and then for `train`. By default 1e-5, or less for a large population.
        tree: Short for `mechanism="tree_aggregation"`.
        accountant: "rdp" or "pld", as for `epsilon`. `train` then reports by the same one.
        mechanism: The noise, by its name: "gaussian", which is the default, or "tree_aggregation".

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
        mechanism=registry.chosen(mechanism, tree),
        clip_norm=clip_norm,
        noise_multiplier=noise_multiplier,
        epsilon=epsilon,
        rounds=rounds,
        delta=delta,
        accountant=accountant,
    )


def private_mean_after(
    earlier: Sequence[Ledger],
    sampler: SeededSampler,
    *,
    mechanism: type[Mechanism],
    clip_norm: float | Bound,
    noise_multiplier: float | None,
    epsilon: float | None,
    rounds: int,
    delta: float | None,
    accountant: str,
) -> Aggregator:
    """As `private_mean`, with an `epsilon` of which the `earlier` runs have spent a part."""
    if (noise_multiplier is None) == (epsilon is None):
        raise ValueError("Give either noise_multiplier=, or epsilon= and rounds=.")
    mechanism.check_sampler(sampler)
    accounting.check_accountant(accountant, sampler)
    privacy = mechanism.for_sampler(sampler, 1.0)  # The noise multiplier is set below.
    privacy = dataclasses.replace(privacy, accountant=accountant)

    if epsilon is not None:
        rounds = checks.integer("With epsilon, rounds", rounds)
        if delta is None:
            delta = accounting.default_delta(sampler.population)
        privacy = accounting.with_limit(privacy, epsilon, delta)
        noise_multiplier = accounting.least_noise(privacy, sampler, rounds, earlier)
    assert noise_multiplier is not None
    return noisy_mean(dataclasses.replace(privacy, noise_multiplier=noise_multiplier), clip_norm)
