"""Lossy compression. Each client encodes and decodes its value, and the size is reported."""

import dataclasses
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

_BLOCK = 256  # So many coordinates are rotated together.
_EXTREMES_BYTES = 8  # For the smallest and the largest number of a quantized tensor.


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

    def compress(x: jax.Array, own_key: jax.Array, rotation_key: jax.Array) -> jax.Array:
        if rotate and x.size:
            return _round_rotated(x, levels, own_key, rotation_key)
        return _round_at_random(x, levels, own_key)

    def next(key: Placed, clients: Contributions) -> Staged:
        def at_client(value: Tree, client: jax.Array, round_key: jax.Array) -> Tree:
            # Each client rounds in its own way. The rotation is the same for all, and the server.
            rounding_key, rotation_key = jax.random.split(round_key)
            own_keys = trees.split_key(jax.random.fold_in(rounding_key, client), value)
            rotation_keys = trees.split_key(rotation_key, value)
            compressed = jax.tree.map(compress, trees.widen(value), own_keys, rotation_keys)
            return restore_floats(compressed, clients)

        if clients.ids is None:
            raise ValueError("quantization needs ids=, so that each client rounds differently.")
        key, round_key = apply(lambda key: tuple(jax.random.split(key)), key)
        values = apply(at_client, clients.values, clients.ids, round_key)
        return Staged(values, key, {})

    def init(zero: Tree, key: jax.Array) -> Tree:
        own_key, inner_key = jax.random.split(key)
        return own_key, after.init(zero, inner_key)

    def cost(value: Tree) -> int:
        sizes = [size for size in _sizes(value) if size]
        if rotate:
            sizes = [math.prod(_blocks(size)) for size in sizes]
        return sum(math.ceil(size * bits / 8) + _EXTREMES_BYTES for size in sizes)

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
        fraction: How much is kept of all the value's coordinates together: above 0 and up to 1.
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
        # A little less, since a product such as 0.07 * 100 comes out just above a whole number.
        return math.ceil(fraction * sum(_sizes(value)) * (1 - 1e-12))

    def select(value: Tree, error: Tree) -> tuple[jax.Array, jax.Array]:
        """Gives the largest coordinates of the value plus its error, and their positions."""
        wanted, _ = ravel_pytree(trees.add(error, value))
        _, positions = jax.lax.top_k(jnp.abs(wanted), count(value))
        return wanted[positions], positions

    def send(clients: Contributions, quantize: Callable[[Placed], Placed]) -> tuple[Placed, Placed]:
        def spread(
            rounded: jax.Array, positions: jax.Array, value: Tree, weight: jax.Array, error: Tree
        ) -> tuple[Tree, Tree]:
            """Gives what was sent in the shape of the value, and the client's new error."""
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
        if rounded is not kept:  # There is a quantization.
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
    """Rounds without bias to even steps from its least number, of which there are `levels`."""
    low = x.min(initial=jnp.inf)
    high = x.max(initial=-jnp.inf)
    step = (high - low) / levels
    position = (x - low) / jnp.where(step > 0, step, 1)
    below = jnp.floor(position)
    goes_up = jax.random.uniform(key, x.shape, x.dtype) < position - below
    return low + step * jnp.minimum(below + goes_up, levels)


def _round_rotated(x: jax.Array, levels: int, key: jax.Array, rotation_key: jax.Array) -> jax.Array:
    """Rotates blocks of `x` by random signs and a Hadamard matrix, rounds, and rotates back."""
    count, length = _blocks(x.size)
    hadamard = _hadamard(length)
    signs = jax.random.rademacher(rotation_key, (count, length), x.dtype)
    blocks = jnp.pad(x.ravel(), (0, signs.size - x.size)).reshape(signs.shape)
    rotated = jnp.matmul(blocks * signs, hadamard, precision="highest")
    rounded = _round_at_random(rotated, levels, key)
    restored = jnp.matmul(rounded, hadamard, precision="highest") * signs
    return restored.ravel()[: x.size].reshape(x.shape)


def _blocks(size: int) -> tuple[int, int]:
    """Returns how many blocks a tensor is padded to, and their length: a power of two."""
    length = min(_BLOCK, 1 << (size - 1).bit_length())
    return math.ceil(size / length), length


def _hadamard(size: int) -> np.ndarray:
    """Returns the Hadamard matrix. It is orthonormal and symmetric, and so its own inverse."""
    indexes = np.arange(size)
    signs = (-1.0) ** np.bitwise_count(indexes[:, None] & indexes)
    return (signs / size**0.5).astype(np.float32)


def _sizes(value: Tree) -> list[int]:
    return [leaf.size for leaf in jax.tree.leaves(value)]
