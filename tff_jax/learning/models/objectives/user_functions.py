"""Makes a user's loss or metric give, on padded batches, what its author meant, or refuses it.

Three mistakes would otherwise give wrong numbers silently: a mean over a batch, which would include
the padding; a ratio or a sum over a batch, which would depend on how examples are batched; and
labels that broadcast against the outputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from tff_jax._support.aliases import Tree
from tff_jax.learning.models.objectives import losses, trials
from tff_jax.learning.models.objectives.metrics import Function, Metric

_ODD_SIZE = 1009  # An imagined batch has this size, so that its axis can be told from the others.
_ADVICE_FOR_A_LOSS = (
    "For weights use class_weights= or the feature example_weight, and to leave labels out, "
    "ignore_label=."
)
_ADVICE_FOR_A_METRIC = (
    "Or name a built-in metric, as in metrics=['precision', 'roc_auc', 'rmse'], or write a "
    "learning.Metric."
)


class Checker:
    """Calls a user's functions safely. It remembers its trials, since each takes a compile.

    In each method, `title` is what errors call the function: "loss", or "metric 'name'".
    """

    def __init__(self) -> None:
        self._findings: dict[Any, tuple[object, bool]] = {}

    def values(
        self,
        title: str,
        function: Function,
        outputs: Tree,
        labels: Tree,
        *,
        original_labels: Tree,
        prefer_by_label: bool,
    ) -> Array:
        """Returns a value for each label or, if `function` gives no such thing, for each example.

        Args:
            title: What errors call the function.
            function: The user's loss or metric.
            outputs: The model's outputs for a batch.
            labels: The batch's labels, with a harmless value in place of any that is ignored.
            original_labels: The labels with the ignored ones as they were. A function that joins
                an example's labels into one value gets these, and must leave them out itself.
            prefer_by_label: Whether to take a mean over a batch apart by label if that can be
                done, and only otherwise by example.
        """
        reshape = _label_reshaping(title, function, outputs, labels)
        advice = _ADVICE_FOR_A_LOSS if title == "loss" else _ADVICE_FOR_A_METRIC
        values = jnp.asarray(function(outputs, reshape(labels)))
        if values.ndim and _ignores_batch_size(function, values, outputs, reshape(labels)):
            raise ValueError(
                f"The {title} must have a value for each example in a batch, but its shape is "
                f"{list(values.shape)} for any number of them. {advice}"
            )
        if is_for_each_label(values, labels):
            return values

        label_axes = labels.ndim if isinstance(labels, Array) else 1
        labels_by_example = reshape(original_labels if label_axes > 1 else labels)
        if values.ndim:
            return jnp.asarray(function(outputs, labels_by_example))

        # The function gives one number for the batch.
        each = None
        if prefer_by_label and label_axes > 1:
            each = self._taken_apart(function, label_axes, outputs, reshape(labels))
        if each is None:
            each = self._taken_apart(function, 1, outputs, labels_by_example)
        if each is None:
            raise ValueError(
                f"The {title} gives one number for a batch, and that is not a mean over its "
                "examples, so it would change with the batches and their padding. Return a value "
                f"for each example. {advice}"
            )
        return each

    def statistics(
        self, title: str, metric: Metric, outputs: Tree, labels: Tree, weights: Array
    ) -> Tree:
        """Returns a user's `Metric`'s statistics, or raises an error if they don't add up."""

        def of_pair(outputs: Tree, labels_and_weights: Tree) -> Tree:
            return metric.statistics(outputs, *labels_and_weights)

        reshape = _label_reshaping(title, of_pair, outputs, (labels, weights))
        labels, weights = reshape((labels, weights))
        if not self._passes(trials.adds_up, metric, trials.example_type(outputs, labels, weights)):
            raise ValueError(
                f"The statistics of the {title} don't add up over examples. Each must be a sum "
                "over the batch, of terms that are multiplied by the weights."
            )
        return metric.statistics(outputs, labels, weights)

    def _taken_apart(
        self, function: Function, axes: int, outputs: Tree, labels: Tree
    ) -> Array | None:
        """Its value for each place on the first `axes` axes, or `None` if it is not their mean."""
        if not self._passes(trials.is_mean, function, axes, trials.example_type(outputs, labels)):
            return None
        each = trials.singly(function, axes, outputs, labels)
        # Real data may show what the trials did not, and then the result is NaN.
        is_mean = trials.agrees(jnp.asarray(function(outputs, labels)), each)
        return jnp.where(is_mean, each, jnp.nan)

    def _passes(self, trial: Callable[..., bool], subject: object, *args: Any) -> bool:
        """The result of `trial(subject, *args)`, which is run only once."""
        key = id(subject), args
        if key not in self._findings:
            # The subject is kept alive, so that no other object can get its id.
            self._findings[key] = subject, trial(subject, *args)
        _, has_passed = self._findings[key]
        return has_passed


