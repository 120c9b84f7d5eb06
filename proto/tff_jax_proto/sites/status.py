"""A small masked sum that comes before the values, and tells the server whether to go on.

It counts the sites that failed, without saying which. It gives each large sum its scale. And it has
the gate that seals the lock, so the values can be read only if no site failed, and if enough people
and sites are behind them.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_jax_proto.schemas.sites_pb2 import Outcome, Scale
from tff_jax_proto.sites import circles, rings
from tff_jax_proto.sites.circles import Circle, Condition, Rules

_OUTCOMES = len(Outcome.Failure.keys())


class Status(NamedTuple):
    """What the server reads from the sum of the sites' parts."""

    outcomes: list[int]  # The number of sites with each `Outcome.Failure`.
    scales: list[Scale]  # One for each sum that needs one.
    key: bytes | None  # The gate's, or `None` if the gate is shut.


def size(scaled: int, sites: int, rules: Rules) -> int:
    """Returns the number of integers in a status, for a step with so many `scaled` sums."""
    gate = circles.gate_size(_conditions(Outcome(), sites, rules))
    return _OUTCOMES + scaled * rings.LEVELS + gate


def part(
    outcome: Outcome, scaled: Sequence[np.ndarray], circle: Circle, label: str
) -> tuple[np.ndarray, bytes]:
    """Returns one site's part of the status, and the gate's key.

    Args:
        outcome: Whether the site failed, and how many people its results are from.
        scaled: The site's numbers for each sum that needs a scale.
        circle: The sites of the call.
        label: Tells this use of their secret from all others.
    """
    one_hot_outcome = np.arange(_OUTCOMES) == outcome.failure
    is_marked = np.array([rings.levels(numbers) for numbers in scaled], bool).ravel()
    # A mark is a random number, so that a total shows only whether any site has made it.
    random = np.frombuffer(secrets.token_bytes(8 * is_marked.size), np.int64)
    marks = np.where(is_marked, random, 0)
    gate, key = circle.gate(label, _conditions(outcome, len(circle.sites), circle.rules))
    return np.concatenate([one_hot_outcome, marks, gate]), key


def read(total: np.ndarray, scaled: int, sites: int) -> Status:
    """Reads the sum of the parts of so many `sites`, for a step with so many `scaled` sums."""
    outcomes, marks, gate = np.split(total, [_OUTCOMES, _OUTCOMES + scaled * rings.LEVELS])
    scales = [rings.scale_of(each != 0, sites) for each in marks.reshape(scaled, rings.LEVELS)]
    return Status(outcomes.tolist(), scales, circles.key_of(gate))


def _conditions(outcome: Outcome, sites: int, rules: Rules) -> list[Condition]:
    """Returns the conditions that no site failed, and that enough people and sites took part."""
    has_failed = outcome.failure != Outcome.NONE
    none_failed = Condition(int(has_failed), forbidden=range(1, sites + 1))
    if outcome.HasField("people"):
        return [none_failed, *circles.enough(outcome.people, rules)]
    # A step that reads no rows meets the rules. Its gate has the same size as any other.
    return [
        none_failed,
        Condition(rules.people, forbidden=range(rules.people)),
        Condition(rules.sites, forbidden=range(rules.sites)),
    ]
