"""What the sites of a call can do with a secret that they share and the server lacks.

Above all they can put a total behind a *gate*, which the server can open only if enough people and
sites are behind the total. No site knows those numbers, and the server doesn't learn them if they
are too small. This is conditional disclosure of secrets (Gertner et al., 2000).

A gate has a slot for each value `v` that a count `c` must not have. In it the sites' parts add up
to `a * (c - v)` and `a * (c - v) * s`, modulo a prime, for secret and random `a` and `s`. Their
ratio is `s`, unless `c` is `v`. The gate's key is made of all the slots' `s`.
"""

import hashlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MOST_SITES = 100
MOST_PEOPLE = 10_000  # That a site may ask for. A gate grows with the number.

_PRIME = 2**31 - 1
_WORDS = 5  # Of a slot's `s`, which so has 155 bits.
_SLOT = 1 + _WORDS


class Rules(NamedTuple):
    """How many people, at how many sites, must be behind a mean or a count."""

    people: int = 5
    sites: int = 3

    @property
    def are_sound(self) -> bool:
        """Whether a site could ask for them."""
        return 1 <= self.people <= MOST_PEOPLE and 1 <= self.sites <= Rules().sites

    @property
    def sites_of_a_text(self) -> int:
        """How many sites must each have enough people with a text."""
        return min(self.sites, 2)


def strictest(rules: Sequence[Rules]) -> Rules:
    return Rules(max(each.people for each in rules), max(each.sites for each in rules))


class Condition(NamedTuple):
    """The sum of the sites' `counts` must be none of the `forbidden`, in each of its places."""

    counts: np.ndarray | int
    forbidden: range


def enough(people: np.ndarray | int, rules: Rules, may_be_none: bool = False) -> list[Condition]:
    """The conditions of the rules, for a site that has so many people behind each number."""
    first = int(may_be_none)
    return [
        Condition(people, range(first, rules.people)),
        Condition(np.minimum(people, 1), range(first, rules.sites)),
    ]


def gate_size(conditions: Sequence[Condition]) -> int:
    """The integers in a gate. That doesn't depend on the values of the counts."""
    return _SLOT * sum(np.size(counts) * len(forbidden) for counts, forbidden in conditions)


class Circle(NamedTuple):
    """One site's view of the sites of a call. Each use of its secret needs another `label`."""

    secret: bytes
    sites: Sequence[str]
    place: int  # This site's, among them.
    rules: Rules

    def derived(self, label: str, size: int) -> bytes:
        """Bytes that look random to the server, and are the same at each site."""
        return hashlib.shake_256(self.secret + label.encode(errors="surrogatepass")).digest(size)

    def drawn(self, label: str, count: int) -> np.ndarray:
        return np.frombuffer(self.derived(label, 8 * count), "<u8")

    def blinded(self, label: str, numbers: np.ndarray) -> np.ndarray:
        """Integers that mean something only in the plain sum over all the sites.

        Masks do that for what a program sums. This does it for what a program is given, so that no
        arithmetic of the server's can pick out one site's part.
        """
        following = (self.place + 1) % len(self.sites)
        own = self.drawn(f"{label} blinds {self.place}", numbers.size)
        next_ones = self.drawn(f"{label} blinds {following}", numbers.size)
        return numbers + (own - next_ones).view(np.int64).reshape(numbers.shape)

    def gate(self, label: str, conditions: Sequence[Condition]) -> tuple[np.ndarray, bytes]:
        """This site's part of a gate, and the gate's key."""
        distances = np.concatenate([self._distances(each) for each in conditions])
        drawn = self.drawn(f"{label} gate", len(distances) * (_SLOT + 1)).reshape(-1, _SLOT + 1)
        # In a secret order, so that a closed gate doesn't show which value the count has.
        shuffled = distances.astype(np.int64)[np.argsort(drawn[:, 0])]
        factors = (drawn[:, 1] % (_PRIME - 1) + 1).astype(np.int64)
        words = (drawn[:, 2:] % _PRIME).astype(np.int64)
        first = (factors * shuffled % _PRIME)[:, None]
        slots = np.hstack([first, first * words % _PRIME]).ravel()
        # Random multiples of the prime hide how often the sum passes it.
        multiples = np.frombuffer(secrets.token_bytes(4 * slots.size), np.uint32) >> 8
        return slots + _PRIME * multiples.astype(np.int64), _key(words)

    def gated(self, label: str, numbers: np.ndarray, conditions: Sequence[Condition]) -> np.ndarray:
        """This site's part of a total of integers that `opened` gives if the conditions hold."""
        gate, key = self.gate(label, conditions)
        flat = np.asarray(numbers, np.int64).ravel()
        return np.concatenate([gate, flat + _pad(key, flat.size) * (self.place == 0)])

    def _distances(self, condition: Condition) -> np.ndarray:
        counts = np.minimum(condition.counts, condition.forbidden.stop).reshape(-1, 1)
        forbidden = np.array(condition.forbidden, np.int64)
        return (counts - forbidden * (self.place == 0)).ravel()


def key_of(gate: np.ndarray) -> bytes | None:
    """From the sum of the sites' parts. Returns `None` if a condition doesn't hold."""
    slots = gate.reshape(-1, _SLOT) % _PRIME
    if not slots[:, 0].all():
        return None
    inverses = np.array([pow(x, -1, _PRIME) for x in slots[:, 0].tolist()], np.int64)
    return _key(slots[:, 1:] * inverses[:, None] % _PRIME)


def opened(total: np.ndarray, count: int) -> np.ndarray | None:
    """The `count` integers in the sum of what the sites `gated`, or `None` if the gate is shut."""
    start = len(total) - count
    key = key_of(total[:start])
    return None if key is None else total[start:] - _pad(key, count)


def _key(words: np.ndarray) -> bytes:
    return hashlib.sha256((words.sum(axis=0) % _PRIME).astype("<i8").tobytes()).digest()


def _pad(key: bytes, count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_256(key).digest(8 * count), "<i8")
