"""The default loss and metrics, and how any of them gets a value for each example."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from tff_jax._support import trees
from tff_jax._support.aliases import Tree

Metric = Callable[[Tree, Tree], jax.Array]  # From the outputs and the labels, a value per example.


def _classifies(outputs: Tree, labels: Tree) -> bool:
    is_integer = isinstance(labels, jax.Array) and jnp.issubdtype(labels.dtype, jnp.integer)
    is_scores = isinstance(outputs, jax.Array) and outputs.ndim > 1 and outputs.shape[-1] > 1
    return is_integer and is_scores and outputs.shape[:-1] == labels.shape


def cross_entropy(logits: Tree, labels: Tree) -> jax.Array:
    if not _classifies(logits, labels):
        shapes = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", (logits, labels))
        raise TypeError(
            "The default loss is the cross-entropy of logits and integer labels `y`, but the model "
            f"gives {shapes[0]} and the labels are {shapes[1]}. Pass loss=."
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


def default_metrics(outputs: Tree, labels: Tree) -> dict[str, Metric]:
    return {"accuracy": _accuracy} if _classifies(outputs, labels) else {}


def _accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """As by `argmax`, which takes longer on the CPU than these two plain reductions."""
    is_best = logits == logits.max(axis=-1, keepdims=True)
    return jnp.where(is_best, jnp.arange(logits.shape[-1]), 2**31 - 1).min(axis=-1) == labels


def per_example(name: str, function: Metric, outputs: Tree, labels: Tree, size: int) -> jax.Array:
    values = jnp.asarray(function(outputs, labels))
    if values.ndim == 0:  # It averages over its batch, so give it each example as a batch.
        batches = jax.tree.map(lambda x: x[:, None], (outputs, labels))
        values = jax.vmap(function)(*batches)
    if len(values) != size:
        raise ValueError(
            f"The {name} must have a value for each of the {size} examples in a batch, but its "
            f"shape is {list(values.shape)}."
        )
    return values.astype(jnp.float32).reshape(size, -1).mean(axis=1)
