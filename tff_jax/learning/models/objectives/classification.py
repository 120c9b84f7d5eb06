"""The statistics and the values of a classifier's metrics. The conventions are scikit-learn's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tff_jax._support import checks, trees
from tff_jax._support.aliases import Tree
from tff_jax.data._dataset import IGNORED
from tff_jax.learning.models.objectives import losses

MAX_STATISTICS = 1 << 24  # Numbers in a confusion matrix or a histogram.
_UNIT, _REACH = 2.0**-6, 14.0  # Bins divide asinh(log-odds / unit) evenly, up to this either way.


class Scored(NamedTuple):
    """A row for each label."""

    logits: Array  # For each class.
    labels: Array
    weights: Array  # NaN where the model or the label is broken, which then shows in the value.


def scored(name: str, outputs: Tree, labels: Tree, weights: Array, probabilities: bool) -> Scored:
    if not losses.classes(outputs, labels):
        raise checks.Unsuitable(
            f"{name} needs a classifier: outputs with a last axis of classes, or of 1 for one "
            f"logit, and labels that number the classes. {losses.shapes(outputs, labels)} Take the "
            "argmax of one-hot labels; for anything else, write a learning.Metric."
        )
    logits = trees.widen(outputs).reshape(labels.size, -1)
    is_broken = jnp.isnan(logits).any(axis=1)
    if probabilities:
        is_broken |= ((logits < 0) | (logits > 1)).any(axis=1)
        logits = jnp.hstack([1 - logits, logits]) if logits.shape[1] == 1 else logits
        logits = jnp.log(logits)
    if logits.shape[1] == 1:
        logits = jnp.hstack([jnp.zeros_like(logits), logits])
    given = labels.ravel().astype(jnp.float32)
    classes = jnp.clip(given.astype(jnp.int32), 0, logits.shape[1] - 1)
    weights = jnp.where(given == IGNORED, 0, weights.ravel())
    weights = jnp.where((is_broken | (classes != given)) & (weights != 0), jnp.nan, weights)
    return Scored(jnp.nan_to_num(logits, neginf=-1e30, posinf=1e30), classes, weights)


def _table(*shape: int) -> Array:
    if shape[0] * shape[-1] > MAX_STATISTICS:
        raise checks.Unsuitable(
            f"With {shape[0]:,} classes a metric would need {shape[0] * shape[-1]:,} sums, and the "
            f"limit is {MAX_STATISTICS:,}. Choose another metric, or fewer bins."
        )
    return jnp.zeros(shape, jnp.float32)


def counts(batch: Scored) -> Array:
    """For each class: the examples found rightly, those predicted, and those that it has."""
    logits, labels, weights = batch
    predicted, zero = logits.argmax(axis=1), jnp.zeros(logits.shape[1], jnp.float32)
    parts = (labels, weights * (predicted == labels)), (predicted, weights), (labels, weights)
    return jnp.stack([zero.at[places].add(amounts) for places, amounts in parts])


def averaged(kind: str, average: str, total: Array) -> Array:
    """Zero where nothing was predicted or true. A mean leaves out the classes that are neither."""
    right, predicted, true = total
    whole = {"precision": predicted, "recall": true, "f1": (predicted + true) / 2}[kind]
    if average == "micro":
        return right.sum() / whole.sum()
    each = right / jnp.where(whole == 0, 1, whole)
    if not average and len(true) == 2:
        return jnp.where(true.sum() > 0, each[1], jnp.nan)
    shares = true if average == "weighted" else predicted + true != 0
    return (each * shares).sum() / shares.sum()


def hits(batch: Scored) -> Array:
    """The examples found rightly, and all of them."""
    right, _, true = counts(batch)
    return jnp.stack([right.sum(), true.sum()])


def hits_by_class(batch: Scored) -> Array:
    right, _, true = counts(batch)
    return jnp.stack([right, true])


def balanced_accuracy(total: Array) -> Array:
    right, true = total
    return jnp.mean(right / true, where=true != 0)


def confusion(batch: Scored) -> Array:
    """A row for each true class, and a column for each predicted one."""
    logits, labels, weights = batch
    return _table(logits.shape[1], logits.shape[1]).at[labels, logits.argmax(axis=1)].add(weights)


def in_top(batch: Scored, k: int) -> Array:
    """Of equal scores, the later class ranks first."""
    logits, labels, weights = batch
    own = jnp.take_along_axis(logits, labels[:, None], axis=1)
    is_later = jnp.arange(logits.shape[1]) > labels[:, None]
    ahead = ((logits > own) | ((logits == own) & is_later)).sum(axis=1)
    return jnp.stack([(weights * (ahead < k)).sum(), weights.sum()])


def surprise(batch: Scored) -> Array:
    logits, labels, weights = batch
    return jnp.stack([(weights * losses.cross_entropy(logits, labels)).sum(), weights.sum()])


def perplexity(total: Array) -> Array:
    return jnp.exp(total[0] / total[1])


def histogram(batch: Scored, bins: int | None) -> Array:
    """By class, whether an example is of it, and the bin of its log-odds, from the highest down.

    Of two classes, only class 1 is kept.
    """
    logits, labels, weights = batch
    classes = jnp.arange(logits.shape[1] == 2, logits.shape[1])
    bins = bins or max(2**17 // logits.shape[1], 2048)
    odds = logits[:, 1:] - logits[:, :1] if len(classes) == 1 else _log_odds(logits)
    height = jnp.arcsinh(jnp.clip(odds, -1e6, 1e6) / _UNIT) / _REACH
    places = jnp.clip((1 - height) * (bins / 2), 0, bins - 1).astype(jnp.int32)
    is_of_it = (labels[:, None] == classes).astype(jnp.int32)
    table = _table(len(classes), 2, bins)
    return table.at[jnp.arange(len(classes)), is_of_it, places].add(weights[:, None])


def _log_odds(logits: Array) -> Array:
    """Of each class against the rest. The likeliest is done apart, where 1 - p would round to 0."""
    is_best = jnp.arange(logits.shape[1]) == logits.argmax(axis=1, keepdims=True)
    logs = jax.nn.log_softmax(logits)
    beside_best = jax.nn.logsumexp(jnp.where(is_best, -jnp.inf, logs), axis=1, keepdims=True)
    return logs - jnp.where(is_best, beside_best, jnp.log1p(-jnp.exp(logs)))


def roc_auc(total: Array) -> Array:
    """Scores in one bin tie. The mean is over the classes with examples both in and out."""
    false, true = total[:, 0], total[:, 1]
    pairs = true.sum(axis=1) * false.sum(axis=1)
    ordered = (false * (true.cumsum(axis=1) - true / 2)).sum(axis=1)
    return jnp.mean(ordered / pairs, where=pairs != 0)


def average_precision(total: Array) -> Array:
    true, taken = total[:, 1], total.sum(axis=1).cumsum(axis=1)
    sizes = true.sum(axis=1)
    precisions = true.cumsum(axis=1) / jnp.where(taken == 0, 1, taken)
    each = (true * precisions).sum(axis=1) / jnp.where(sizes == 0, 1, sizes)
    return jnp.mean(each, where=(sizes if len(sizes) > 1 else taken[:, -1]) != 0)
