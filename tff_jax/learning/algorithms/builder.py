"""Joins a client, an aggregator and a server into `initialize` and `next`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language import placed
from tff_jax._language.bound import Bound
from tff_jax._language.computations import Computation
from tff_jax._language.decorators import federated_computation
from tff_jax._language.intrinsics import federated_value, federated_zip
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Batch, Optimizer, Params, Placed, Tree, TypeSpec
from tff_jax._support.origins import recorded
from tff_jax.aggregators._base import Aggregator, nested
from tff_jax.data._dataset import cohort_type
from tff_jax.learning.algorithms import local_training
from tff_jax.learning.algorithms.parts import Client, Server
from tff_jax.learning.algorithms.round import Memory, Phases, State
from tff_jax.learning.models.model import Model, Network, network_of
from tff_jax.learning.models.weighting import Balanced
from tff_jax.learning.models.weights import Weights, held_like
from tff_jax_executor import api
from tff_jax_proto import structs


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Two federated computations, which `train` runs, and which can be saved and run elsewhere.

    Make one with `build`, or with a named algorithm such as `fed_avg`.

    Attributes:
        initialize: Gives the first state, which has the `round` and the `weights`.
        next: One round, from `(state, cohort, memories)` to `(state, metrics, memories)`. A cohort
            comes from `FederatedData.cohort`. `memories` has what each of its clients last
            returned, or `None` for a new one, and may be left out.
        model: What it trains.
        aggregator: What combines the clients' updates.
        batch_size: That of the batches that it takes.
        metrics: The names of the loss and the model's metrics.
        memory: That of a client that has not taken part yet.
    """

    initialize: Computation
    next: Computation
    model: Model
    aggregator: Aggregator
    batch_size: int
    metrics: tuple[str, ...]
    memory: Memory


@recorded
def build(
    model: Model,
    batch: TypeSpec,
    client: Client,
    server: Server,
    *,
    aggregator: Aggregator | None = None,
    survey: Client | None = None,
    local_optimizer: Optimizer = None,
    seed: int = 0,
    unnoised_metrics: bool = False,
) -> Algorithm:
    """Makes an algorithm from a client, an aggregator and a server.

    In a round each client folds `client.step` over its batches and reports, the aggregator combines
    the updates, and `server.apply` takes the result. Keys, padding, model state, local layers,
    metrics and clients that aren't finite are taken care of.

    Args:
        model: What to train.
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

    Returns:
        The algorithm, for `train`.

    Example:
        A server that follows only the sign of the clients' mean update:

        >>> import jax
        >>> from tff_jax import data, learning
        >>> def apply(params, state, totals):
        ...     signs = jax.tree.map(jax.numpy.sign, totals.update)
        ...     return jax.tree.map(lambda w, sign: w - 0.01 * sign, params, signs), state
        >>> task = data.load("synthetic")
        >>> model = learning.builtin_model("linear", task)
        >>> client, server = learning.optimizer_client(0.01), learning.Server(lambda _: (), apply)
        >>> algorithm = learning.build(model, task.train.batch_type(10), client, server)
        >>> rows = learning.train(algorithm, task.train, 5, progress=False).metrics
        >>> rows[-1]["train_loss"] < rows[0]["train_loss"]
        True
    """
    network = network_of(model)
    if network.shared.params is None:
        raise ValueError("Every parameter of the model is frozen or local, so none can be trained.")
    if local_optimizer is None and network.local.params is not None:
        raise ValueError("The model has local parameters. Pass local_optimizer= to train them.")
    aggregator, batch = nested(aggregator, "aggregator="), local_training.batch_type(batch)
    seed, sums = checks.seed(seed), local_training.zero_sums(network, batch, True)
    names = tuple(name for name in sums if name != "examples")
    is_silent = bool(aggregator.privacy) and not unnoised_metrics
    if is_silent:
        network = network.without_metrics()
        sums = {name: sums[name] for name in ("loss", "examples")}
    trainer = local_training.Trainer(network, client, local_optimizer, sums)
    phases = Phases(trainer, aggregator, server, survey, is_silent)
    report = phases.report_shapes()
    if aggregator.privacy:
        _refuse_leaks(network, report.averaged, survey)

    def zero_update() -> Tree:
        return jax.tree.map(jnp.zeros_like, report.update)

    def start(params: Params) -> State:
        own, other = jax.random.split(jax.random.PRNGKey(np.uint32(seed)))
        states = server.init(params), aggregator.init(zero_update(), other)
        return State(jnp.int32(0), Weights(), *states, own)

    def first_state(weights: Placed) -> Placed:
        rest = placed.apply(start, weights.params)
        return federated_zip(State(rest.round, weights, rest.server, rest.aggregator, rest.key))

    memories = client.memory(network.shared.params), aggregator.memory(zero_update())
    memory = Memory(network.local, *jax.device_get(trees.as_arrays(memories)))
    with jax.enable_x64(False):  # The state has no 64-bit type that the weights lack.
        at_server = fl.FederatedType(api.infer_type(network.shared), fl.SERVER)
        initialize = Bound(federated_computation(first_state, at_server), network.shared)
    given = [fl.FederatedType(t, fl.CLIENTS) for t in (cohort_type(batch), api.infer_type(memory))]
    next = federated_computation(phases.next, initialize.type_signature.result, *given)
    size = structs.leaf_types(batch)[0].shape[0]
    next = _Next(next, memory, aggregator, network)
    return Algorithm(initialize, next, model, aggregator, size, names, memory)


