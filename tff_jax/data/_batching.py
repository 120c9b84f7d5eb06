"""Plans a cohort's local work: which examples go in which batch, for all clients at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_jax._support import checks

MAX_PLACES = 1 << 28  # In a round's batches. Planning takes up to 50 bytes for each.


class Plan(NamedTuple):
    """The batches of a cohort, client after client."""

    steps: np.ndarray  # Each client's number of batches.
    positions: np.ndarray  # For each batch and place in it, a position among its client's examples.
    mask: np.ndarray  # False where a short batch repeats its first example.


def checked_work(epochs: int | None, steps: int | None) -> dict[str, int]:
    """Returns `{"epochs": n}` or `{"steps": n}`, whichever is given. The default is one epoch."""
    if epochs is not None and steps is not None:
        raise ValueError("Count local work in epochs or in steps, not in both.")
    if steps is not None:
        return {"steps": checks.integer("steps", steps, 1, MAX_PLACES)}
    return {"epochs": checks.integer("epochs", 1 if epochs is None else epochs, 1, MAX_PLACES)}


def ranges(lengths: np.ndarray) -> np.ndarray:
    """Returns `arange(n)` for each `n` in `lengths`, joined."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def plan(
    clients: np.ndarray,
    sizes: np.ndarray,
    batch_size: int,
    epochs: int | np.ndarray,
    steps: int | None,
    salt: np.ndarray | None,
) -> Plan:
    """Plans each client's batches. An epoch ends with a short batch, if its size calls for one.

    Args:
        clients: Each client's key. With the salt, it is all that the client's order depends on.
        sizes: Each client's number of examples.
        batch_size: The places in a batch.
        epochs: The passes over a client's examples: one number, or one for each client.
        steps: Instead, each client's number of batches, over as many epochs as that takes.
        salt: From `salt_of`: one, or one for each client. It shuffles each epoch anew. Without it,
            the examples keep their order.
    """
    per_epoch = _batches_per_epoch(sizes, batch_size)
    batches = int((per_epoch * epochs).sum()) if steps is None else len(sizes) * steps
    if batches * batch_size > MAX_PLACES:
        raise ValueError(
            f"The round would have {batches:,} batches of {batch_size:,}, and the limit is "
            f"{MAX_PLACES:,} places for examples. Use fewer clients, epochs or steps in a round."
        )
    counts = step_counts(sizes, batch_size, epochs, steps)
    owner = np.repeat(np.arange(len(sizes)), counts)
    epoch, batch = np.divmod(ranges(counts), per_epoch[owner])
    first = (batch * batch_size)[:, None]
    places = np.arange(batch_size)
    mask = places < sizes[owner, None] - first
    positions = first + places * mask
    if salt is not None:
        # Each epoch of each client has a permutation, at some offset in `orders`.
        starts = batch == 0
        lengths = sizes[owner[starts]]
        salted = clients + salt
        orders = permutations(lengths, salted[owner[starts]], epoch[starts])
        offsets = (np.cumsum(lengths) - lengths)[np.cumsum(starts) - 1]
        positions = orders[offsets[:, None] + positions]
    return Plan(counts, positions, mask)


def step_counts(
    sizes: np.ndarray, batch_size: int, epochs: int | np.ndarray, steps: int | None
) -> np.ndarray:
    """Returns each client's number of batches."""
    if steps is None:
        return _batches_per_epoch(sizes, batch_size) * epochs
    return np.where(sizes > 0, steps, 0)


def _batches_per_epoch(sizes: np.ndarray, batch_size: int) -> np.ndarray:
    return (sizes + batch_size - 1) // batch_size


def examples(
    sizes: np.ndarray, batch_size: int, epochs: int | np.ndarray, steps: int | None
) -> np.ndarray:
    """Returns the number of examples that each client's batches hold in all."""
    if steps is None:
        return sizes * epochs
    per_epoch = np.maximum(_batches_per_epoch(sizes, batch_size), 1)
    whole_epochs, more_batches = np.divmod(steps, per_epoch)
    return whole_epochs * sizes + more_batches * batch_size


def salt_of(seed: int | Sequence[int]) -> np.ndarray:
    """Returns the one number that a seed adds to each client's key."""
    return np.random.SeedSequence(seed).generate_state(1, np.uint64)


def permutations(lengths: np.ndarray, salted_keys: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    """Returns a permutation of each length, joined.

    Each depends only on its client's salted key and its epoch. One sort makes them all: by the
    permutation's number in the high bits, and by a hash of the position in the low bits.
    """
    by_client = mix(salted_keys)
    salts = mix(by_client + epochs.astype("u8"))
    positions = ranges(lengths)
    hashes = mix(np.repeat(salts, lengths) + positions.astype("u8")) >> 32
    groups = np.repeat(np.arange(len(lengths), dtype="u8"), lengths)
    return positions[np.argsort(groups << 32 | hashes, kind="stable")]


def mix(x: np.ndarray) -> np.ndarray:
    """Hashes 64-bit integers, with the output function of SplitMix64."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
