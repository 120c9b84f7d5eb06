"""The default loss and metric, and the kinds of outputs and labels."""

import jax
import jax.numpy as jnp

from tff_jax._support import trees
from tff_jax._support.aliases import Tree

_MANY_CLASSES, _BLOCK = 1 << 14, 256


def classifies(outputs: Tree, labels: Tree) -> bool:
    is_integer = hasattr(labels, "dtype") and jnp.issubdtype(labels.dtype, jnp.integer)
    is_scores = hasattr(outputs, "ndim") and outputs.ndim > 1 and outputs.shape[-1] > 1
    return is_integer and is_scores and outputs.shape[:-1] == labels.shape


def with_classes_last(logits: Tree, labels: Tree) -> Tree:
    """PyTorch has a pixel's classes in the second axis. The last is preferred if both fit."""
    if classifies(logits, labels) or getattr(logits, "ndim", 0) < 3:
        return logits
    moved = jnp.moveaxis(logits, 1, -1)
    return moved if classifies(moved, labels) else logits


def classes(outputs: Tree, labels: Tree) -> int | None:
    """How many the shapes stand for: each label has a logit for each, or one logit for two."""
    if not isinstance(outputs, jax.Array) or not isinstance(labels, jax.Array):
        return None
    *places, last = (*outputs.shape, 1) if outputs.ndim == 1 else outputs.shape
    return max(last, 2) if labels.shape in [(*places,), (*places, 1)] else None


def shapes(outputs: Tree, labels: Tree) -> str:
    """A sentence for an error."""
    given = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", (outputs, labels))
    return f"The model gives {given[0]} and the labels are {given[1]}."


def as_logits(probabilities: jax.Array) -> jax.Array:
    """Takes logarithms, with a floor that keeps the gradient finite in the model's precision."""
    floor = max(float(jnp.finfo(probabilities.dtype).tiny), 1e-30)
    return jnp.log(jnp.maximum(trees.widen(probabilities), floor))


def cross_entropy(logits: Tree, labels: Tree) -> jax.Array:
    if not classifies(logits, labels):
        raise TypeError(
            "The default loss is the cross-entropy of logits and integer labels `y`. "
            f"{shapes(logits, labels)} Pass loss=."
        )
    # A label that has no logit gives NaN, where indexing would silently pick another.
    known = (labels >= 0) & (labels < logits.shape[-1])
    logits = trees.widen(logits)
    shifted = logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    losses = jnp.log(jnp.exp(shifted).sum(axis=-1)) - _picked(shifted, labels)
    return jnp.where(known, losses, jnp.nan)


@jax.custom_jvp
def _picked(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """Each label's score. Its gradient fuses with the softmax's, where a scatter would not."""
    return jnp.take_along_axis(scores, labels[..., None].astype(jnp.int32), -1, mode="clip")[..., 0]


@_picked.defjvp
def _picked_jvp(primals: Tree, tangents: Tree) -> tuple[jax.Array, jax.Array]:
    scores, labels = primals
    is_label = jnp.arange(scores.shape[-1]) == labels[..., None]
    return _picked(scores, labels), jnp.where(is_label, tangents[0], 0).sum(axis=-1)


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """As by `argmax`, which takes longer on the CPU than these two plain reductions."""
    if logits.shape[-1] >= _MANY_CLASSES:  # They store an array as large as the logits.
        return (_first_best(logits) == labels) & ~jnp.isnan(_picked(logits, labels))
    is_best = logits == logits.max(axis=-1, keepdims=True)
    return jnp.where(is_best, jnp.arange(logits.shape[-1]), 2**31 - 1).min(axis=-1) == labels


def _first_best(logits: jax.Array) -> jax.Array:
    """`argmax`, of the best block alone, which is several times as fast on the CPU."""
    logits, lead = jax.lax.stop_gradient(trees.widen(logits)), logits.ndim - 1
    window, padding = (1,) * lead + (_BLOCK,), [(0, 0)] * lead + [(0, -logits.shape[-1] % _BLOCK)]
    tops = jax.lax.reduce_window(logits, -jnp.inf, jax.lax.max, window, window, padding)
    start = tops.argmax(axis=-1) * _BLOCK
    block = jnp.take_along_axis(logits, start[..., None] + jnp.arange(_BLOCK), -1, mode="clip")
    return start + block.argmax(axis=-1)
