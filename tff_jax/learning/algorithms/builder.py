"""Joins a client, an aggregator and a server into `initialize` and `next`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language.computations import Computation
from tff_jax._language.decorators import federated_computation
from tff_jax._language.intrinsics import federated_value
from tff_jax._support import checks, trees
from tff_jax.aggregators._base import Aggregator, nested
from tff_jax.data._dataset import cohort_type
from tff_jax.learning.algorithms import local_training
from tff_jax.learning.algorithms.initialize import Initialize
from tff_jax.learning.algorithms.parts import Client, Optimizer, Server
from tff_jax.learning.algorithms.round import Memory, Parts, State
from tff_jax.learning.models.model import Model, Weights
from tff_jax_executor import api
from tff_jax_proto import structs


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Two federated computations, which can be saved and run elsewhere."""

    initialize: Computation  # Gives the first state.
    next: Computation  # From (state, cohort, memories) to (state, metrics, memories).
    model: Model
    aggregator: Aggregator
    batch_size: int
    metrics: tuple[str, ...]  # The names of the loss and the model's metrics.
    memory: Memory  # That of a client that has not taken part yet.


def build(
    model: Model,
    batch: Any,
    client: Client,
    server: Server,
    *,
    aggregator: Aggregator | None = None,
    survey: Client | None = None,
    local_optimizer: Optimizer = None,
    seed: int = 0,
    unnoised_metrics: bool = False,
) -> Algorithm:
    """Makes an algorithm from its parts.

    Args:
        model: The model.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client: What each client does.
        server: What the server shares, and does with the aggregate.
        aggregator: Combines the updates. By default, the weighted mean.
        survey: A pass over the clients' data before `client`'s. Both `client` and `server` get
            the weighted mean of its updates.
        local_optimizer: Trains the model's local parameters, if it has any.
        seed: Of dropout, and of the aggregator's noise.
        unnoised_metrics: Release the clients' metrics though the aggregator is private. The
            guarantee does not cover them.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a Model, got a {type(model).__name__}. Wrap it with learning.from_jax, "
            "from_flax, from_equinox or from_torch."
        )
    if model._shared.params is None:
        raise ValueError("Every parameter of the model is frozen or local, so none can be trained.")
    if local_optimizer is None and model._local.params is not None:
        raise ValueError("The model has local parameters. Pass local_optimizer= to train them.")
    aggregator, batch = nested(aggregator, "aggregator="), local_training.batch_type(batch)
    seed, sums = checks.seed(seed), local_training.zero_sums(model, batch)
    parts = Parts(
        model, client, aggregator, server, survey, local_optimizer, sums, unnoised_metrics
    )
    report = parts.report_shapes()
    if aggregator.privacy:
        _refuse_leaks(model, report.averaged, survey)

    def zero_update() -> Any:
        return jax.tree.map(jnp.zeros_like, report.update)

    def first_state(weights: Weights) -> State:
        own, other = jax.random.split(jax.random.PRNGKey(np.uint32(seed)))
        states = server.init(weights.params), aggregator.init(zero_update(), other)
        return State(jnp.int32(0), weights, *states, own)

    memories = client.memory(model._shared.params), aggregator.memory(zero_update())
    memory = Memory(model._local, *jax.device_get(trees.as_arrays(memories)))
    initialize = Initialize(first_state, model._shared)
    next = federated_computation(
        parts.next,
        initialize.type_signature.result,
        fl.FederatedType(cohort_type(batch), fl.CLIENTS),
        fl.FederatedType(api.infer_type(memory), fl.CLIENTS),
    )
    size = structs.leaf_types(batch)[0].shape[0]
    names = tuple(name for name in sums if name != "examples")
    next = _Next(next, memory, aggregator)
    return Algorithm(initialize, next, model, aggregator, size, names, memory)


def _refuse_leaks(model: Model, averaged: Any, survey: Client | None) -> None:
    if model._shared.state is not None:
        raise ValueError(
            "The model's state, such as batch statistics, would be averaged without noise and void "
            "the privacy guarantee. Give the model local_state=True, or use group norm."
        )
    if jax.tree.leaves(averaged) or survey:
        raise ValueError(
            "This algorithm sends the server more than the update, without noise, which would void "
            "the privacy guarantee. Use one that doesn't, such as FedAvg, FedProx or FedAdam."
        )


class _Next(Computation):
    """From Python, `memories` may be left out, or have `None` for a new client. A client of the
    cohort may be a plain list of batches, which is then numbered by its place."""

    def __init__(self, traced: Computation, memory: Memory, aggregator: Aggregator) -> None:
        super().__init__(traced.to_proto(), traced.type_signature)
        self._memory, self._capacity = memory, aggregator.capacity

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Computation, Any]:
        return self, self._complete(*args, **kwargs)

    def _complete(self, state: Any, cohort: Any, memories: Any = None) -> tuple[Any, ...]:
        if isinstance(cohort, fl.Value):
            if memories is None:
                memories = federated_value(self._memory, fl.CLIENTS)
            return state, cohort, memories
        if not isinstance(cohort, api.ClientArray):
            cohort = [_as_client(index, client) for index, client in enumerate(cohort)]
        if self._capacity is not None and len(cohort) > self._capacity:
            raise ValueError(
                f"The cohort has {len(cohort)} clients, and the aggregator has a capacity of "
                f"{self._capacity}. Raise its capacity, or sample fewer clients."
            )
        member = self.type_signature.parameter[2].member
        if memories is None and not structs.leaf_types(member):
            memories = api.client_array(api.Clients(member, len(cohort), []))
        elif not isinstance(memories, api.ClientArray):
            given = [None] * len(cohort) if memories is None else memories
            memories = [self._memory if memory is None else memory for memory in given]
        return state, cohort, memories


def _as_client(index: int, client: Any) -> Any:
    if isinstance(client, Mapping):
        return client

    def size(batch: Any) -> Any:
        has_mask = isinstance(batch, Mapping) and "mask" in batch
        return (batch["mask"] != 0).sum() if has_mask else len(jax.tree.leaves(batch)[0])

    batches = [dict(zip("xy", batch)) if type(batch) is tuple else batch for batch in client]
    return {"batches": batches, "index": index, "size": sum(map(size, batches))}