def _refuse_leaks(network: Network, averaged: Tree, survey: Client | None) -> None:
    if isinstance(network.objective.class_weights, Balanced):
        raise ValueError(
            "Balanced class weights are counted from all clients' labels without noise, which "
            "would void the privacy guarantee. Give weights that are public."
        )
    if network.moving(network.shared.state) is not None:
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

    def __init__(
        self, traced: Computation, memory: Memory, aggregator: Aggregator, network: Network
    ) -> None:
        super().__init__(traced.to_proto(), traced.type_signature)
        self._memory, self._capacity, self._network = memory, aggregator.capacity, network

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Computation, Any]:
        return self, self._complete(*args, **kwargs)

    def _complete(self, state: State, cohort: Any, memories: Any = None) -> tuple[Any, ...]:
        if isinstance(cohort, fl.Value):
            if memories is None:
                memories = federated_value(self._memory, fl.CLIENTS)
            return state, cohort, memories
        if isinstance(state, State) and isinstance(state.weights, Weights):
            state = state._replace(weights=held_like(self._network.shared, state.weights))
        if not isinstance(cohort, api.ClientArray):
            cohort = [_as_client(index, client) for index, client in enumerate(cohort)]
        if self._capacity is not None and len(cohort) > self._capacity:
            raise ValueError(
                f"The cohort has {len(cohort)} clients, and the aggregator has a capacity of "
                f"{self._capacity}. Raise its capacity, or sample fewer clients."
            )
        member = self.type_signature.parameter[2].member
        if memories is None and not structs.leaf_types(member):
            memories = api.client_array(member, len(cohort), [])
        elif not isinstance(memories, api.ClientArray):
            given = [None] * len(cohort) if memories is None else memories
            memories = [self._memory if memory is None else memory for memory in given]
        return state, cohort, memories


def _as_client(index: int, client: Any) -> Any:
    if isinstance(client, Mapping):
        return client

    def size(batch: Batch) -> int:
        has_mask = isinstance(batch, Mapping) and "mask" in batch
        return (batch["mask"] != 0).sum() if has_mask else len(jax.tree.leaves(batch)[0])

    batches = [dict(zip("xy", batch)) if type(batch) is tuple else batch for batch in client]
    return {"batches": batches, "index": index, "size": sum(map(size, batches))}
