"""Plans a cohort's local work: which examples go in which batch, for all clients at once."""

from typing import NamedTuple

import numpy as np

from tff_jax._support import checks

MAX_PLACES = 1 << 28  # In a round's batches. Planning takes up to 50 bytes for each.


class Plan(NamedTuple):
    steps: np.ndarray  # For each client.
    positions: np.ndarray  # For each batch and place in it, a position among its client's examples.
    mask: np.ndarray  # False where a short batch repeats its first example.


def checked_work(epochs: int | None, steps: int | None) -> dict[str, int]:
    """The one that is given, by its name."""
    if epochs is not None and steps is not None:
        raise ValueError("Count local work in epochs or in steps, not in both.")
    name, count = ("epochs", 1 if epochs is None else epochs) if steps is None else ("steps", steps)
    return {name: checks.integer(name, count, 1, MAX_PLACES)}


def ranges(lengths: np.ndarray) -> np.ndarray:
    """`arange(n)` for each `n` in `lengths`, joined."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def plan(
    clients: np.ndarray,
    sizes: np.ndarray,
    batch_size: int,
    epochs: int | np.ndarray,
    steps: int | None,
    seed: np.random.SeedSequence | None,
) -> Plan:
    """An epoch ends with a short batch. `steps` goes through as many epochs as it takes.

    With a `seed`, each epoch has its own order, which depends on the number in `clients` alone.
    """
    per_epoch = -(-sizes // batch_size)
    batches = int((per_epoch * epochs).sum()) if steps is None else len(sizes) * steps
    if batches * batch_size > MAX_PLACES:
        raise ValueError(
            f"The round would have {batches:,} batches of {batch_size:,}, and the limit is "
            f"{MAX_PLACES:,} places for examples. Use fewer clients, epochs or steps in a round."
        )
    counts = per_epoch * epochs if steps is None else np.where(sizes > 0, steps, 0)
    owner = np.repeat(np.arange(len(sizes)), counts)
    epoch, batch = np.divmod(ranges(counts), per_epoch[owner])
    first, places = (batch * batch_size)[:, None], np.arange(batch_size)
    mask = places < sizes[owner, None] - first
    positions = first + places * mask
    if seed is not None:
        starts = batch == 0
        lengths = sizes[owner[starts]]
        orders = permutations(lengths, clients[owner[starts]], epoch[starts], seed)
        offsets = (np.cumsum(lengths) - lengths)[np.cumsum(starts) - 1]
        positions = orders[offsets[:, None] + positions]
    return Plan(counts, positions, mask)


def examples(
    sizes: np.ndarray, batch_size: int, epochs: int | np.ndarray, steps: int | None
) -> np.ndarray:
    """How many each client's batches hold in all."""
    if steps is None:
        return sizes * epochs
    whole, rest = np.divmod(steps, np.maximum(-(-sizes // batch_size), 1))
    return whole * sizes + rest * batch_size


def permutations(
    lengths: np.ndarray, clients: np.ndarray, epochs: np.ndarray, seed: np.random.SeedSequence
) -> np.ndarray:
    """A permutation of each length, joined. One sort by hashes makes them all."""
    by_client = mix(seed.generate_state(1, np.uint64) + clients.astype("u8"))
    salts = mix(by_client + epochs.astype("u8"))
    positions = ranges(lengths)
    hashes = mix(np.repeat(salts, lengths) + positions.astype("u8")) >> 32
    groups = np.repeat(np.arange(len(lengths), dtype="u8"), lengths)
    return positions[np.argsort(groups << 32 | hashes, kind="stable")]


def mix(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
