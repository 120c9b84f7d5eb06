"""The privacy that a run spends, by Rényi accounting in `dp-accounting`."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tff_jax._support import checks
from tff_jax.aggregators._base import Aggregator, Privacy
from tff_jax.data._samplers import CyclicSampler, PoissonSampler, Sampler, UniformSampler


def epsilon(aggregator: Aggregator, sampler: Sampler, rounds: int, delta: float) -> float:
    """The privacy that a run spends, by Rényi accounting. It needs the extra `privacy`.

    Neighbouring datasets differ by adding or removing a client under a `PoissonSampler`, by
    replacing one under a `UniformSampler`, and by emptying one under a `CyclicSampler`. Dropout
    earns no credit, since who drops out is no secret in practice.

    Mironov, "Rényi Differential Privacy" (2017).

    Args:
        aggregator: A private one, or one that nests it.
        sampler: One of those three, which draws the run's cohorts.
        rounds: How many are run.
        delta: The chance that the guarantee fails. Keep it well below one over the population.

    Returns:
        Epsilon, with one client as the unit of privacy.

    Example:
        >>> from tff_jax import aggregators, data
        >>> private, sampler = aggregators.gaussian(1.0, 1.0, 100), data.PoissonSampler(10_000, 100)
        >>> round(aggregators.epsilon(private, sampler, 1000, 1e-5), 1)
        2.1
    """
    return _epsilon(_mechanism(aggregator), sampler, rounds, delta)


def noise_for_epsilon(
    make: Callable[[float], Aggregator], sampler: Sampler, rounds: int, delta: float, target: float
) -> float:
    """Finds the least noise with which a run stays within an epsilon. It needs the extra `privacy`.

    Args:
        make: From a noise multiplier, the private aggregator.
        sampler: Draws the run's cohorts, as for `epsilon`.
        rounds: How many are run.
        delta: The chance that the guarantee fails.
        target: The epsilon to spend.

    Returns:
        The noise multiplier, to 0.1%.

    Example:
        >>> from tff_jax import aggregators, data
        >>> def make(noise):
        ...     return aggregators.gaussian(noise, 1.0, 100)
        >>> sampler = data.PoissonSampler(10_000, 100)
        >>> round(aggregators.noise_for_epsilon(make, sampler, 1000, 1e-5, target=2.1), 1)
        1.0
    """
    checks.number("The target epsilon", target)
    privacy = _mechanism(make(1e-3))
    low, high = 1e-2, 1e4

    def spent(multiplier: float) -> float:
        noisy = dataclasses.replace(privacy, noise_multiplier=multiplier)
        return _epsilon(noisy, sampler, rounds, delta)

    if spent(high) > target:
        raise ValueError(
            f"No noise multiplier up to {high:g} reaches epsilon {target:g} in {rounds} rounds. "
            "Raise epsilon or delta, or run fewer rounds."
        )
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if spent(middle) > target else (low, middle)
    return high


def _mechanism(aggregator: Aggregator) -> Privacy:
    if aggregator.privacy is None:
        raise ValueError(
            "The aggregator adds no noise, so it has no epsilon. Use aggregators.gaussian or "
            "aggregators.tree_aggregation."
        )
    return aggregator.privacy


def default_delta(population: int) -> float:
    return min(1e-5, 0.1 / max(population, 1))


def accountable(sampler: Sampler) -> None:
    if type(sampler) not in (PoissonSampler, UniformSampler, CyclicSampler):
        raise ValueError(
            f"There is no privacy accounting for {type(sampler).__name__}. Use a PoissonSampler, "
            "a UniformSampler or a CyclicSampler."
        )


def check_sampling(privacy: Privacy, sampler: Any, rounds: int) -> None:
    """Refuses a sampler for which the accounting does not hold."""
    if privacy.tree and type(sampler) is not CyclicSampler:
        raise ValueError(
            "Tree aggregation lets each client take part only once in a tree, which "
            f"{type(sampler).__name__} does not ensure. Use a CyclicSampler."
        )
    accountable(sampler)
    period, restart = sampler.period if privacy.tree else None, privacy.restart_every
    if period and restart != period and rounds > min(period, restart or period):
        raise ValueError(
            f"The sampler comes back to the same clients after {period} rounds, so the tree must "
            f"restart then: pass restart_every={period} to tree_aggregation."
        )


def _epsilon(privacy: Privacy, sampler: Sampler, rounds: int, delta: float) -> float:
    dp = _library()
    checks.number("delta", delta, "(0, 1)")
    check_sampling(privacy, sampler, checks.integer("rounds", rounds, 0))
    if not rounds:
        return 0.0
    if not privacy.noise_multiplier:
        return math.inf
    parts = _events(privacy, sampler, rounds)
    curves = [(_curve(event, relation), count) for event, relation, count in parts if count]
    total = sum(count * rdp for (_, rdp), count in curves)
    return float(dp.rdp.compute_epsilon(curves[0][0][0], total, delta)[0])


def _events(privacy: Privacy, sampler: Any, rounds: int) -> list[tuple[Any, Any, int]]:
    """Each event of a run, with its neighbouring relation and how often it happens."""
    dp, noise = _library(), privacy.noise_multiplier
    relations = dp.NeighboringRelation
    if isinstance(sampler, PoissonSampler):
        rate = sampler.clients_per_round / sampler.population
        event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
        return [(event, relations.ADD_OR_REMOVE_ONE, rounds)]
    if not isinstance(sampler, CyclicSampler):
        # Replacing a client moves the sum by up to twice the clipping norm.
        sizes = sampler.population, sampler.clients_per_round
        event = dp.SampledWithoutReplacementDpEvent(*sizes, dp.GaussianDpEvent(noise / 2))
        return [(event, relations.REPLACE_ONE, rounds)]
    period = sampler.period
    if not privacy.tree:
        return [(dp.GaussianDpEvent(noise), relations.REPLACE_SPECIAL, -(-rounds // period))]
    whole, rest = divmod(rounds, period)
    return [
        (dp.SingleEpochTreeAggregationDpEvent(noise, steps), relations.REPLACE_SPECIAL, count)
        for steps, count in [(period, whole), (rest, int(rest > 0))]
    ]


@functools.lru_cache(maxsize=64)
def _curve(event: Any, relation: Any) -> tuple[np.ndarray, np.ndarray]:
    """The Rényi orders, and what `event` spends at each. Rounds add up, so it is found once."""
    accountant = _library().rdp.RdpAccountant(neighboring_relation=relation)
    # It warns of each order that it can't evaluate and leaves out, which only loosens the bound.
    log, errors_only = logging.getLogger("absl"), lambda record: record.levelno >= logging.ERROR
    log.addFilter(errors_only)
    try:
        accountant.compose(event)
    finally:
        log.removeFilter(errors_only)
    return accountant.orders, accountant.rdp


def _library() -> ModuleType:
    return checks.extra("dp_accounting", "privacy", "Privacy accounting")
