"""Finds the least noise for an epsilon, with the search of `dp-accounting`.

A run is resumed only with the very noise multiplier that it began with, so the answer must not
depend on where a search happens to stop. The search therefore chooses among the rungs of a fixed
ladder, which are 0.084% apart. Stored runs have their multipliers from it, so it can't change.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from tff_jax.aggregators._privacy import composition
from tff_jax.aggregators._privacy.mechanism import DpEvent, Limit, dp_accounting

LEAST_NOISE = 1e-2
MOST_NOISE = 1e4
_TOP_RUNG = 2**14


def least_noise(event: Callable[[float], DpEvent], limit: Limit, accountant: str) -> float:
    """Returns the lowest rung's multiplier that is within the limit. `MOST_NOISE` must be.

    Args:
        event: From a noise multiplier, what the whole run releases.
        limit: The most that it may spend.
        accountant: "rdp" or "pld".
    """
    dp = dp_accounting()

    def event_at(rung: int) -> DpEvent:
        return event(_noise_at(rung))

    def is_enough(rung: int) -> bool:
        return composition.epsilon(event_at(rung), limit.delta, accountant) <= limit.epsilon

    if is_enough(1):
        return _noise_at(1)
    rung = dp.calibrate_dp_mechanism(
        _accountant_class(accountant),
        event_at,
        limit.epsilon,
        limit.delta,
        dp.ExplicitBracketInterval(1, _TOP_RUNG),
        discrete=True,
    )
    while is_enough(rung - 1):  # The search never exceeds the limit, but may stop a rung too high.
        rung -= 1
    return _noise_at(rung)


@functools.cache
def _noise_at(rung: int) -> float:
    """Returns a rung's multiplier, which is the geometric mean of two on a coarser ladder."""
    if rung == 0:
        return LEAST_NOISE
    if rung == _TOP_RUNG:
        return MOST_NOISE
    distance = rung & -rung  # The largest power of two that divides it.
    return math.sqrt(_noise_at(rung - distance) * _noise_at(rung + distance))


def _accountant_class(accountant: str) -> type:
    """Wraps `composition` for the search, so that it aims at the epsilon that a run reports."""
    dp = dp_accounting()
    base: Any = dp.PrivacyAccountant

    class Accountant(base):
        """Takes the one event of a whole run."""

        def __init__(self) -> None:
            super().__init__(dp.NeighboringRelation.REPLACE_SPECIAL)

        def _maybe_compose(self, event: DpEvent, count: int, do_compose: bool) -> None:
            self.event = event

        def get_epsilon(self, target_delta: float) -> float:
            return composition.epsilon(self.event, target_delta, accountant)

    return Accountant
