"""Lossy compression. Each client encodes and decodes its value, and the size is reported."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tff_jax._language.placed import apply
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Placed, Tree
from tff_jax._support.origins import recorded
from tff_jax.aggregators._base import Aggregator, Contributions, restore_floats
from tff_jax.aggregators._mean import nested
from tff_jax.aggregators._pipeline import Phase, Sparsifier, Stage, Staged, pipeline_of

_BLOCK = 256  # Coordinates that are rotated together.


@recorded
def quantization(bits: int, inner: Aggregator | None = None, *, rotate: bool = False) -> Aggregator:
    """Rounds each tensor at random to `2**bits` even levels between its extremes.

    A coordinate goes up to the next level with a chance that is its fraction of the way there, so
    there is no bias. A tensor costs `bits` for each coordinate, and eight bytes for its extremes.
    Together with `top_k` it rounds only the kept coordinates, as one tensor.

    Suresh et al., "Distributed Mean Estimation with Limited Communication" (2017).

    Args:
        bits: From 1 to 16.
        inner: The other steps, and how the values are combined. By default, the weighted mean.
        rotate: First apply a randomized Hadamard transform, which evens out the coordinates and so
            lessens the error.

    Returns:
        The aggregator, with the metric `bytes_per_client`. A direct call needs `ids=`.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator, vector = tff.aggregators.quantization(2), (np.float32, [4])
        >>> @tff.federated_computation(tff.FederatedType((vector, np.int32), tff.CLIENTS))
        ... def combine(clients):
        ...     return aggregator(aggregator.initialize(vector), clients[0], ids=clients[1]).value
        >>> combine([([0, 1, 1.5, 3], 7)]).tolist() in ([0, 1, 1, 3], [0, 1, 2, 3])
        True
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

    def next(key: Placed, clients: Contributions) -> Staged:
        def at_client(value: Tree, client: jax.Array, key: jax.Array) -> Tree:
            own, shared = jax.random.split(key)
            keys = [trees.split_key(k, value) for k in (jax.random.fold_in(own, client), shared)]
            return restore_floats(jax.tree.map(compress, trees.widen(value), *keys), clients)

        if clients.ids is None:
            raise ValueError("quantization needs ids=, so that each client rounds differently.")
        key, round_key = apply(lambda key: tuple(jax.random.split(key)), key)
        values = apply(at_client, clients.values, clients.ids, round_key)
        return Staged(values, key, {})

    def init(zero: Tree, key: jax.Array) -> Tree:
        own, other = jax.random.split(key)
        return own, after.init(zero, other)

    def cost(value: Tree) -> int:
        sizes = [math.prod(_blocks(n)) if rotate else n for n in _sizes(value) if n]
        return sum(math.ceil(size * bits / 8) + 8 for size in sizes)

    pipeline = pipeline_of(after).around(Stage(Phase.QUANTIZE, next, encoded_bytes=cost))
    return dataclasses.replace(
        after, next=pipeline, init=init, encoded_bytes=pipeline.encoded_bytes
    )


@recorded
def top_k(fraction: float, inner: Aggregator | None = None) -> Aggregator:
    """Sends only the coordinates that are largest in size, at eight bytes each.

    A client remembers what it left out, and adds that to its next value:

        sent = largest(value + memory)
        memory = value + memory - sent

    Together with `quantization`, only the kept coordinates are rounded, and the memory has their
    rounding error too. They then cost four bytes each for their positions, and their encoding.

    Stich et al., "Sparsified SGD with Memory" (2018).

    Args:
        fraction: Of all the value's coordinates together, above 0 and up to 1.
        inner: The other steps, and how the values are combined. By default, the weighted mean.

    Returns:
        The aggregator, with the metric `bytes_per_client`. A direct call needs `memories=`.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator, zero = tff.aggregators.top_k(0.5), np.zeros(4, np.float32)
        >>> @tff.federated_computation(tff.FederatedType(zero, tff.CLIENTS))
        ... def combine(values):
        ...     new = tff.federated_value(aggregator.memory(zero), tff.CLIENTS)
        ...     return aggregator(aggregator.initialize(zero), values, memories=new).value
        >>> combine([[1, -8, 2, 5]]).tolist()
        [0.0, -8.0, 0.0, 5.0]
    """
    checks.number("fraction", fraction, "(0, 1]")
    after = nested(inner, "top_k")
    if pipeline_of(after).sparsifier:
        raise ValueError("A value is sparsified once. Use one top_k, with the smaller fraction.")

    def count(value: Tree) -> int:
        return math.ceil(fraction * sum(_sizes(value)) * (1 - 1e-12))

    def select(value: Tree, error: Tree) -> tuple[jax.Array, jax.Array]:
        wanted, _ = ravel_pytree(trees.add(error, value))
        _, positions = jax.lax.top_k(jnp.abs(wanted), count(value))
        return wanted[positions], positions

    def send(clients: Contributions, quantize: Callable[[Placed], Placed]) -> tuple[Placed, Placed]:
        def spread(
            rounded: jax.Array, positions: jax.Array, value: Tree, weight: jax.Array, error: Tree
        ) -> tuple[Tree, Tree]:
            wanted = trees.add(error, value)
            flat, unravel = ravel_pytree(wanted)
            sparse = jnp.zeros_like(flat).at[positions].set(rounded)
            sent = restore_floats(unravel(sparse), clients)
            left = trees.subtract(wanted, sent)
            remembers = (weight != 0) & trees.is_finite(left)
            return sent, trees.select(remembers, left, error)

        if clients.memories is None:
            raise ValueError(
                "top_k needs memories= for its error feedback. A new client's is "
                "aggregator.memory(a zero value)."
            )
        errors = clients.memories[0]
        kept, positions = apply(select, clients.values, errors)
        rounded = quantize(kept)
        if rounded is not kept:
            rounded = apply(_damped, rounded, kept)
        sent, errors = apply(spread, rounded, positions, clients.values, clients.weights, errors)
        return sent, errors

    def memory(zero: Tree) -> Tree:
        return trees.widen(zero), after.memory(zero)

    pipeline = dataclasses.replace(pipeline_of(after), sparsifier=Sparsifier(send, count))
    return dataclasses.replace(
        after, next=pipeline, memory=memory, encoded_bytes=pipeline.encoded_bytes
    )


def _damped(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """Scales a coarse rounding to its least-squares fit, which costs no bytes.

    With one or two bits the rounding error can be larger than the value. Fed back, it would grow
    without bound. So this applies where the error has over half of the value's squared norm.
    """
    size = trees.norm(rounded)
    fit = jnp.real(jnp.sum(jnp.conj(rounded / size) * exact)) / size
    is_coarse = trees.norm(rounded - exact) > trees.norm(exact) / math.sqrt(2)
    return jnp.where(is_coarse & (size > 0), fit * rounded, rounded)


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


def _sizes(value: Tree) -> list[int]:
    return [leaf.size for leaf in jax.tree.leaves(value)]
