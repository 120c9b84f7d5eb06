"""Tries a user's function on batches that are made up, to see whether it can be taken apart."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tff_jax._support.aliases import Tree
from tff_jax.learning.models.objectives.metrics import Function, Metric

MISFITS = TypeError, ValueError, IndexError, AssertionError  # How libraries refuse a shape.

Form = tuple[jax.tree_util.PyTreeDef, tuple[jax.ShapeDtypeStruct, ...]]  # Of one example.


def form(*batch: Tree) -> Form:
    leaves, structure = jax.tree.flatten(batch)
    return structure, tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in leaves)


def singly(function: Callable[..., Tree], axes: int, *batch: Tree) -> Tree:
    """`function` of each place along the first `axes` axes, as a batch of its own."""

    def each(*place: Tree) -> Tree:
        return function(*jax.tree.map(lambda x: x[(None,) * axes], place))

    for _ in range(axes):
        each = jax.vmap(each)
    return each(*batch)


def agrees(whole: Array, each: Array) -> Array:
    """Whether `whole` is the mean of `each`, up to rounding."""
    slack = max(1e-3, 8 * float(jnp.finfo(jnp.result_type(each, 1.0)).eps))
    whole, each = whole.astype(np.float32).mean(), each.astype(np.float32)
    return abs(whole - each.mean()) <= slack * abs(each).mean() + 1e-6


def is_mean(function: Function, axes: int, example: Form) -> bool:
    def passes(outputs: Tree, labels: Tree) -> Array:
        whole = jnp.asarray(function(outputs, labels))
        return agrees(whole, singly(function, axes, outputs, labels)) | ~jnp.isfinite(whole).all()

    try:
        return all(_results(passes, example))
    except MISFITS:
        return False


def adds_up(metric: Metric, example: Form) -> bool:
    """Whether its statistics are sums over examples, to which one of weight 0 adds nothing."""

    def is_sum(whole: Array, each: Array) -> Array:
        whole, each = jnp.asarray(whole, np.float32), each[1:].astype(np.float32)
        if each.shape[1:] != whole.shape:
            return jnp.array(False)
        is_near = abs(each.sum(axis=0) - whole) <= 1e-2 * abs(each).sum(axis=0) + 1e-6
        return (is_near | ~jnp.isfinite(whole)).all()

    def passes(outputs: Tree, labels: Tree, weights: Array) -> Array:
        batch = outputs, labels, jnp.ones_like(weights).at[0].set(0)
        sums = jax.tree.map(is_sum, metric.statistics(*batch), singly(metric.statistics, 1, *batch))
        return jnp.array(jax.tree.leaves(sums)).all()

    return all(_results(passes, example))


def _results(function: Callable[..., Array], example: Form) -> Iterator[bool]:
    """On outputs like logits or probabilities, with labels of two classes, of all, or real."""
    structure, leaves = example
    size = 8 if sum(leaf.size for leaf in leaves) < 100_000 else 3
    rng, classes = np.random.default_rng(0), max((2, *leaves[0].shape[-1:]))

    def draw(trial: int, is_output: bool, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        shape, is_binary = (size, *leaf.shape), trial < 4
        if not jnp.issubdtype(leaf.dtype, jnp.inexact) or (is_binary and not is_output):
            return rng.integers(2 if is_binary else classes, size=shape).astype(leaf.dtype)
        values = rng.random(shape, np.float32)
        return (0.05 + 0.9 * values if trial % 2 else 6 * values - 3).astype(leaf.dtype)

    compiled = None  # Ahead of time, since a plain call would join the trace that is under way.
    for trial in range(6):
        batch = jax.tree.unflatten(structure, [draw(trial, not i, x) for i, x in enumerate(leaves)])
        compiled = compiled or jax.jit(function).lower(*batch).compile()
        yield bool(np.asarray(compiled(*batch)))
