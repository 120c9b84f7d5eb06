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
    outcomes: list[int]  # The number of sites with each `Outcome.Failure`.
    scales: list[Scale]
    key: bytes | None  # Of the gate, if it has opened.


def size(scaled: int, sites: int, rules: Rules) -> int:
    """Its integers, in a step with so many `scaled` sums."""
    gate = circles.gate_size(_conditions(Outcome(), sites, rules))
    return _OUTCOMES + scaled * rings.LEVELS + gate


def part(
    outcome: Outcome, scaled: Sequence[np.ndarray], circle: Circle, label: str
) -> tuple[np.ndarray, bytes]:
    """One site's integers, and the key of the gate."""
    counts = np.arange(_OUTCOMES) == outcome.failure
    marks = np.array(list(map(rings.levels, scaled)), bool).ravel()
    # A mark is a random number, so that a total shows only whether any site has made it.
    random = np.frombuffer(secrets.token_bytes(8 * marks.size), np.int64)
    gate, key = circle.gate(label, _conditions(outcome, len(circle.sites), circle.rules))
    return np.concatenate([counts, marks * random, gate]), key


def read(total: np.ndarray, scaled: int, sites: int) -> Status:
    outcomes, marks, gate = np.split(total, [_OUTCOMES, _OUTCOMES + scaled * rings.LEVELS])
    scales = [rings.scale_of(each != 0, sites) for each in marks.reshape(scaled, rings.LEVELS)]
    return Status(outcomes.tolist(), scales, circles.key_of(gate))


def _conditions(outcome: Outcome, sites: int, rules: Rules) -> list[Condition]:
    none_failed = Condition(int(outcome.failure != Outcome.NONE), range(1, sites + 1))
    if outcome.HasField("people"):
        return [none_failed, *circles.enough(outcome.people, rules)]
    # What reads no rows meets the rules.
    met = [Condition(rules.people, range(rules.people)), Condition(rules.sites, range(rules.sites))]
    return [none_failed, *met]