def is_for_each_label(values: Array, labels: Tree) -> bool:
    return isinstance(labels, Array) and values.shape[: labels.ndim] == labels.shape


def _ignores_batch_size(function: Function, values: Array, outputs: Tree, labels: Tree) -> bool:
    """Whether the function would give the shape of `values` for another number of examples too."""
    traced = _traced_at_odd_size(function, outputs, labels)
    if traced is None or len(values) == _ODD_SIZE:
        return False
    return traced.out_avals[0].shape == values.shape


def _label_reshaping(
    title: str, function: Callable[..., Tree], outputs: Tree, labels: Tree
) -> Callable[[Tree], Tree]:
    """Returns what to do to the labels so that `function` pairs each with its own output.

    Outputs of the shape [B, 1] would broadcast against labels of [B] to [B, B]. So the labels gain
    or lose a last axis of 1, if that is what keeps the examples apart.
    """
    columns = [x.shape[:-1] for x in jax.tree.leaves(outputs) if x.ndim > 1 and x.shape[-1] == 1]

    def unchanged(y: Tree) -> Tree:
        return y

    def with_last_axis(y: Array) -> Array:
        return y[..., None] if y.shape in columns else y

    def without_last_axis(y: Array) -> Array:
        return y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y

    for reshape in unchanged, with_last_axis, without_last_axis:
        traced = _traced_at_odd_size(function, outputs, jax.tree.map(reshape, labels))
        if traced and not _pairs_examples(traced.jaxpr):
            return functools.partial(jax.tree.map, reshape)

    # It mixes examples in each case. It may well mean to, as a contrastive loss does, so it is
    # refused only if it does that by broadcasting arrays of different ranks.
    jax.eval_shape(lambda: function(outputs, labels))  # An error of its own comes first.
    try:
        with jax.numpy_rank_promotion("raise"):
            jax.eval_shape(lambda: function(outputs, labels))
    except ValueError:
        raise ValueError(
            f"The {title} broadcasts arrays of different ranks, and so mixes a batch's examples. "
            f"{losses.shapes(outputs, labels)} Give them matching shapes, or index with None."
        ) from None
    return unchanged


def _traced_at_odd_size(function: Callable[..., Tree], *batch: Tree) -> Any:
    """The function's jaxpr for an imagined batch, or `None` if it refuses that."""

    def imagined(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_ODD_SIZE, *x.shape[1:]) if x.ndim else (), x.dtype)

    try:
        return jax.make_jaxpr(lambda *batch: function(*batch))(*jax.tree.map(imagined, batch))
    except trials.SHAPE_ERRORS:
        return None


def _pairs_examples(jaxpr: core.Jaxpr) -> bool:
    """Whether some array in a jaxpr for the imagined batch has two axes of examples."""
    shapes = (getattr(var.aval, "shape", ()) for each in jaxpr.eqns for var in each.outvars)
    if any(shape.count(_ODD_SIZE) > 1 for shape in shapes):
        return True
    return any(map(_pairs_examples, core.subjaxprs(jaxpr)))
