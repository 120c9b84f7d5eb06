"""The weighted mean, which is the aggregator wherever none is given."""

import dataclasses

from tff_jax._language.templates import AggregationProcess
from tff_jax._support.origins import recorded
from tff_jax.aggregators._base import Aggregator, divided, of_process, sum
from tff_jax.aggregators._pipeline import Pipeline


@recorded
def mean(total: Aggregator | None = None) -> Aggregator:
    """The weighted mean: `sum(weight * value) / sum(weight)`, or zero if there is no weight.

    Args:
        total: Does the summing, such as `secure_sum(bound)`. By default, `sum()`. One that
            averages already, as `clipping(norm)` does, is not divided again.

    Returns:
        The aggregator, which algorithms use by default.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.mean()
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 2, 6]))
        3.0
    """
    inner = nested(total or sum(), "mean")
    if inner.privacy:
        raise ValueError(
            "A private aggregator gives a mean already, and dividing it by the clients' true "
            "weight would void its guarantee. Use it without mean()."
        )
    if inner.averages:
        return inner
    if isinstance(inner.next, Pipeline):  # Only its last step divides, so the order of steps holds.
        pipeline = dataclasses.replace(inner.next, combiner=divided(inner.next.combiner))
        return dataclasses.replace(inner, next=pipeline, averages=True)
    return divided(inner)


def nested(inner: Aggregator | None, name: str) -> Aggregator:
    """Returns the aggregator that the wrapper `name` hands its values to: by default, the mean."""
    if isinstance(inner, AggregationProcess):
        return of_process(inner)
    if not isinstance(inner, Aggregator | None):
        raise TypeError(f"{name} takes an aggregator, such as aggregators.mean(), got {inner!r}.")
    return inner or mean()
