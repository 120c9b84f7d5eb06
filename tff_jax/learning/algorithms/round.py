"""One round of any algorithm, in five phases: prepare, train, report, aggregate and apply.

`Phases.next` places them, with intrinsics. Prepare, report and apply are plain JAX functions.
The order of the steps within the aggregate is that of `aggregators/_pipeline.py`.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
from jax import Array

from tff_jax._language import placed
from tff_jax._language.intrinsics import federated_sum, federated_value, federated_zip
from tff_jax._support import trees
from tff_jax._support.aliases import (
    Carry,
    ModelState,
    Params,
    Placed,
    Rates,
    ServerState,
    Sums,
    Tree,
)
from tff_jax.aggregators import Aggregator, Contributions, mean
from tff_jax.aggregators._pipeline import aggregate
from tff_jax.learning.algorithms import attacks
from tff_jax.learning.algorithms.attacks import Attack, Honest
from tff_jax.learning.algorithms.local_training import Context, Trainer, Work
from tff_jax.learning.algorithms.parts import Client, Inputs, Report, Server, Totals
from tff_jax.learning.algorithms.records import Memory, Round, State, Traffic
from tff_jax.learning.models.weights import Weights, updated
from tff_jax_executor import api

Measure = Callable[[Inputs, Carry, Params], Mapping[str, Tree]]  # A client's own metrics.

# What a round or a run reports of itself.
_TAKEN = (
    "attackers best_round bytes_down bytes_up clients diverged epsilon examples late rejected "
    "round simulated_epsilon skipped staleness time"
).split()


class _Who(NamedTuple):
    index: Placed
    size: Placed
    position: Placed  # Below zero, the index stands for it.
    start: Placed


class _Broadcast(NamedTuple):
    round: Placed
    weights: Placed
    key: Placed
    shared: Placed
    settings: Placed
    survey: Placed


class _Tally(NamedTuple):
    """What is simply summed over the clients."""

    weight: Array
    averaged: Tree  # This and the model's state are times the weight.
    state: ModelState
    sums: Sums
    counts: dict[str, Array]
    metrics: dict[str, Array]


class _Outcome(NamedTuple):
    """What a client sends, and then what it keeps."""

    update: Tree
    factors: Tree  # The server's, one for each of the update's arrays; or none.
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
    attack: Attack | None
    discount: Callable[[Array], Array] | None  # Of an update by its staleness, if it is buffered.
    measure: Measure | None

    def next(
        self,
        state: Placed,
        cohort: Placed,
        memories: Placed,
        settings: Placed,
        positions: Placed,
        starts: Placed,
    ) -> Round:
        round, weights, nothing = state.round, state.weights, federated_value((), fl.SERVER)
        shared = placed.apply(self.server.share, state.server)
        broadcast = _Broadcast(round, weights, state.key, shared, settings, nothing)
        who = federated_zip(_Who(cohort["index"], cohort["size"], positions, starts))
        clients = who, cohort["batches"], memories
        if self.survey:
            trainer = self.trainer._replace(poison=None)  # Attackers leave a survey alone.
            plain = self._replace(trainer=trainer, attack=None, measure=None)
            found = plain._at_clients(self.survey, broadcast, *clients)
            broadcast = broadcast._replace(survey=mean()(None, found.update, found.weight).value)

        # Prepare, train and report.
        outcomes = self._at_clients(self.trainer.client, broadcast, *clients)

        # Aggregate.
        sent = Contributions(outcomes.update, outcomes.weight, cohort["index"], memories.aggregator)
        has_factors = jax.tree.leaves(placed.zeros(outcomes.factors.type_signature))
        factors = outcomes.factors if has_factors else None
        aggregated = aggregate(self.aggregator, state.aggregator, sent, factors)
        tally = nothing if self.is_silent else federated_sum(outcomes.tally)

        # Apply.
        old = federated_zip(_Learned(weights.params, weights.state, state.server))
        round, (params, statistics, server), metrics = placed.apply(
            self._apply, old, round, aggregated.value, tally, broadcast.survey, settings.rates
        )
        weights = Weights(params, weights.frozen, statistics)
        released = {name: metrics[name] for name in metrics.type_signature.member.fields()}
        return Round(
            federated_zip(State(round, weights, server, aggregated.state, state.key)),
            federated_zip(released | aggregated.metrics),
            federated_zip(Memory(outcomes.local, outcomes.memory, aggregated.memories)),
        )

    def _at_clients(
        self, client: Client, broadcast: _Broadcast, who: Placed, batches: Placed, memories: Placed
    ) -> Placed:
        """Each client's `_Outcome`."""
        server, trainer = federated_zip(broadcast), self.trainer._replace(client=client)
        contexts = placed.apply(self._prepare, who, memories, server)
        work = trainer.train(batches, contexts)
        plain, honest = self._replace(attack=None, discount=None, measure=None), ()
        if attacks.is_informed(self.attack):
            made = placed.apply(functools.partial(plain._report, client), contexts, work, ())
            own = placed.apply(attacks.moments, made.update, made.weight, contexts.is_attacker)
            honest = placed.apply(attacks.from_moments, federated_sum(own))
        return placed.apply(functools.partial(self._report, client), contexts, work, honest)

    def _prepare(self, who: _Who, memory: Memory, server: _Broadcast) -> Context:
        now, weights, key, shared, (rates, attacking, corrections), survey = server
        round, params, statistics = who.start or (now, weights.params, weights.state)
        key = jax.random.fold_in(jax.random.wrap_key_data(key), round)
        key, position = jax.random.fold_in(key, who.index), who.position
        position = jnp.where(position < 0, who.index, position)
        own = memory.client, round, who.size, key, position
        inputs = Inputs(params, shared, survey, *own, rates)
        context = Context(inputs, Weights(None, weights.frozen, statistics), memory.weights)
        if self.attack:
            is_attacker = attacking.at[position].get(mode="fill", fill_value=False)
            context = context._replace(is_attacker=is_attacker)
        if isinstance(corrections, Array):
            context = context._replace(correction=corrections[position])
        return context._replace(staleness=now - round) if who.start else context

    def _finish(self, client: Client, context: Context, end: Work, honest: Honest) -> Report:
        """The client's report, as it is sent."""
        inputs = context.inputs
        report = client.finish(inputs, end.carry, end.shared.params)
        if report.weight is inputs.size:
            share = end.sums["loss"][1] / end.sums["examples"]
            if isinstance(context.correction, Array):
                share *= context.correction
            report = report._replace(weight=inputs.size * share)
        report = trees.as_arrays(report)
        if self.attack:
            sent = attacks.tampered(self.attack, inputs, report.update, honest)
            report = report._replace(update=trees.select(context.is_attacker, sent, report.update))
        return report

    def _factors(self, context: Context, report: Report) -> Tree:
        """The discount for staleness times the report's own factor, for each array."""
        if report.factor is None and not self.discount:
            return ()
        own = jnp.float32(1) if report.factor is None else report.factor
        factors = trees.widen(jax.tree.broadcast(own, report.update))
        if self.discount:
            return trees.scale(self.discount(context.staleness), factors)
        return factors

    def _measured(self, context: Context, end: Work) -> dict[str, Array]:
        own = self.measure(context.inputs, end.carry, end.shared.params) if self.measure else {}
        _refuse_taken(own, end.sums)
        ours = {"staleness": context.staleness} if self.discount else {}
        return trees.as_arrays({**own, **ours})

    def _report(self, client: Client, context: Context, end: Work, honest: Honest) -> _Outcome:
        """A client that is empty or not finite sends zeros, and keeps what it came with."""
        inputs, report = context.inputs, self._finish(client, context, end, honest)
        factors = self._factors(context, report)
        judged = report, factors, end.shared.state, end.local, end.sums["loss"]
        is_present, is_finite = end.sums["loss"][1] != 0, trees.is_finite(judged)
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
        if self.attack:
            counts["attackers"] = (is_present & context.is_attacker).astype(jnp.int32)
        metrics = trees.keep(weight != 0, trees.widen(self._measured(context, end)))
        tally = _Tally(weight, averaged, statistics, sums, counts, metrics)
        local = trees.select(is_counted, end.local, context.local)
        memory = inputs.memory  # A survey leaves it as it is.
        if client is self.trainer.client:
            memory = trees.select(is_counted, report.memory, memory)
        update, factors = trees.keep(is_counted, (report.update, factors))
        return _Outcome(update, factors, weight, tally, local, memory)

    def _apply(
        self, old: _Learned, round: Array, update: Tree, tally: _Tally, survey: Tree, rates: Rates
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
        totals = Totals(update, averaged, weight, clients, round, survey, rates)
        params, server = self.server.apply(old.params, old.server, totals)
        applies = (weight != 0) & trees.is_finite((params, statistics))
        new = trees.select(applies, _Learned(params, statistics, server), old)
        metrics = {"skipped": (~applies).astype(jnp.int32)}
        if not self.is_silent:
            metrics = network.objective.values(tally.sums) | tally.counts | metrics
            metrics |= trees.scale(1 / tally.counts["clients"], tally.metrics)
        return round + 1, new, metrics

    def shapes(self, rates: Rates) -> tuple[Inputs, Report]:
        """What a client gets and reports, without running one."""

        def idle(client: Client, inputs: Inputs) -> Report:
            return client.finish(inputs, trees.as_arrays(client.start(inputs)), inputs.params)

        def exchange(params: Params, rates: Rates) -> tuple[Inputs, Report]:
            shared, zero = self.server.share(self.server.init(params)), jnp.int32(0)
            memory = self.trainer.client.memory(params)
            inputs = Inputs(params, shared, (), memory, zero, zero, jax.random.key(0), zero, rates)
            if self.survey:
                inputs = inputs._replace(survey=idle(self.survey, inputs).update)
            return inputs, idle(self.trainer.client, inputs)

        return jax.eval_shape(exchange, self.trainer.network.shared.params, rates)

    def traffic(self, inputs: Inputs, report: Report) -> Traffic:
        """From `shapes`. Frozen weights are sent once at most, and don't count."""
        network = self.trainer.network
        both = trees.size_in_bytes((network.moving(network.shared.state), inputs.survey))
        update = (self.aggregator.encoded_bytes or trees.size_in_bytes)(report.update)
        down = trees.size_in_bytes((inputs.params, inputs.shared))
        return Traffic(both + down, both + int(update) + trees.size_in_bytes(report.averaged))


def _refuse_taken(own: Collection[str], metrics: Collection[str]) -> None:
    for name in own:
        if name in (*_TAKEN, *metrics) or name.startswith(("train_", "test_", "validation_")):
            raise ValueError(f"A run has a metric such as {name!r} already. Rename the client's.")


def _round_integers(mean: Array, like: Array) -> Array:
    return mean if api.is_inexact(like) else jnp.round(mean)
