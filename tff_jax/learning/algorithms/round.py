"""One round of any algorithm, written with intrinsics."""

import dataclasses
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp

from tff_jax import aggregators
from tff_jax._language.intrinsics import federated_sum, federated_value, federated_zip
from tff_jax._language.placed import apply
from tff_jax._support import trees
from tff_jax._support.trees import Tree
from tff_jax.learning.algorithms import local_training
from tff_jax.learning.algorithms.local_training import Context, Progress, Sums
from tff_jax.learning.algorithms.parts import Client, Inputs, Optimizer, Report, Server, Totals
from tff_jax.learning.models.model import Model, Weights
from tff_jax_executor import api


class State(NamedTuple):
    """All that the server keeps between rounds."""

    round: Any
    weights: Weights
    server: Tree
    aggregator: Tree
    key: Any  # Raw, so that the state is plain arrays.


class Memory(NamedTuple):
    """All that a client keeps between rounds."""

    weights: Weights
    client: Tree
    aggregator: Tree


class Round(NamedTuple):
    state: State
    metrics: dict[str, Any]
    memories: Any


class _Tally(NamedTuple):
    """What is simply summed over the clients."""

    weight: Any
    averaged: Tree  # This and the model's state are times the weight.
    state: Tree
    sums: Sums
    counts: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Parts:
    model: Model
    client: Client
    aggregator: aggregators.Aggregator
    server: Server
    survey: Client | None
    local_optimizer: Optimizer
    zero_sums: Sums
    unnoised_metrics: bool

    def next(self, state: Any, cohort: Any, memories: Any) -> Round:
        shared = apply(self.server.share, state.server)
        survey = federated_value((), fl.SERVER)
        if self.survey:
            updates, weights, *_ = self._train(self.survey, state, shared, survey, cohort, memories)
            survey = aggregators.mean()(None, updates, weights).value
        updates, weights, tallies, local, own = self._train(
            self.client, state, shared, survey, cohort, memories
        )
        ids = cohort["index"]
        result = self.aggregator(state.aggregator, updates, weights, ids, memories.aggregator)
        old = state.round, state.weights.params, state.weights.state, state.server
        round, params, statistics, server, metrics = apply(
            self._at_server, result.value, federated_sum(tallies), survey, *old
        )
        new = Weights(params, state.weights.frozen, statistics)
        released = {name: metrics[name] for name in metrics.type_signature.member.fields()}
        return Round(
            federated_zip(State(round, new, server, result.state, state.key)),
            federated_zip(released | result.metrics),
            federated_zip(Memory(local, own, result.memories)),
        )

    def report_shapes(self) -> Report:
        """What a client reports, without running one."""

        def idle(client: Client, inputs: Inputs) -> Report:
            return client.finish(inputs, trees.as_arrays(client.start(inputs)), inputs.params)

        def report(params: Tree) -> Report:
            shared, zero = self.server.share(self.server.init(params)), jnp.int32(0)
            memory = self.client.memory(params)
            inputs = Inputs(params, shared, (), memory, zero, zero, jax.random.key(0))
            if self.survey:
                inputs = inputs._replace(survey=idle(self.survey, inputs).update)
            return idle(self.client, inputs)

        return jax.eval_shape(report, self.model._shared.params)

    def _train(
        self, client: Client, state: Any, shared: Any, survey: Any, cohort: Any, memories: Any
    ) -> Any:
        def prepare(index: Any, size: Any, memory: Memory, server: Any) -> Context:
            round, weights, key, shared, survey = server
            key = jax.random.fold_in(
                jax.random.fold_in(jax.random.wrap_key_data(key), round), index
            )
            inputs = Inputs(weights.params, shared, survey, memory.client, round, size, key)
            return Context(inputs, weights._replace(params=None), memory.weights)

        def finish(context: Context, end: Progress) -> Any:
            inputs = context.inputs
            report = trees.as_arrays(client.finish(inputs, end.carry, end.shared.params))
            weight, present = jnp.asarray(report.weight, jnp.float32), end.sums["examples"] > 0
            finite = trees.is_finite((report, end.shared.state, end.local, end.sums["loss"]))
            counts = present & finite
            weight = jnp.where(counts, weight, 0)
            weighted = trees.scale(weight, trees.widen((report.averaged, end.shared.state)))
            (averaged, statistics), sums = trees.keep(counts, (weighted, end.sums))
            tally = _Tally(
                weight,
                averaged,
                statistics,
                sums,
                {
                    "clients": (weight != 0).astype(jnp.int32),
                    "examples": jnp.where(counts, inputs.size, 0),
                    "rejected": (present & ~finite).astype(jnp.int32),
                },
            )
            memory = report.memory if client is self.client else inputs.memory
            kept = trees.select(counts, (end.local, memory), (context.local, inputs.memory))
            return trees.keep(counts, report.update), weight, tally, *kept

        server = federated_zip((state.round, state.weights, state.key, shared, survey))
        context = apply(prepare, cohort["index"], cohort["size"], memories, server)
        ends = local_training.train(
            self.model, client, self.local_optimizer, cohort["batches"], context, self.zero_sums
        )
        return apply(finish, context, ends)

    def _at_server(
        self,
        update: Tree,
        tally: _Tally,
        survey: Tree,
        round: Any,
        params: Tree,
        statistics: Tree,
        server: Tree,
    ) -> Any:
        weight, clients, privacy = tally.weight, tally.counts["clients"], self.aggregator.privacy
        if privacy:  # Even whether anyone took part is a secret, so the noise is always applied.
            weight = clients = jnp.float32(privacy.clients_per_round)
        averaged, mean = trees.scale(1 / weight, (tally.averaged, tally.state))
        totals = Totals(update, averaged, weight, clients, round, survey)
        new_params, new_server = self.server.apply(params, server, totals)
        mean = jax.tree.map(_round_integers, mean, statistics)
        applies = (weight != 0) & trees.is_finite((new_params, mean))
        new = trees.select(applies, (new_params, mean, new_server), (params, statistics, server))
        metrics = {"skipped": (~applies).astype(jnp.int32)}
        if self.unnoised_metrics or not privacy:
            metrics = local_training.means(tally.sums) | tally.counts | metrics
        return round + 1, *new, metrics


def _round_integers(mean: jax.Array, like: jax.Array) -> jax.Array:
    return mean if api.is_inexact(like) else jnp.round(mean)
