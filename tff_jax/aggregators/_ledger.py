"""What a run's rounds spent, and the epsilon that `dp-accounting` composes from it."""

import functools
import logging
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tff_jax._support import checks

_LEAST_NOISE, _MOST_NOISE = 1e-6, 1e6  # Less counts as none, and more as this much.
_WIDEST_PLD = 1e4  # Above this epsilon a distribution takes too long, and can't help.


class Spending(NamedTuple):
    """Rounds in a row with one mechanism. Checkpoints store these fields by name."""

    noise_multiplier: float
    tree: bool
    sampler: str
    population: int
    clients_per_round: int
    rounds: int


Ledger = Sequence[Spending]


def extended(ledger: Ledger, more: Spending) -> Ledger:
    if ledger and ledger[-1]._replace(rounds=more.rounds) == more:
        return (*ledger[:-1], more._replace(rounds=ledger[-1].rounds + more.rounds))
    return (*ledger, more)


def epsilon(ledger: Ledger, delta: float, accountant: str) -> float:
    return composed([ledger], delta, accountant)


def composed(ledgers: Sequence[Ledger], delta: float, accountant: str) -> float:
    """The epsilon of several runs together, each of which began its own passes over the clients.

    The runs' samplers may differ, since each one's bound holds for emptying a client.
    """
    dp = _library()
    ledgers = [[each for each in ledger if each.rounds] for ledger in ledgers]
    if any(len({each.sampler for each in ledger}) > 1 for ledger in ledgers):
        raise ValueError(
            "The run's rounds were sampled in different ways, whose privacy guarantees are of "
            "different kinds. Go on with the sampler that it began with."
        )
    stretches = [each for ledger in ledgers for each in ledger]
    if not stretches:
        return 0.0
    if min(each.noise_multiplier for each in stretches) < _LEAST_NOISE:
        return math.inf
    events = [event for ledger in ledgers for event in _events(ledger)]
    curves = [(_curve(event, relation), count) for event, relation, count in events]
    total = sum(count * rdp for (_, rdp), count in curves)
    bound = float(dp.rdp.compute_epsilon(curves[0][0][0], total, delta)[0])
    has_no_distribution = any(each.sampler == "UniformSampler" for each in stretches)
    if accountant == "rdp" or has_no_distribution or bound > _WIDEST_PLD:
        return bound
    step = max(_step(event) for event, _, _ in events)
    parts = [_distribution(event, step).self_compose(count) for event, _, count in events]
    whole = functools.reduce(lambda first, second: first.compose(second), parts)
    return min(float(whole.get_epsilon_for_delta(delta)), bound)  # Both are upper bounds.


def _events(ledger: Ledger) -> list[tuple[Any, Any, int]]:
    """Each event of a run, with its neighbouring relation and how often it happens."""
    dp, events, done = _library(), [], 0
    relations = dp.NeighboringRelation
    for noise, tree, sampler, population, cohort, rounds in ledger:
        noise, period = min(noise, _MOST_NOISE), population // cohort
        # A pass over the clients that began under another mechanism counts again, from its start.
        passes, rest = divmod(done % period + rounds, period)
        done += rounds
        if sampler == "PoissonSampler":
            event = dp.PoissonSampledDpEvent(cohort / population, dp.GaussianDpEvent(noise))
            events += [(event, relations.ADD_OR_REMOVE_ONE, rounds)]
        elif sampler == "UniformSampler":  # Replacing a client moves the sum by twice the norm.
            gaussian = dp.GaussianDpEvent(noise / 2)
            event = dp.SampledWithoutReplacementDpEvent(population, cohort, gaussian)
            events += [(event, relations.REPLACE_ONE, rounds)]
        else:
            for steps, count in (period, passes), (rest, int(rest > 0)):
                # A client's value is in one node on each of a tree's levels.
                levels = max(steps.bit_length(), 1) if tree else 1
                event = dp.GaussianDpEvent(noise / math.sqrt(levels))
                events += [(event, relations.REPLACE_SPECIAL, count)] * (count > 0)
    return events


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


def _noise_and_rate(event: Any) -> tuple[float, float]:
    gaussian = getattr(event, "event", event)
    return gaussian.noise_multiplier, getattr(event, "sampling_probability", 1.0)


def _step(event: Any) -> float:
    """Between the losses of a distribution: fine beside one round's, yet few enough to be quick."""
    noise, rate = _noise_and_rate(event)
    return max(min(0.02 * rate / noise, 1e-3), 1e-4, 5e-4 / noise**2 if noise < 0.5 else 0)


@functools.lru_cache(maxsize=8)
def _distribution(event: Any, step: float) -> Any:
    noise, rate = _noise_and_rate(event)
    return _library().pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=step
    )


def _library() -> ModuleType:
    return checks.extra("dp_accounting", "privacy", "Privacy accounting")
