"""Tries a user's function on random batches, to see whether it can be taken apart by example."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tff_jax._support.aliases import Tree
from tff_jax.learning.models.objectives.metrics import Function, Metric

SHAPE_ERRORS = TypeError, ValueError, IndexError, AssertionError  # How libraries refuse a shape.

# The structure of a function's arguments, and the type of one example in each of their leaves.
ExampleType = tuple[jax.tree_util.PyTreeDef, tuple[jax.ShapeDtypeStruct, ...]]

_TRIALS = 6
_BINARY_TRIALS = 4  # The first trials have only the labels 0 and 1.
_LARGE_EXAMPLE = 100_000  # From so many numbers on, a trial takes a smaller batch.


def example_type(*batch: Tree) -> ExampleType:
    leaves, structure = jax.tree.flatten(batch)
    return structure, tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in leaves)


def singly(function: Callable[..., Tree], axes: int, *batch: Tree) -> Tree:
    """Applies `function` to each place along the first `axes` axes, as a batch of its own."""

    def on_one(*place: Tree) -> Tree:
        return function(*jax.tree.map(lambda x: x[(None,) * axes], place))

    mapped = on_one
    for _ in range(axes):
        mapped = jax.vmap(mapped)
    return mapped(*batch)


def agrees(whole: Array, each: Array) -> Array:
    """Whether `whole` is the mean of `each`, up to rounding."""
    tolerance = max(1e-3, 8 * float(jnp.finfo(jnp.result_type(each, 1.0)).eps))
    whole = whole.astype(np.float32).mean()
    each = each.astype(np.float32)
    return abs(whole - each.mean()) <= tolerance * abs(each).mean() + 1e-6


def is_mean(function: Function, axes: int, example: ExampleType) -> bool:
    """Whether the function's value for a batch is the mean of its values for each place in it."""

    def passes(outputs: Tree, labels: Tree) -> Array:
        whole = jnp.asarray(function(outputs, labels))
        return agrees(whole, singly(function, axes, outputs, labels)) | ~jnp.isfinite(whole).all()

    try:
        return _passes_every_trial(passes, example)
    except SHAPE_ERRORS:
        return False


def adds_up(metric: Metric, example: ExampleType) -> bool:
    """Whether its statistics are sums over examples, to which one of weight 0 adds nothing."""

    def is_sum_without_first(whole: Array, each: Array) -> Array:
        whole = jnp.asarray(whole, np.float32)
        each = each[1:].astype(np.float32)
        if each.shape[1:] != whole.shape:
            return jnp.array(False)
        is_near = abs(each.sum(axis=0) - whole) <= 1e-2 * abs(each).sum(axis=0) + 1e-6
        return (is_near | ~jnp.isfinite(whole)).all()

    def passes(outputs: Tree, labels: Tree, weights: Array) -> Array:
        weights = jnp.ones_like(weights).at[0].set(0)
        whole = metric.statistics(outputs, labels, weights)
        each = singly(metric.statistics, 1, outputs, labels, weights)
        return jnp.array(jax.tree.leaves(jax.tree.map(is_sum_without_first, whole, each))).all()

    return _passes_every_trial(passes, example)


def _passes_every_trial(check: Callable[..., Array], example: ExampleType) -> bool:
    compiled = None
    for batch in _random_batches(example):
        # It is compiled ahead of time, since a plain call would join the trace that is under way.
        compiled = compiled or jax.jit(check).lower(*batch).compile()
        if not np.asarray(compiled(*batch)):
            return False
    return True


def _random_batches(example: ExampleType) -> Iterator[Tree]:
    """Batches whose first leaf, the outputs, is like logits and like probabilities in turn.

    The labels are at first of two classes. Later they are of all classes, or real numbers.
    """
    structure, leaves = example
    batch_size = 8 if sum(leaf.size for leaf in leaves) < _LARGE_EXAMPLE else 3
    classes = max((2, *leaves[0].shape[-1:]))
    rng = np.random.default_rng(0)

    def draw(leaf: jax.ShapeDtypeStruct, trial: int, is_output: bool) -> np.ndarray:
        shape = (batch_size, *leaf.shape)
        is_binary = trial < _BINARY_TRIALS
        if not jnp.issubdtype(leaf.dtype, jnp.inexact) or (is_binary and not is_output):
            return rng.integers(2 if is_binary else classes, size=shape).astype(leaf.dtype)
        uniform = rng.random(shape, np.float32)
        like_probabilities = trial % 2 == 1
        return (0.05 + 0.9 * uniform if like_probabilities else 6 * uniform - 3).astype(leaf.dtype)

    for trial in range(_TRIALS):
        arrays = [draw(leaf, trial, is_output=place == 0) for place, leaf in enumerate(leaves)]
        yield jax.tree.unflatten(structure, arrays)
