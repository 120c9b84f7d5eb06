"""Chooses the examples or the clients that are held out.

A client's key is a 64-bit number that stands for its id. Its random choices follow from that key
and a seed, so they don't depend on which other clients there are.
"""

from typing import NamedTuple

import numpy as np

from tff_jax.data import _batching, _quantities
from tff_jax.data._streams import Stream

# The splits that a privacy guarantee would not cover, each with its remedy.
ALTOGETHER = (
    "a split in which each client's examples depend on the other clients. In a new run, load the "
    "data without like="
)
EXACT_COUNT = (
    "the choice of the clients held out, in which one client can displace another. Pass "
    "independent=True to split_clients"
)


class Choice(NamedTuple):
    """The outcome of a split."""

    is_held: np.ndarray  # For each example or each client, whether it is held out.
    leaks: tuple[str, ...] = ()  # The ways in which one client's outcome depends on the others.


class Splitter:
    """The random choices behind a dataset's splits. Datasets made from it inherit its splitter."""

    def examples(self, sizes: np.ndarray, keys: np.ndarray, fraction: float, seed: int) -> Choice:
        """Holds out a fraction of each client's examples.

        Each client's count is rounded up or down at random, so that small clients give their part.
        """
        rounding = chances(keys, seed, Stream.HELD_OUT_COUNTS)
        counts = np.floor(sizes * fraction + rounding).astype(int)
        salt = _batching.salt_of([seed, Stream.HELD_OUT_EXAMPLES])
        ranks = _batching.permutations(sizes, keys + salt, np.zeros_like(keys))
        return Choice(ranks < np.repeat(counts, sizes))

    def clients(self, keys: np.ndarray, fraction: float, seed: int, independent: bool) -> Choice:
        """Holds out a fraction of the clients: exactly, unless each is chosen independently."""
        drawn = chances(keys, seed, Stream.HELD_OUT_CLIENTS)
        if independent:
            return Choice(drawn < fraction)
        ranks = np.argsort(np.argsort(drawn))
        return Choice(ranks < round(len(keys) * fraction), (EXACT_COUNT,))

    def strata(self, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Returns each example's group in a Dirichlet partition: its class, or else its decile.

        Args:
            values: The different labels, in order.
            codes: For each example, the position of its label in `values`.
        """
        counts = np.bincount(codes)
        if values.dtype.kind != "f" or not _quantities.are_quantities(values, counts):
            return codes
        smaller = np.cumsum(counts) - counts
        deciles = 10 * smaller // len(codes)
        return deciles[codes]


def central_examples(count: int, fraction: float, seed: int) -> Choice:
    """Holds out a fraction of examples that have no clients, rounded to the nearest number."""
    shuffled = np.random.default_rng(seed).permutation(count)
    is_held = np.zeros(count, bool)
    is_held[shuffled[: int(np.floor(count * fraction + 0.5))]] = True
    return Choice(is_held)


def chances(keys: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Returns for each key a uniform number from 0 to below 1."""
    salt = np.random.SeedSequence([seed, stream]).generate_state(1, np.uint64)
    return (_batching.mix(salt + keys) >> 32) / 2**32
