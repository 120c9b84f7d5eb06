"""The round that every algorithm shares. Read `Phases.next` first.

    broadcast   the server sends its weights, and whatever else `Server.share` gives
    clients     each one prepares, trains and reports, as `clients.py` describes
    aggregate   the aggregator combines the updates, and everything else is summed
    apply       the server takes its step

`Phases.next` is a federated computation, so it only says what runs where. The arithmetic is in
plain JAX functions, which `placed.apply` runs at the place of their first argument. For the
clients, it broadcasts any other argument that is at the server.

A client's *memory* is the state that it keeps between rounds. A *survey* is a first pass over the
cohort's data whose mean result all clients get before they train, such as Mime's full gradient.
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
from tff_jax._support.aliases import ModelState, Params, Placed, Rates, ServerState, Sums, Tree
from tff_jax.aggregators import Aggregator, Contributions, mean
from tff_jax.aggregators._pipeline import aggregate
from tff_jax.learning.algorithms.clients import (
    Broadcast,
    ClientPhases,
    Participant,
    contribution,
    judge,
)
from tff_jax.learning.algorithms.local_training import Context, Work
from tff_jax.learning.algorithms.parts import Server, Totals
from tff_jax.learning.algorithms.records import Memory, Round, State
from tff_jax.learning.models.model import Network
from tff_jax.learning.models.weights import Weights, updated
from tff_jax_executor import api


class _Tally(NamedTuple):
    """What bypasses the aggregator, and is simply summed over the clients.

    Real sites recognize their metrics by the names `sums`, `counts` and `metrics`.
    """

    weight: Array
    averaged: Tree  # `Report.averaged`, times the weight.
    state: ModelState  # Such as batch statistics, times the weight.
    sums: Sums
    counts: dict[str, Array]
    metrics: dict[str, Array]


class _Outcome(NamedTuple):
    """What a client sends, and then what it keeps."""

    update: Tree
    factors: Tree  # `Report.factor` for each of the update's arrays, or `()` if there is none.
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
    """The parts of a round.

    Attributes:
        network: The model.
        clients: What each client does.
        survey: What each client does in a first pass over its data, if the algorithm has one.
        aggregator: Combines the updates.
        server: What the server shares, and how it steps.
        sends_tally: Whether clients send anything but their update. In a private round they don't.
    """

    network: Network
    clients: ClientPhases
    survey: ClientPhases | None
    aggregator: Aggregator
    server: Server
    sends_tally: bool

    def next(
        self,
        state: Placed,
        cohort: Placed,
        memories: Placed,
        settings: Placed,
        positions: Placed,
        extra: Placed,
    ) -> Round:
        """Runs one round. `calling.Next` fills in the last three arguments for its caller.

        Args:
            state: The `State`, at the server.
            cohort: Each client's `batches`, its `size`, and the `index` behind its random keys.
            memories: Each client's `Memory`.
            settings: The `Settings`, at the server.
            positions: Each client's position in `data.ids`.
            extra: Each client's argument for a wrapper, such as its `Start` if there is a buffer.
        """
        nothing = federated_value((), fl.SERVER)
        participants = federated_zip(Participant(cohort["index"], cohort["size"], positions, extra))

        def train(phases: ClientPhases, broadcast: Broadcast) -> tuple[Placed, Placed]:
            """Gives each client's `Context`, and its `Work` after the last batch."""
            sent = federated_zip(broadcast)
            contexts = placed.apply(phases.prepare, participants, memories, sent)
            work = phases.train(cohort["batches"], contexts)
            return phases.inform(contexts, work), work

        # Broadcast.
        broadcast = Broadcast(
            round=state.round,
            weights=state.weights,
            key=state.key,
            shared=placed.apply(self.server.share, state.server),
            settings=settings,
            survey=nothing,
        )
        if self.survey:
            contexts, work = train(self.survey, broadcast)
            surveyed = placed.apply(functools.partial(contribution, self.survey), contexts, work)
            survey_mean = mean()(None, surveyed.update, surveyed.weight).value
            broadcast = broadcast._replace(survey=survey_mean)

        # At the clients.
        contexts, work = train(self.clients, broadcast)
        outcomes = placed.apply(self._outcome, contexts, work)

        # Aggregate. A `Report.factor`, such as a stale update's discount, applies after clipping.
        sent = Contributions(outcomes.update, outcomes.weight, cohort["index"], memories.aggregator)
        has_factors = jax.tree.leaves(placed.zeros(outcomes.factors.type_signature))
        factors = outcomes.factors if has_factors else None
        aggregated = aggregate(self.aggregator, state.aggregator, sent, factors)
        tally = federated_sum(outcomes.tally) if self.sends_tally else nothing

        # Apply.
        old = federated_zip(_Learned(state.weights.params, state.weights.state, state.server))
        next_round, new, metrics = placed.apply(
            self._apply, old, state.round, aggregated.value, tally, broadcast.survey, settings.rates
        )
        weights = Weights(new.params, state.weights.frozen, new.statistics)
        by_name = {name: metrics[name] for name in metrics.type_signature.member.fields()}
        return Round(
            state=federated_zip(
                State(next_round, weights, new.server, aggregated.state, state.key)
            ),
            metrics=federated_zip(by_name | aggregated.metrics),
            memories=federated_zip(Memory(outcomes.local, outcomes.memory, aggregated.memories)),
        )

    def _outcome(self, context: Context, work: Work) -> _Outcome:
        """Returns what one client sends and keeps.

        A client that is empty or not finite sends zeros, and keeps what it came with.
        """
        draft = self.clients.report(context, work)
        report = draft.report
        verdict = judge(report, work)
        is_counted = verdict.is_counted
        weight = verdict.weight

        counts = {
            "clients": weight != 0,
            "examples": jnp.where(is_counted, context.inputs.size, 0),
            "rejected": verdict.has_examples & ~verdict.is_finite,
        }
        counts |= {name: verdict.has_examples & flag for name, flag in draft.flags.items()}
        # Of the model's state, only what training changes is averaged, such as batch statistics.
        moving = self.network.moving(work.shared.state)
        weighted = trees.scale(weight, trees.widen((report.averaged, moving)))
        averaged, statistics = trees.keep(is_counted, weighted)
        tally = _Tally(
            weight=weight,
            averaged=averaged,
            state=statistics,
            sums=trees.keep(is_counted, work.sums),
            counts={name: count.astype(jnp.int32) for name, count in counts.items()},
            metrics=trees.keep(weight != 0, trees.widen(draft.metrics)),
        )
        factors = () if report.factor is None else report.factor
        return _Outcome(
            update=trees.keep(is_counted, report.update),
            factors=trees.keep(is_counted, factors),
            weight=weight,
            tally=tally,
            local=trees.select(is_counted, work.local, context.local),
            memory=trees.select(is_counted, report.memory, context.inputs.memory),
        )

    def _apply(
        self, old: _Learned, round: Array, update: Tree, tally: _Tally, survey: Tree, rates: Rates
    ) -> tuple[Array, _Learned, dict[str, Array]]:
        """Takes the server's step. Gives the next round's number, its result and the metrics.

        The step is skipped if no client had any weight, or if its result is not finite.
        """
        if privacy := self.aggregator.privacy:
            # Even whether anyone took part is a secret, so the noise is always applied.
            weight = jnp.float32(privacy.clients_per_round)
            clients = weight
            averaged = ()
            statistics = old.statistics
        else:
            weight = tally.weight
            clients = tally.counts["clients"]
            averaged, moved = trees.scale(1 / weight, (tally.averaged, tally.state))
            moved = jax.tree.map(_round_if_integer, moved, self.network.moving(old.statistics))
            statistics = updated(old.statistics, moved)

        totals = Totals(update, averaged, weight, clients, round, survey, rates)
        params, server = self.server.apply(old.params, old.server, totals)
        is_taken = (weight != 0) & trees.is_finite((params, statistics))
        new = trees.select(is_taken, _Learned(params, statistics, server), old)

        metrics = {"skipped": (~is_taken).astype(jnp.int32)}
        if self.sends_tally:
            of_model = self.network.objective.values(tally.sums)
            of_clients = trees.scale(1 / tally.counts["clients"], tally.metrics)
            metrics = of_model | tally.counts | metrics | of_clients
        return round + 1, new, metrics


def _round_if_integer(mean: Array, like: Array) -> Array:
    return mean if api.is_inexact(like) else jnp.round(mean)
