"""Makes a user's loss or metric mean on a padded batch what it meant to its author, or refuses."""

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

_ODD_SIZE = 1009  # Of an imagined batch, so that its axis can be told from the others.
_WAY_FOR_A_LOSS = (
    "For weights use class_weights= or the feature example_weight, and to leave labels out, "
    "ignore_label=."
)
_WAY_FOR_A_METRIC = (
    "Or name a built-in metric, as in metrics=['precision', 'roc_auc', 'rmse'], or write a "
    "learning.Metric."
)


class Checker:
    """It remembers what its trials found, since each takes a compile."""

    def __init__(self) -> None:
        self._found: dict[Any, tuple[object, bool]] = {}

    def _passes(self, trial: Callable[..., bool], subject: object, *args: Any) -> bool:
        key = id(subject), args
        if key not in self._found:
            self._found[key] = subject, trial(subject, *args)  # Holding it keeps its id its own.
        return self._found[key][1]

    def values(
        self, name: str, function: Function, outputs: Tree, labels: Tree, given: Tree, finely: bool
    ) -> Array:
        """A value for each label or, if `function` gives no such thing, for each example.

        `given` are the labels with those that don't count, which `labels` has replaced. A function
        that joins an example's labels gets them, to leave them out itself. With `finely`, a mean
        over a batch is taken apart by label if it can be.
        """
        reshape = _reshaping(name, function, outputs, labels)
        way = _WAY_FOR_A_LOSS if name == "loss" else _WAY_FOR_A_METRIC
        rank = labels.ndim if isinstance(labels, Array) else 1
        values = jnp.asarray(function(outputs, reshape(labels)))
        traced = _at_odd_size(function, outputs, reshape(labels)) if values.ndim else None
        if traced and len(values) != _ODD_SIZE and traced.out_avals[0].shape == values.shape:
            raise ValueError(
                f"The {name} must have a value for each example in a batch, but its shape is "
                f"{list(values.shape)} for any number of them. {way}"
            )
        if is_for_each_label(values, labels):
            return values
        joined = reshape(given if rank > 1 else labels)
        if values.ndim:
            return jnp.asarray(function(outputs, joined))
        ways = [(rank, reshape(labels))] * (finely and rank > 1) + [(1, joined)]
        for axes, fitted in ways:
            if self._passes(trials.is_mean, function, axes, trials.form(outputs, fitted)):
                each = trials.singly(function, axes, outputs, fitted)
                # Real data may show what the trials did not.
                holds = trials.agrees(jnp.asarray(function(outputs, fitted)), each)
                return jnp.where(holds, each, jnp.nan)
        raise ValueError(
            f"The {name} gives one number for a batch, and that is not a mean over its examples, "
            "so it would change with the batches and their padding. Return a value for each "
            f"example. {way}"
        )

    def statistics(
        self, name: str, metric: Metric, outputs: Tree, labels: Tree, weights: Array
    ) -> Tree:
        def function(outputs: Tree, weighted: Tree) -> Tree:
            return metric.statistics(outputs, *weighted)

        weighted = labels, weights
        batch = outputs, *_reshaping(name, function, outputs, weighted)(weighted)
        if not self._passes(trials.adds_up, metric, trials.form(*batch)):
            raise ValueError(
                f"The statistics of the {name} don't add up over examples. Each must be a sum over "
                "the batch, of terms that are multiplied by the weights."
            )
        return metric.statistics(*batch)


def is_for_each_label(values: Array, labels: Tree) -> bool:
    return isinstance(labels, Array) and values.shape[: labels.ndim] == labels.shape


def _reshaping(
    name: str, function: Callable[..., Tree], outputs: Tree, labels: Tree
) -> Callable[[Tree], Tree]:
    """What to do to the labels so that `function` pairs each with its own output.

    Outputs of the shape [B, 1] would broadcast against labels of [B] to [B, B]. So the labels gain
    or lose a last axis of 1, if that is what keeps the examples apart.
    """
    columns = [x.shape[:-1] for x in jax.tree.leaves(outputs) if x.ndim > 1 and x.shape[-1] == 1]
    ways = [
        lambda y: y,
        lambda y: y[..., None] if y.shape in columns else y,
        lambda y: y[..., 0] if y.ndim > 1 and y.shape[-1] == 1 else y,
    ]
    for way in ways:
        traced = _at_odd_size(function, outputs, jax.tree.map(way, labels))
        if traced and not _has_pairs(traced.jaxpr):
            return functools.partial(jax.tree.map, way)
    jax.eval_shape(lambda: function(outputs, labels))  # An error of its own comes first.
    try:  # It may well mean to compare examples, as a contrastive loss does.
        with jax.numpy_rank_promotion("raise"):
            jax.eval_shape(lambda: function(outputs, labels))
    except ValueError:
        raise ValueError(
            f"The {name} broadcasts arrays of different ranks, and so mixes a batch's examples. "
            f"{losses.shapes(outputs, labels)} Give them matching shapes, or index with None."
        ) from None
    return lambda labels: labels


def _at_odd_size(function: Callable[..., Tree], *batch: Tree) -> Any:
    """Its jaxpr for an imagined batch, or `None` if that fails."""

    def imagined(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_ODD_SIZE, *x.shape[1:]) if x.ndim else (), x.dtype)

    try:
        return jax.make_jaxpr(lambda *batch: function(*batch))(*jax.tree.map(imagined, batch))
    except trials.MISFITS:
        return None


def _has_pairs(jaxpr: core.Jaxpr) -> bool:
    """Whether some array in it has two axes of examples."""
    shapes = (getattr(var.aval, "shape", ()) for each in jaxpr.eqns for var in each.outvars)
    is_here = any(shape.count(_ODD_SIZE) > 1 for shape in shapes)
    return is_here or any(map(_has_pairs, core.subjaxprs(jaxpr)))
