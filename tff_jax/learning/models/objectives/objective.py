"""A model's loss and metrics: from a batch's outputs to sums, and from sums to values."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tff_jax._support import checks, trees
from tff_jax._support.aliases import Batch, Sums, Tree
from tff_jax.data._dataset import IGNORED, WEIGHT
from tff_jax.learning.models.objectives import losses, regression, user_functions, weighting
from tff_jax.learning.models.objectives.metrics import (
    Builtin,
    Function,
    Metric,
    OfClasses,
    builtin_metric,
)
from tff_jax.learning.models.objectives.user_functions import Checker
from tff_jax_proto.sites.statistics import UNCHECKED

_MEANS = "means"  # The mark of a user's statistics that are single sums, or pairs of them.


class Target(NamedTuple):
    """A regression's outputs are `mean + scale * y` for what its model computes."""

    mean: np.ndarray
    scale: float


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """The sums of the loss, as of any plain function, are its weighted total and the weight.

    A metric's other statistics may be in a dict, whose one key tells a real site what they are.
    """

    loss: Function
    metrics: dict[str, Metric | Function | None]
    class_weights: weighting.ClassWeights = None
    ignore_label: int | None = None
    is_regression: bool = False  # Then evaluation adds R².
    target: Target | None = None  # The squared error is then summed in its units.
    checker: Checker = dataclasses.field(default_factory=Checker)

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise TypeError("loss= must be a function that gives a value for each example.")
        if self.ignore_label is not None:
            checks.integer("ignore_label", self.ignore_label, -(2**31), 2**31 - 1)

    @property
    def expects_logits(self) -> bool:
        is_measured = any(isinstance(metric, OfClasses) for metric in self.metrics.values())
        return is_measured or self.loss is losses.cross_entropy

    def arranged(self, outputs: Tree, labels: Tree) -> Tree:
        """As the loss and the metrics get them."""
        is_default = self.loss is losses.cross_entropy
        return losses.with_classes_last(outputs, labels) if is_default else outputs

    def sums(self, outputs: Tree, batch: Batch, training: bool, are_probabilities: bool) -> Sums:
        labels, weights = batch.get("y"), weighting.of_examples(batch)
        outputs = self.arranged(outputs, labels)
        if self.ignore_label is not None or losses.classifies(outputs, labels):
            ignored = IGNORED if self.ignore_label is None else self.ignore_label
            labels, weights = weighting.without(ignored, labels, weights)
        wanted = labels if self.target is None else (labels - self.target.mean) / self.target.scale
        needs_logits = are_probabilities and self.loss is losses.cross_entropy
        scores = losses.as_logits(outputs) if needs_logits else outputs
        sums: Sums = {"loss": self._mean("loss", self.loss, scores, batch, wanted, weights)}
        if self.target is not None:
            outputs = self.target.mean + self.target.scale * trees.widen(outputs)
        outputs = jax.lax.stop_gradient(outputs)
        for name, metric in (self._defaults(outputs, labels, training) | self.metrics).items():
            title = f"metric {name!r}"
            if isinstance(metric, OfClasses):
                statistics = metric.statistics(outputs, labels, weights, are_probabilities)
                sums[name] = {metric.mark: statistics} if metric.mark else statistics
            elif isinstance(metric, Builtin):
                sums[name] = metric.statistics(outputs, labels, weights)
            elif isinstance(metric, Metric):
                statistics = self.checker.statistics(title, metric, outputs, labels, weights)
                statistics = jax.tree.map(_summable, trees.as_arrays(statistics))
                is_table = any(x.size > 2 for x in jax.tree.leaves(statistics))
                sums[name] = {UNCHECKED if is_table else _MEANS: statistics}
            elif metric is not None:
                sums[name] = self._mean(title, metric, outputs, batch, labels, weights)
        return sums | {"examples": batch["mask"].sum()}

    def values(self, total: Sums) -> dict[str, Any]:
        """Of the loss and each metric, from the arrays of JAX or NumPy."""
        known = ({"r2": builtin_metric("r2")} if self.is_regression else {}) | self.metrics

        def value(name: str) -> Any:
            metric = known.get(name)
            statistics = total[name]
            if not isinstance(metric, Metric):
                return regression.mean(statistics)
            if isinstance(statistics, Mapping):  # They are under their mark.
                (statistics,) = statistics.values()
            return metric.value(statistics)

        values = {name: value(name) for name in total if name != "examples"}
        if self.target is not None:
            values["loss"] = values["loss"] * self.target.scale * self.target.scale
        return values

    def _defaults(self, outputs: Tree, labels: Tree, training: bool) -> dict[str, Any]:
        if losses.classifies(outputs, labels):
            return {"accuracy": losses.accuracy}
        has_r2 = self.is_regression and not training and regression.fits(outputs, labels)
        return {"r2": builtin_metric("r2")} if has_r2 else {}

    def _mean(
        self, name: str, function: Function, outputs: Tree, batch: Batch, y: Tree, weights: Array
    ) -> Array:
        size, given = len(weights), batch.get("y")
        by_label = WEIGHT in batch and batch[WEIGHT].size > size
        if name == "loss" and self.class_weights is not None:
            weights = weights * weighting.of_classes(self.class_weights, outputs, y)
            by_label = weights.size > size
        if function is losses.cross_entropy or function is losses.accuracy:
            values = function(outputs, y)
        else:
            finely = by_label or y is not given
            values = self.checker.values(name, function, outputs, y, given, finely)
        is_fine = user_functions.is_for_each_label(values, y)
        if len(values) != size or (by_label and not is_fine):
            wanted = "label" if by_label else f"of the {size} examples"
            raise ValueError(
                f"The {name} must have a value for each {wanted} in a batch, but its shape is "
                f"{list(values.shape)}."
            )
        weights = weights.reshape(size, -1)
        weights = weights if is_fine else weights.max(axis=1, keepdims=True)
        values = values.astype(jnp.float32).reshape(*weights.shape, -1).mean(axis=2)
        weighted = jnp.where(weights == 0, 0, weights * values)
        return jnp.stack([weighted, weights]).mean(axis=2).sum(axis=1)


def _summable(x: Array) -> Array:
    is_whole = x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer)
    return x.astype(jnp.int32 if is_whole else jnp.float32)
