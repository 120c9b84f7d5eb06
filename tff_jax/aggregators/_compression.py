"""Lossy compression. Each client encodes and decodes its value, and the size is reported."""

import dataclasses
import functools
import math
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tff_jax._language.intrinsics import federated_value, federated_zip
from tff_jax._language.placed import apply
from tff_jax._support import checks, trees
from tff_jax._support.trees import Tree
from tff_jax.aggregators._base import (
    Aggregated,
    Aggregator,
    Contributions,
    nested,
    restore_floats,
    with_metrics,
    zeros,
)

_BLOCK = 256  # Coordinates that are rotated together.


def quantization(bits: int, inner: Aggregator | None = None, *, rotate: bool = False) -> Aggregator:
    """Rounds each tensor at random to `2**bits` levels between its extremes, without bias.

    `rotate` first applies a randomized Hadamard transform, which evens out the coordinates and so
    lessens the error (Suresh et al., 2017). A tensor costs `bits` for each coordinate, and eight
    bytes for its extremes.
    """
    levels = 2 ** checks.integer("bits", bits, 1, 16) - 1
    after = nested(inner, "quantization")

    def compress(x: jax.Array, key: jax.Array, shared_key: jax.Array) -> jax.Array:
        if not rotate or not x.size:
            return _round_at_random(x, levels, key)
        blocks, size = _blocks(x.size)
        signs = jax.random.rademacher(shared_key, (blocks, size), x.dtype)
        turn = functools.partial(jnp.matmul, precision="highest")
        padded = jnp.pad(x.ravel(), (0, signs.size - x.size)).reshape(signs.shape)
        rounded = _round_at_random(turn(padded * signs, _hadamard(size)), levels, key)
        return (turn(rounded, _hadamard(size)) * signs).ravel()[: x.size].reshape(x.shape)

    def next(state: Any, clients: Contributions) -> Aggregated:
        def at_client(value: Tree, client: Any, key: jax.Array) -> Tree:
            own, shared = jax.random.split(key)
            keys = [trees.split_key(k, value) for k in (jax.random.fold_in(own, client), shared)]
            return restore_floats(jax.tree.map(compress, trees.widen(value), *keys), clients)

        if clients.ids is None:
            raise ValueError("quantization needs ids=, so that each client rounds differently.")
        key, round_key = apply(lambda key: tuple(jax.random.split(key)), state[0])
        values = apply(at_client, clients.values, clients.ids, round_key)
        result = after.next(state[1], clients._replace(values=values))
        sizes = [math.prod(_blocks(n)) if rotate else n for n in _sizes(clients) if n]
        result = _reporting(result, sum(math.ceil(size * bits / 8) + 8 for size in sizes))
        return result._replace(state=federated_zip((key, result.state)))

    def init(zero: Tree, key: jax.Array) -> Tree:
        own, other = jax.random.split(key)
        return own, after.init(zero, other)

    return dataclasses.replace(after, next=next, init=init)


def top_k(fraction: float, inner: Aggregator | None = None) -> Aggregator:
    """Sends the `fraction` of all coordinates that are largest in size, at eight bytes each.

    A client remembers what it left out and adds that to its next value (Stich et al., 2018).
    """
    checks.number("fraction", fraction, "(0, 1]")
    after = nested(inner, "top_k")

    def next(state: Any, clients: Contributions) -> Aggregated:
        if clients.memories is None:
            raise ValueError(
                "top_k needs memories= for its error feedback. A new client's is "
                "aggregator.memory(a zero value)."
            )
        count = math.ceil(fraction * sum(_sizes(clients)) - 1e-9)

        def at_client(value: Tree, weight: Any, error: Tree) -> Any:
            flat, unravel = ravel_pytree(trees.add(error, value))
            _, largest = jax.lax.top_k(jnp.abs(flat), count)
            left = flat.at[largest].set(0)
            remembers = (weight != 0) & trees.is_finite(flat)
            sent = restore_floats(unravel(flat - left), clients)
            return sent, trees.select(remembers, unravel(left), error)

        values, errors = apply(at_client, clients.values, clients.weights, clients.memories[0])
        result = after.next(state, clients._replace(values=values, memories=clients.memories[1]))
        memories = federated_zip((errors, result.memories))
        return _reporting(result, 8 * count)._replace(memories=memories)

    def memory(zero: Tree) -> Tree:
        return trees.widen(zero), after.memory(zero)

    return dataclasses.replace(after, next=next, memory=memory)


def _round_at_random(x: jax.Array, levels: int, key: jax.Array) -> jax.Array:
    low, high = x.min(initial=jnp.inf), x.max(initial=-jnp.inf)
    step = (high - low) / levels
    position = (x - low) / jnp.where(step > 0, step, 1)
    below = jnp.floor(position)
    level = below + (jax.random.uniform(key, x.shape, x.dtype) < position - below)
    return low + step * jnp.minimum(level, levels)


def _blocks(size: int) -> tuple[int, int]:
    """How many blocks a tensor is padded to, and their length, which is a power of two."""
    length = min(_BLOCK, 1 << (size - 1).bit_length())
    return -(-size // length), length


def _hadamard(size: int) -> np.ndarray:
    """Orthonormal and symmetric, so its own inverse."""
    indexes = np.arange(size)
    signs = (-1.0) ** np.bitwise_count(indexes[:, None] & indexes)
    return (signs / size**0.5).astype(np.float32)


def _sizes(clients: Contributions) -> list[int]:
    return [leaf.size for leaf in jax.tree.leaves(zeros(clients.values.type_signature))]


def _reporting(result: Aggregated, size: int) -> Aggregated:
    return with_metrics(result, bytes_per_client=federated_value(size, fl.SERVER))
