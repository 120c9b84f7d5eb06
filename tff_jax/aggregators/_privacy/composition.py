"""Turns a run's `DpEvent` into an epsilon, with the library `dp-accounting`.

A run asks for its epsilon after every round, and the library's accountants would work one round's
privacy loss out anew each time. So that is cached here, and only the composition is repeated.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_jax.aggregators._privacy.mechanism import DpEvent, dp_accounting

_WIDEST_PLD = 1e4  # Above this epsilon a distribution takes too long, and can't help.


def epsilon(event: DpEvent, delta: float, accountant: str) -> float:
    """Returns the epsilon of a `ComposedDpEvent` whose parts are `SelfComposedDpEvent`s."""
    if not event.events:
        return 0.0
    bound = _rdp_epsilon(event.events, delta)
    if accountant == "rdp" or bound > _WIDEST_PLD:
        return bound
    return min(_pld_epsilon(event.events, delta), bound)  # Both are upper bounds.


class _RenyiCurve(NamedTuple):
    """What an event spends at each of the Rényi orders. The curves of several events add up."""

    orders: np.ndarray
    spent: np.ndarray


def _rdp_epsilon(parts: Sequence[DpEvent], delta: float) -> float:
    orders = _renyi_curve(parts[0].event).orders
    total = sum(part.count * _renyi_curve(part.event).spent for part in parts)
    best_epsilon, _ = dp_accounting().rdp.compute_epsilon(orders, total, delta)
    return float(best_epsilon)


@functools.lru_cache(maxsize=64)
def _renyi_curve(event: DpEvent) -> _RenyiCurve:
    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    accountant = dp_accounting().rdp.RdpAccountant(neighboring_relation=_relation(event))
    # It warns of each order that it can't evaluate and leaves out, which only loosens the bound.
    logger = logging.getLogger("absl")
    logger.addFilter(is_error)
    try:
        accountant.compose(event)
    finally:
        logger.removeFilter(is_error)
    return _RenyiCurve(accountant.orders, accountant.rdp)


def _relation(event: DpEvent) -> Any:
    """Returns the neighbouring relation under which the library analyses the event's sampling."""
    dp = dp_accounting()
    by_sampling = {
        dp.PoissonSampledDpEvent: dp.NeighboringRelation.ADD_OR_REMOVE_ONE,
        dp.SampledWithoutReplacementDpEvent: dp.NeighboringRelation.REPLACE_ONE,
    }
    return by_sampling.get(type(event), dp.NeighboringRelation.REPLACE_SPECIAL)


class _SampledGaussian(NamedTuple):
    """The one kind of event whose privacy loss distribution is built here."""

    noise_multiplier: float
    rate: float

    @property
    def step(self) -> float:
        """The gap between its losses: small beside one round's loss, but quick to compose."""
        step = float(np.clip(0.02 * self.rate / self.noise_multiplier, 1e-4, 1e-3))
        if self.noise_multiplier < 0.5:  # The losses are spread widely, so there would be many.
            return max(step, 5e-4 / self.noise_multiplier**2)
        return step


def _pld_epsilon(parts: Sequence[DpEvent], delta: float) -> float:
    """Returns the epsilon by privacy loss distributions, or infinity if a part has none."""
    dp = dp_accounting()
    gaussians = []
    for part in parts:
        event = part.event
        rate = 1.0
        if isinstance(event, dp.PoissonSampledDpEvent):
            rate = event.sampling_probability
            event = event.event
        if not isinstance(event, dp.GaussianDpEvent):
            return np.inf
        gaussians.append(_SampledGaussian(event.noise_multiplier, rate))

    step = max(gaussian.step for gaussian in gaussians)  # Distributions compose on one grid.
    distributions = [
        _distribution(gaussian, step).self_compose(part.count)
        for gaussian, part in zip(gaussians, parts)
    ]
    whole = functools.reduce(lambda first, second: first.compose(second), distributions)
    return float(whole.get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=8)
def _distribution(gaussian: _SampledGaussian, step: float) -> Any:
    return dp_accounting().pld.privacy_loss_distribution.from_gaussian_mechanism(
        gaussian.noise_multiplier, sampling_prob=gaussian.rate, value_discretization_interval=step
    )
