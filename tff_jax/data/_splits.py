"""Chooses what is held out. A client's `key` is a number that stands for its id."""

import numpy as np

from tff_jax.data import _batching

VERSION = 2  # In version 1, what a client kept depended on all the other clients.

ALTOGETHER = (
    "a split in which each client's examples depend on the other clients. In a new run, leave "
    "version=1 out"
)
EXACT_COUNT = (
    "the choice of the clients held out, in which one client can displace another. Pass "
    "independent=True to split_clients"
)


def examples(sizes: np.ndarray, keys: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Whether each is held out. Counts round at random, so that small clients give their part."""
    counts = np.floor(sizes * fraction + chances(keys, seed, 6)).astype(int)
    salt = np.random.SeedSequence([seed, 7])
    return _batching.permutations(sizes, keys, np.zeros_like(keys), salt) < np.repeat(counts, sizes)


def examples_altogether(sizes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Version 1: one shuffle of all, and what rounding takes from a client goes to the next."""
    counts = np.diff(np.floor(np.cumsum(sizes) * fraction + 0.5).astype(int), prepend=0)
    shuffled = np.random.default_rng(seed).permutation(sizes.sum())
    owners = np.repeat(np.arange(len(sizes)), sizes)
    order = shuffled[np.argsort(owners[shuffled], kind="stable")]
    held = np.zeros(len(order), bool)
    held[order] = _batching.ranges(sizes) < np.repeat(counts, sizes)
    return held


def clients(
    keys: np.ndarray, fraction: float, seed: int, independent: bool, version: int
) -> np.ndarray:
    """Whether each is among the `fraction` that is held out."""
    count = round(len(keys) * fraction)
    if version == 1:
        return np.random.default_rng(seed).permutation(len(keys)) < count
    drawn = chances(keys, seed, 8)
    return drawn < fraction if independent else np.argsort(np.argsort(drawn)) < count


def chances(keys: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """For each key, a number from 0 to below 1."""
    salt = np.random.SeedSequence([seed, stream]).generate_state(1, np.uint64)
    return (_batching.mix(salt + keys) >> 32) / 2**32
