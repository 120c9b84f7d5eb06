"""One round of any algorithm, in five phases: prepare, train, report, aggregate and apply.

`Phases.next` places them, with intrinsics. Prepare, report and apply are plain JAX functions.
"""

import functools
from typing import NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
from jax import Array

from tff_jax._language import placed
from tff_jax._language.intrinsics import federated_sum, federated_value, federated_zip
from tff_jax._support import trees
from tff_jax._support.aliases import ModelState, Params, Placed, ServerState, Sums, Tree
from tff_jax.aggregators import Aggregator, mean
from tff_jax.learning.algorithms.local_training import Context, Trainer, Work
from tff_jax.learning.algorithms.parts import Client, Inputs, Report, Server, Totals
from tff_jax.learning.models.weights import Weights, updated
from tff_jax_executor import api


class State(NamedTuple):
    """All that the server keeps between rounds. Checkpoints store it in this order."""

    round: Array
    weights: Weights
    server: ServerState
    aggregator: Tree
    key: Array  # Raw, so that the state is plain arrays.


class Memory(NamedTuple):
    """All that a client keeps between rounds. Checkpoints store it in this order."""

    weights: Weights
    client: Tree
    aggregator: Tree


class Round(NamedTuple):
    state: State
    metrics: dict[str, Array]
    memories: list[Memory]


class _Broadcast(NamedTuple):
    round: Placed
    weights: Placed
    key: Placed
    shared: Placed
    survey: Placed


class _Tally(NamedTuple):
    """What is simply summed over the clients."""

    weight: Array
    averaged: Tree  # This and the model's state are times the weight.
    state: ModelState
    sums: Sums
    counts: dict[str, Array]


class _Outcome(NamedTuple):
    """What a client sends, and then what it keeps."""

    update: Tree
    weight: Array
    tally: _Tally
    local: Weights
    memory: Tree


class _Learned(NamedTuple):
    """The parts of the state that the server's step changes."""

    params: Params
    statistics: ModelState
    server: ServerState


