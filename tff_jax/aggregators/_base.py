"""What an aggregator is, and the simplest one."""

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


Privacy = Mechanism


@dataclasses.dataclass(frozen=True)
class Aggregator:
    """Turns clients' values into one at the server.

    Give it to an algorithm as `aggregator=`, or call it inside a federated computation.

    Attributes:
        next: From the state and the `Contributions`, an `Aggregated`. It uses intrinsics.
        init: From a zero value and a random key, the first state, in JAX. By default there is none.
        memory: From a zero value, a new client's memory, in JAX. By default there is none.
        capacity: The largest cohort that it takes.
        privacy: The mechanism that a private one is, for accounting.
        averages: Whether its result is on the scale of one client's value, and not a total.
        encoded_bytes: From the shapes of a client's value, the bytes that it sends, if it is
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
            seed: Of the aggregator's rounding.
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
    """`result` in the dtypes of the clients' values, except that integers stay floats."""

    def cast(x: jax.Array, like: jax.Array) -> jax.Array:
        return x.astype(like.dtype) if api.is_inexact(like) else x

    return jax.tree.map(cast, result, zeros(clients.values.type_signature))


def of_process(process: AggregationProcess) -> Aggregator:
    """Wraps one of TFF's aggregation processes as an aggregator."""
    _, value_type, *others = (each.member for each in process.next.type_signature.parameter)
    measured = jax.tree.leaves_with_path(zeros(process.next.type_signature.result[2]))
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in measured]

    def next(state: Placed, clients: Contributions) -> Aggregated:
        try:
            weights = (
                [apply(lambda x: x.astype(others[0].dtype), clients.weights)] if others else []
            )
            state, result, measurements = process.next(state, clients.values, *weights)
        except TypeError as error:
            raise TypeError(
                f"The AggregationProcess is for values of {value_type}, and is given "
                f"{clients.values.type_signature.member}. Make it for those, with a scalar weight "
                "or none."
            ) from error
        like = clients.values.type_signature.member  # Its containers may be others.
        result = federated_map(jax_computation(lambda x: x, like), result)
        metrics = zip(names, apply(lambda x: tuple(jax.tree.leaves(x)), measurements))
        return Aggregated(
            result, state, {name or "measurements": x for name, x in metrics}, clients.memories
        )

    return Aggregator(next, lambda zero, key: process.initialize())
