"""Arithmetic on pytrees, for the learning layer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from tff_jax._support.aliases import Tree
from tff_jax_executor import api

Scalar = jax.Array | float


def empty(*_: object) -> tuple[()]:
    """The default for a part that has no state or memory."""
    return ()


def add(a: Tree, b: Tree, scale: Scalar = 1) -> Tree:
    """`a + scale * b`, in the dtypes of `a`."""
    return jax.tree.map(lambda x, y: (x + scale * y).astype(x.dtype), a, b)


def subtract(a: Tree, b: Tree) -> Tree:
    """`a - b`."""
    return jax.tree.map(jnp.subtract, a, b)


def scale(factor: Scalar, tree: Tree) -> Tree:
    """`factor * tree`, in the dtypes of `tree`."""
    return jax.tree.map(lambda x: (factor * x).astype(x.dtype), tree)


def select(condition: ArrayLike, a: Tree, b: Tree) -> Tree:
    """`a` if `condition`, else `b`, in the dtypes of `b`."""
    return jax.tree.map(lambda x, y: jax.lax.select(condition, x, y), cast_like(a, b), as_arrays(b))


def keep(condition: ArrayLike, tree: Tree) -> Tree:
    """`tree` if `condition`, else zeros, even in place of NaN."""
    return select(condition, tree, optax.tree.zeros_like(tree))


def cast_like(tree: Tree, like: Tree) -> Tree:
    """`tree` in the dtypes of `like`."""

    def cast(x: Tree, y: ArrayLike) -> jax.Array:
        dtype = jnp.asarray(y).dtype
        return x if getattr(x, "dtype", None) == dtype else jnp.asarray(x).astype(dtype)

    return jax.tree.map(cast, tree, like)


def widen(tree: Tree) -> Tree:
    """Converts integers and half-precision values to float32, and leaves wider ones alone."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)


def as_arrays(tree: Tree) -> Tree:
    """Converts each leaf, such as a Python number, to a JAX array."""
    return jax.tree.map(jnp.asarray, tree)


def to_array(leaf: Tree) -> np.ndarray:
    """A leaf as a NumPy array, to be stored. A random key gives its raw data."""
    return np.asarray(jax.random.key_data(leaf) if api.is_prng_key(leaf) else leaf)


def from_array(array: Tree, like: Tree) -> Tree:
    """Undoes `to_array`, for a leaf of the same kind as `like`."""
    if api.is_prng_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array[()]


def is_finite(tree: Tree) -> jax.Array:
    """Whether no leaf has a NaN or an infinity."""
    inexact = [x for x in jax.tree.leaves(as_arrays(tree)) if api.is_inexact(x)]
    return _across([jnp.isfinite(x).all() for x in inexact], jnp.all)


def norm(tree: Tree) -> jax.Array:
    """The L2 norm of all leaves together. It is scaled, so that the squares don't overflow."""
    sizes = [jnp.abs(x) for x in jax.tree.leaves(widen(tree))]
    largest = _across([jnp.float32(0), *(x.max(initial=0) for x in sizes)], jnp.max)
    unit = jnp.clip(largest, 1e-30, 1e30)  # Its reciprocal must not be subnormal.
    squares = _across([jnp.square(x / unit).sum() for x in sizes], jnp.sum)
    return (unit * jnp.sqrt(squares)).astype(jnp.float32)


def _across(scalars: list[jax.Array], reduce: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Reduces one scalar from each leaf to one for the tree.

    Without the barrier, XLA copies the reduction into the code for each leaf, which is quadratic.
    """
    return jax.lax.optimization_barrier(reduce(jnp.array(scalars)))


def size_in_bytes(tree: Tree) -> int:
    """The total size of a tree of arrays, or of their shapes and dtypes."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def split_key(key: jax.Array, tree: Tree) -> Tree:
    """Splits `key` into a tree with a key for each leaf of `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, jax.random.split(key, len(leaves)))
