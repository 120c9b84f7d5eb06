"""A metric as statistics that add up, and the metrics that have a name."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from tff_jax._support import checks
from tff_jax._support.aliases import Tree
from tff_jax.learning.models.objectives import classification, regression
from tff_jax_proto.sites.statistics import CELLS, GROUPS, RANKS, UNCHECKED

Function = Callable[[Tree, Tree], jax.Array]  # From outputs and labels, a value for each example.


class Metric(NamedTuple):
    """A metric that is not a mean over examples, as two JAX functions.

    Attributes:
        statistics: From a batch's outputs, labels and weights, any pytree of sums over its
            examples. They are added up over batches and clients. The weights have the labels'
            shape, and are 0 for padding and for labels that don't count.
        value: From the total of those sums, the number or the array to report.

    Example:
        The mean error relative to the mean label:

        >>> from tff_jax import learning
        >>> def sums(outputs, labels, weights):
        ...     return (weights * abs(outputs - labels)).sum(), (weights * labels).sum()
        >>> relative = learning.Metric(sums, lambda total: total[0] / total[1])
        >>> model = learning.from_jax(lambda w, x: w * x, 2.0, loss=lambda o, y: (o - y) ** 2)
        >>> learning.evaluate(model, None, ([1.0, 2.0], [3.0, 5.0]), metrics={"error": relative})
        {'error': 0.25, 'loss': 1.0, 'examples': 2}
    """

    statistics: Callable[[Tree, Tree, jax.Array], Tree]
    value: Callable[[Tree], ArrayLike]


class Builtin(Metric):
    """One that checks its own shapes, and is known to add up."""


class OfClasses(Builtin):
    """A classifier's, whose statistics are also told whether the outputs are probabilities."""

    statistics: Callable[..., Tree]
    # How a real site is to protect the statistics, if they are more than the two sums of a mean.
    mark: str | None = None


Given = str | Iterable[str] | Mapping[str, Metric | Function | str | None] | None

_AVERAGED = ["precision", "recall", "f1"]
_RANKING = ["roc_auc", "average_precision"]
_OTHERS = "accuracy balanced_accuracy top_K_accuracy confusion_matrix rmse mae r2 perplexity"
_TAKEN = ["round", "clients", "examples", "rejected", "skipped", "loss", "per_client"]


def builtin_metric(name: str, *, probabilities: bool = False, bins: int | None = None) -> Metric:
    """One of the metrics that `metrics=` takes by name, with other options than the defaults.

    Each is scikit-learn's over all examples together. A classifier's outputs are a logit for each
    class, or for two classes one logit, which is positive for class 1.

    Args:
        name: "accuracy", "balanced_accuracy", "top_5_accuracy" with any number, "precision",
            "recall", "f1", "roc_auc", "average_precision", "confusion_matrix", "perplexity",
            "rmse", "mae" or "r2". Precision, recall and F1 are of class 1 if there are two, and
            else the mean over classes; "f1_macro", "f1_micro" and "f1_weighted" choose that.
        probabilities: The classifier gives probabilities, and not logits. That needs no saying
            if it ends in a sigmoid or a softmax.
        bins: Of the histogram of scores behind "roc_auc" and "average_precision". By default
            65,536 for two classes, and for more 131,072 among them but at least 2,048 each.

    Returns:
        The metric.

    Example:
        >>> from tff_jax import learning
        >>> recall = learning.builtin_metric("recall", probabilities=True)
        >>> model = learning.from_jax(lambda w, x: w * x, 1.0, loss=lambda p, y: (p - y) ** 2)
        >>> learning.evaluate(model, None, ([0.25, 0.75], [1, 1]), metrics={"recall": recall})
        {'loss': 0.3125, 'recall': 0.5, 'examples': 2}
    """
    bins = None if bins is None else checks.integer("bins", bins, 2, 2**22)
    return _builtin(canonical(name), probabilities, bins)


@functools.cache  # So that equal choices share their compiled programs.
def _builtin(name: str, is_told: bool, bins: int | None) -> Metric:
    def of_classes(statistics: Any, value: Any, mark: str | None = None, **options: Any) -> Metric:
        def of_batch(
            outputs: Tree, y: Tree, weights: jax.Array, probabilities: bool = False
        ) -> Tree:
            scored = classification.scored(name, outputs, y, weights, probabilities or is_told)
            return statistics(scored, **options)

        metric = OfClasses(of_batch, value)
        metric.mark = mark
        return metric

    kind, _, average = name.partition("_")
    if kind in _AVERAGED and average in ("", "macro", "micro", "weighted"):
        value = functools.partial(classification.averaged, kind, average)
        return of_classes(classification.counts, value, GROUPS)
    if name in _RANKING:
        mark = RANKS if name == "roc_auc" else UNCHECKED
        return of_classes(classification.histogram, getattr(classification, name), mark, bins=bins)
    if top := re.fullmatch(r"top_([1-9]\d{0,8})_accuracy", name):
        return of_classes(classification.in_top, regression.mean, k=int(top[1]))
    if name == "accuracy":
        return of_classes(classification.hits, regression.mean)
    if name == "balanced_accuracy":
        return of_classes(classification.hits_by_class, classification.balanced_accuracy, GROUPS)
    if name == "confusion_matrix":
        return of_classes(classification.confusion, lambda total: total, CELLS)
    if name == "perplexity":
        return of_classes(classification.surprise, classification.perplexity)
    if name in regression.METRICS:
        statistics, final = regression.METRICS[name]
        return Builtin(lambda *batch: statistics(*regression.columns(name, *batch)), final)
    known = ", ".join([*_AVERAGED, *_RANKING, *_OTHERS.split()])
    raise checks.Unsuitable(f"There is no metric {name!r}. The built-in ones are {known}.")


def canonical(name: str) -> str:
    """However it is spelled: `ROC-AUC`, `auc`, `top-5`."""
    plain = re.sub(r"[-\s]+", "_", str(name).strip().lower())
    plain = re.sub(r"^top_?(\d+)(_accuracy)?$", r"top_\1_accuracy", plain)
    return "roc_auc" if plain == "auc" else plain


def by_name(given: Given) -> dict[str, Metric | Function | None]:
    """What `metrics=` takes, checked."""
    if not isinstance(given, Mapping):
        names = [given] if isinstance(given, str) else list(given or ())
        if not all(isinstance(name, str) for name in names):
            raise TypeError("Give your own metrics their names: metrics={'name': metric}.")
        given = {canonical(name): name for name in names}
    for name, metric in given.items():
        if name in _TAKEN or not isinstance(name, str):
            raise ValueError(f"A metric can't be named {name!r}. Choose another name.")
        if not (callable(metric) or isinstance(metric, Metric | str | None)):
            raise TypeError(
                f"The metric {name!r} must be a function, a learning.Metric or a built-in one's "
                f"name, got a {type(metric).__name__}."
            )
    return {name: builtin_metric(x) if isinstance(x, str) else x for name, x in given.items()}