class Phases(NamedTuple):
    trainer: Trainer
    aggregator: Aggregator
    server: Server
    survey: Client | None
    is_silent: bool  # Whether clients send nothing but their update, as in a private round.

    def next(self, state: Placed, cohort: Placed, memories: Placed) -> Round:
        round, weights = state.round, state.weights
        shared = placed.apply(self.server.share, state.server)
        broadcast = _Broadcast(round, weights, state.key, shared, federated_value((), fl.SERVER))
        if self.survey:
            found = self._at_clients(self.survey, broadcast, cohort, memories)
            broadcast = broadcast._replace(survey=mean()(None, found.update, found.weight).value)

        # Prepare, train and report.
        outcomes = self._at_clients(self.trainer.client, broadcast, cohort, memories)

        # Aggregate.
        aggregated = self.aggregator(
            state.aggregator, outcomes.update, outcomes.weight, cohort["index"], memories.aggregator
        )
        tally = federated_value((), fl.SERVER) if self.is_silent else federated_sum(outcomes.tally)

        # Apply.
        old = federated_zip(_Learned(weights.params, weights.state, state.server))
        round, (params, statistics, server), metrics = placed.apply(
            self._apply, old, round, aggregated.value, tally, broadcast.survey
        )
        weights = Weights(params, weights.frozen, statistics)
        released = {name: metrics[name] for name in metrics.type_signature.member.fields()}
        return Round(
            federated_zip(State(round, weights, server, aggregated.state, state.key)),
            federated_zip(released | aggregated.metrics),
            federated_zip(Memory(outcomes.local, outcomes.memory, aggregated.memories)),
        )

    def _at_clients(
        self, client: Client, broadcast: _Broadcast, cohort: Placed, memories: Placed
    ) -> Placed:
        """Each client's `_Outcome`."""
        server, trainer = federated_zip(broadcast), self.trainer._replace(client=client)
        contexts = placed.apply(self._prepare, cohort["index"], cohort["size"], memories, server)
        work = trainer.train(cohort["batches"], contexts)
        return placed.apply(functools.partial(self._report, client), contexts, work)

    def _prepare(self, index: Array, size: Array, memory: Memory, server: _Broadcast) -> Context:
        round, weights, key, shared, survey = server
        key = jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(key), round), index)
        inputs = Inputs(weights.params, shared, survey, memory.client, round, size, key)
        return Context(inputs, weights._replace(params=None), memory.weights)

    def _report(self, client: Client, context: Context, end: Work) -> _Outcome:
        """A client that is empty or not finite sends zeros, and keeps what it came with."""
        inputs = context.inputs
        report, seen = client.finish(inputs, end.carry, end.shared.params), end.sums["loss"][1]
        if report.weight is inputs.size:
            report = report._replace(weight=inputs.size * (seen / end.sums["examples"]))
        report, is_present = trees.as_arrays(report), seen != 0
        is_finite = trees.is_finite((report, end.shared.state, end.local, end.sums["loss"]))
        is_counted = is_present & is_finite
        weight = jnp.where(is_counted, jnp.asarray(report.weight, jnp.float32), 0)
        moving = self.trainer.network.moving(end.shared.state)
        weighted = trees.scale(weight, trees.widen((report.averaged, moving)))
        (averaged, statistics), sums = trees.keep(is_counted, (weighted, end.sums))
        counts = {
            "clients": (weight != 0).astype(jnp.int32),
            "examples": jnp.where(is_counted, inputs.size, 0),
            "rejected": (is_present & ~is_finite).astype(jnp.int32),
        }
        tally = _Tally(weight, averaged, statistics, sums, counts)
        local = trees.select(is_counted, end.local, context.local)
        memory = inputs.memory  # A survey leaves it as it is.
        if client is self.trainer.client:
            memory = trees.select(is_counted, report.memory, memory)
        return _Outcome(trees.keep(is_counted, report.update), weight, tally, local, memory)

    def _apply(
        self, old: _Learned, round: Array, update: Tree, tally: _Tally, survey: Tree
    ) -> tuple[Array, _Learned, dict[str, Array]]:
        """The next round's number, what was learned, and the metrics."""
        network, privacy = self.trainer.network, self.aggregator.privacy
        if privacy:  # Even whether anyone took part is a secret, so the noise is always applied.
            weight = clients = jnp.float32(privacy.clients_per_round)
            averaged, statistics = (), old.statistics
        else:
            weight, clients = tally.weight, tally.counts["clients"]
            averaged, moved = trees.scale(1 / weight, (tally.averaged, tally.state))
            moved = jax.tree.map(_round_integers, moved, network.moving(old.statistics))
            statistics = updated(old.statistics, moved)
        totals = Totals(update, averaged, weight, clients, round, survey)
        params, server = self.server.apply(old.params, old.server, totals)
        applies = (weight != 0) & trees.is_finite((params, statistics))
        new = trees.select(applies, _Learned(params, statistics, server), old)
        metrics = {"skipped": (~applies).astype(jnp.int32)}
        if not self.is_silent:
            metrics = network.objective.values(tally.sums) | tally.counts | metrics
        return round + 1, new, metrics

    def report_shapes(self) -> Report:
        """What a client reports, without running one."""

        def idle(client: Client, inputs: Inputs) -> Report:
            return client.finish(inputs, trees.as_arrays(client.start(inputs)), inputs.params)

        def report(params: Params) -> Report:
            shared, zero = self.server.share(self.server.init(params)), jnp.int32(0)
            memory = self.trainer.client.memory(params)
            inputs = Inputs(params, shared, (), memory, zero, zero, jax.random.key(0))
            if self.survey:
                inputs = inputs._replace(survey=idle(self.survey, inputs).update)
            return idle(self.trainer.client, inputs)

        return jax.eval_shape(report, self.trainer.network.shared.params)


def _round_integers(mean: Array, like: Array) -> Array:
    return mean if api.is_inexact(like) else jnp.round(mean)
