"""What an aggregator is, and the two simplest."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language import tracer
from tff_jax._language.decorators import jax_computation
from tff_jax._language.intrinsics import federated_eval, federated_sum, federated_value
from tff_jax._language.placed import apply
from tff_jax._language.values import to_value
from tff_jax._support import checks, trees
from tff_jax._support.trees import Tree
from tff_jax_executor import api
from tff_jax_proto import structs


class Contributions(NamedTuple):
    """What an aggregator gets. Each field is a value at the clients."""

    values: Any
    weights: Any  # A client of weight zero takes no part.
    ids: Any  # Integers that tell the clients apart, for their random keys; or `None`.
    memories: Any  # What each client kept for this aggregator; or `None`.


class Aggregated(NamedTuple):
    """What an aggregator gives. All but the memories are at the server."""

    value: Any
    state: Any
    metrics: dict[str, Any]
    memories: Any


@dataclasses.dataclass(frozen=True)
class Privacy:
    """The mechanism that an aggregator is, for accounting."""

    noise_multiplier: float
    clients_per_round: float
    tree: bool = False
    restart_every: int | None = None


@dataclasses.dataclass(frozen=True)
class Aggregator:
    """Turns clients' values into one at the server. Call it inside a federated computation."""

    next: Callable[[Any, Contributions], Aggregated]  # Written with intrinsics.
    init: Callable[[Tree, jax.Array], Tree] = trees.empty  # From a zero value and a key, the state.
    memory: Callable[[Tree], Tree] = trees.empty  # From a zero value, a new client's memory.
    capacity: int | None = None  # The largest cohort that it takes.
    privacy: Privacy | None = None

    def initialize(self, value_type: Any, seed: int = 0) -> fl.Value:
        """The first state, at the server, for client values of `value_type`."""
        zero, seed = zeros(api.to_type(value_type)), checks.seed(seed)
        first = jax_computation(lambda: self.init(zero, jax.random.PRNGKey(np.uint32(seed))))
        return federated_eval(first, fl.SERVER)

    def __call__(
        self, state: Any, values: Any, weights: Any = None, ids: Any = None, memories: Any = None
    ) -> Aggregated:
        if weights is None:
            weights = federated_value(np.int32(1), fl.CLIENTS)
        values = fl.framework.ensure_federated_value(to_value(values), fl.CLIENTS)
        return self.next(state, Contributions(values, weights, ids, memories))


def zeros(type_spec: fl.Type) -> Tree:
    """A zero of `type_spec`, in its Python containers."""
    member = structs.member(type_spec)
    return tracer.build(member, list(map(api.zeros, structs.leaf_types(member))))


def sum() -> Aggregator:
    """The sum of the values, each times its weight. Half precision is summed as float32."""

    def weigh(value: Tree, weight: Any) -> Tree:
        value = jax.tree.map(api.widen, trees.keep(weight != 0, value))
        return jax.tree.map(lambda x: x * weight, value)

    def next(state: Any, clients: Contributions) -> Aggregated:
        total = federated_sum(apply(weigh, clients.values, clients.weights))
        return Aggregated(total, state, {}, clients.memories)

    return Aggregator(next)


def mean(total: Aggregator | None = None) -> Aggregator:
    """The weighted mean, which is zero if there is no weight. `total` does the summing."""
    inner = nested(total or sum(), "mean")
    if inner.privacy:
        raise ValueError(
            "A private aggregator gives a mean already, and dividing it by the clients' true "
            "weight would void its guarantee. Use it without mean()."
        )

    def next(state: Any, clients: Contributions) -> Aggregated:
        def divide(value: Tree, weight: Any) -> Tree:
            divisor = jnp.where(weight == 0, 1, weight)
            return restore_floats(jax.tree.map(lambda x: x / divisor, value), clients)

        result = inner.next(state, clients)
        return result._replace(value=apply(divide, result.value, federated_sum(clients.weights)))

    return dataclasses.replace(inner, next=next)


def restore_floats(result: Tree, clients: Contributions) -> Tree:
    """`result` in the dtypes of the clients' values, except that integers stay floats."""

    def cast(x: Any, like: Any) -> Any:
        return x.astype(like.dtype) if api.is_inexact(like) else x

    return jax.tree.map(cast, result, zeros(clients.values.type_signature))


def nested(inner: Any, name: str) -> Aggregator:
    """The aggregator that `name` hands its values to."""
    if not isinstance(inner, Aggregator | None):
        raise TypeError(f"{name} takes an aggregator, such as aggregators.mean(), got {inner!r}.")
    return inner or mean()


def with_metrics(result: Aggregated, **metrics: Any) -> Aggregated:
    """Adds an outer aggregator's metrics. A name that is taken gets the prefix `outer_`."""
    merged = dict(result.metrics)
    for name, value in metrics.items():
        while name in merged:
            name = f"outer_{name}"
        merged[name] = value
    return result._replace(metrics=merged)
