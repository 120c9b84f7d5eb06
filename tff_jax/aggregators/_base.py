"""What an aggregator is, and the simplest one: the weighted sum."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language.intrinsics import (
    federated_eval,
    federated_map,
    federated_sum,
    federated_value,
)
from tff_jax._language.placed import apply, zeros
from tff_jax._language.templates import AggregationProcess
from tff_jax._language.tracing.decorators import jax_computation
from tff_jax._language.values import to_value
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Placed, Tree, TypeSpec
from tff_jax._support.origins import recorded
from tff_jax.aggregators._privacy import keys
from tff_jax.aggregators._privacy.mechanism import Mechanism
from tff_jax_executor import api


class Contributions(NamedTuple):
    """What an aggregator's `next` gets. Each field is a value at the clients.

    Attributes:
        values: What to combine: any struct of tensors.
        weights: Scalars. A client of weight zero must take no part.
        ids: Integers that tell the clients apart, for their random keys; or `None`.
        memories: What each client kept for this aggregator; or `None`.
    """

    values: Placed
    weights: Placed
    ids: Placed
    memories: Placed


class Aggregated(NamedTuple):
    """What an aggregator gives.

    Attributes:
        value: At the server, shaped like one client's.
        state: At the server, for the next call.
        metrics: Scalars at the server, by name. A run logs them.
        memories: At the clients, for each one's next call.
    """

    value: Placed
    state: Placed
    metrics: dict[str, Placed]
    memories: Placed


@dataclasses.dataclass(frozen=True)
class Aggregator:
    """Turns clients' values into one at the server.

    Give it to an algorithm as `aggregator=`, or call it inside a federated computation.

    Attributes:
        next: Takes the state and the `Contributions`, and gives an `Aggregated`. It is traced as
            part of a federated computation, so it uses intrinsics.
        init: A JAX function that makes the first state from a zero value and a random key. By
            default there is no state.
        memory: A JAX function that makes a new client's memory, its state between rounds, from a
            zero value. By default clients keep nothing.
        capacity: The largest cohort that it takes.
        privacy: The mechanism of a private aggregator, with its `noise_multiplier`; or `None`.
        averages: Whether its result is on the scale of one client's value, and not a total.
        encoded_bytes: Gives the bytes that a client sends from the shapes of its value, if that is
            compressed. A run logs them.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> def largest(state, clients):
        ...     value = tff.federated_max(clients.values)
        ...     return tff.aggregators.Aggregated(value, state, {}, clients.memories)
        >>> aggregator = tff.aggregators.Aggregator(largest)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 5, 3]))
        5.0
    """

    next: Callable[[Placed, Contributions], Aggregated]
    init: Callable[[Tree, jax.Array], Tree] = trees.empty
    memory: Callable[[Tree], Tree] = trees.empty
    capacity: int | None = None
    privacy: Mechanism | None = None
    averages: bool = False
    encoded_bytes: Callable[[Tree], int] | None = None

    def initialize(
        self, value_type: TypeSpec, seed: int = 0, *, noise_seed: int | None = None
    ) -> Placed:
        """Makes the first state. Call it inside a federated computation.

        Args:
            value_type: The type of one client's value.
            seed: Fixes the aggregator's random choices, such as its rounding.
            noise_seed: Makes a private aggregator's noise repeatable, and so no secret. By default
                each call gets the noise's key from the operating system.

        Returns:
            The state, at the server.
        """
        zero = zeros(api.to_type(value_type))
        seed = checks.seed(seed)
        if not self.privacy:
            first = jax_computation(lambda: self.init(zero, jax.random.PRNGKey(np.uint32(seed))))
            return federated_eval(first, fl.SERVER)

        placed_seed = federated_value(np.uint32(seed), fl.SERVER)
        key = apply(lambda seed: jax.random.PRNGKey(seed), placed_seed)
        if noise_seed is None:
            key = keys.secret_like(key)
        else:
            key = keys.seeded(key, keys.checked_seed(noise_seed))
        return apply(lambda key: self.init(zero, key), key)

    def __call__(
        self,
        state: Placed,
        values: Placed,
        weights: Placed = None,
        ids: Placed = None,
        memories: Placed = None,
    ) -> Aggregated:
        """Gives an `Aggregated`. The arguments after `state` are as in `Contributions`."""
        if weights is None:
            weights = federated_value(np.int32(1), fl.CLIENTS)
        values = fl.framework.ensure_federated_value(to_value(values), fl.CLIENTS)
        return self.next(state, Contributions(values, weights, ids, memories))


@recorded
def sum() -> Aggregator:
    """The weighted sum: `sum(weight * value)`.

    A client of weight zero adds nothing, even NaN. Half precision is summed as float32.

    Returns:
        The aggregator.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.sum()
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 2, 6]))
        9.0
    """

    def weigh(value: Tree, weight: jax.Array) -> Tree:
        value = jax.tree.map(api.widen, trees.keep(weight != 0, value))
        return jax.tree.map(lambda x: x * weight, value)

    def next(state: Placed, clients: Contributions) -> Aggregated:
        total = federated_sum(apply(weigh, clients.values, clients.weights))
        return Aggregated(total, state, {}, clients.memories)

    return Aggregator(next)


def divided(inner: Aggregator) -> Aggregator:
    """Turns an aggregator that sums into one that divides by the total weight."""

    def next(state: Placed, clients: Contributions) -> Aggregated:
        def divide(value: Tree, weight: jax.Array) -> Tree:
            divisor = jnp.where(weight == 0, 1, weight)
            return restore_floats(jax.tree.map(lambda x: x / divisor, value), clients)

        result = inner.next(state, clients)
        return result._replace(value=apply(divide, result.value, federated_sum(clients.weights)))

    return dataclasses.replace(inner, next=next, averages=True)


def restore_floats(result: Tree, clients: Contributions) -> Tree:
    """Casts `result` back to the float dtypes of the clients' values. It makes no integers."""

    def cast(x: jax.Array, like: jax.Array) -> jax.Array:
        return x.astype(like.dtype) if api.is_inexact(like) else x

    return jax.tree.map(cast, result, zeros(clients.values.type_signature))


def of_process(process: AggregationProcess) -> Aggregator:
    """Wraps one of TFF's aggregation processes as an aggregator."""
    signature = process.next.type_signature
    # Its `next` takes a state, a value and perhaps a weight, and gives measurements third.
    _, value_type, *weight_types = (each.member for each in signature.parameter)
    metric_names = [
        jax.tree_util.keystr(path, simple=True, separator="/") or "measurements"
        for path, _ in jax.tree.leaves_with_path(zeros(signature.result[2]))
    ]

    def next(state: Placed, clients: Contributions) -> Aggregated:
        given_type = clients.values.type_signature.member
        try:
            arguments = [state, clients.values]
            if weight_types:
                arguments.append(apply(lambda x: x.astype(weight_types[0].dtype), clients.weights))
            state, result, measurements = process.next(*arguments)
        except TypeError as error:
            raise TypeError(
                f"The AggregationProcess is for values of {value_type}, and is given {given_type}. "
                "Make it for those, with a scalar weight or none."
            ) from error
        # The process may use other containers, so this puts the result in those of the values.
        result = federated_map(jax_computation(lambda x: x, given_type), result)
        metrics = apply(lambda x: tuple(jax.tree.leaves(x)), measurements)
        return Aggregated(result, state, dict(zip(metric_names, metrics)), clients.memories)

    return Aggregator(next, lambda zero, key: process.initialize())
