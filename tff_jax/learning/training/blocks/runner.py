"""Launches a block of rounds with its evaluations, and reads what they gave."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_jax.learning.algorithms.calling import MEMORIES, STATE, Next
from tff_jax.learning.algorithms.records import Start, State
from tff_jax.learning.training.blocks import stored
from tff_jax.learning.training.blocks.sizes import Sizes
from tff_jax.learning.training.blocks.stored import ClientRows, ServerStates, StateRow
from tff_jax.learning.training.client_states import OnDevice
from tff_jax.learning.training.evaluating.evaluators import Measured
from tff_jax.learning.training.experiment import Experiment, Progress, Trained
from tff_jax.learning.training.federations.protocol import RoundOutcome
from tff_jax.learning.training.later import now
from tff_jax.learning.training.scheduling.timeline import RoundPlan
from tff_jax_executor import api


def start_all(launches: Sequence[api.Launch]) -> None:
    for launch in launches:
        launch.start()


# What starts a block's launches, in order. A sweep sets it, to start several runs' blocks as one.
START = contextvars.ContextVar[Callable[[Sequence[api.Launch]], None]]("start", default=start_all)


class Block(NamedTuple):
    """Consecutive rounds, with the batches of all their clients."""

    first: int  # The number of rounds before it.
    plans: list[RoundPlan]
    batches: api.ClientArray


class Running(NamedTuple):
    """A block that the device is working on. Each list has an item for each round."""

    block: Block
    launch: api.Launch
    states: list[StateRow]
    client_states: Sequence[OnDevice | dict[int, Any]]
    starts: list[dict[int, StateRow]]
    evaluated: list[int]  # The places in the block of the rounds that are evaluated.
    evaluations: dict[Any, api.Launch]


class Finished(NamedTuple):
    """A block whose results have arrived."""

    running: Running
    metrics: dict[str, np.ndarray]  # Each has a first axis for the rounds.
    measured: dict[int, Measured]  # By the round's place in the block.

    def round(self, place: int) -> Trained:
        """Returns one of its rounds, or raises that round's error."""
        running = self.running
        running.launch.check(place)
        outcome = RoundOutcome(
            state=running.states[place],
            metrics={name: values[place] for name, values in self.metrics.items()},
            entries=running.client_states[place],
            plan=running.block.plans[place],
        )
        return Trained(outcome, dict(running.starts[place]), self.measured.get(place, {}))


class BlockRunner:
    """Runs blocks, of which the first goes on from `progress` and each other from the last."""

    def __init__(
        self, experiment: Experiment, progress: Progress, series: api.Series, sizes: Sizes
    ) -> None:
        assert isinstance(experiment.algorithm.next, Next)
        self.sizes = sizes
        self._experiment = experiment
        self._next = experiment.algorithm.next
        self._series = series
        self._states = ServerStates(series.pool(STATE, sizes.states))
        self._clients: ClientRows | None = None
        if not progress.client_states.is_stateless:
            pool = series.pool(MEMORIES, sizes.client_states)
            self._clients = ClientRows(pool, progress.client_states, len(experiment.schedule.data))
        self._starts = {round: self._put_start(each) for round, each in progress.starts.items()}
        self._latest = self._put(progress.state)  # Where the next block begins.
        self._leaves = jax.tree.leaves(progress.state)  # Its arrays, as the loop has them.

    def follow(self, state: State) -> None:
        """Has the next block begin at `state`, which a callback may have changed."""
        if not stored.has_same_arrays(state, self._leaves):
            self._latest = self._put(state)
            self._leaves = jax.tree.leaves(state)

    def start(self, block: Block, may_wait: bool) -> Running:
        """Gives the block to the device. If it `may_wait`, a sweep can start it with others."""
        rows = self._states.free_rows(len(block.plans))
        states = [self._states.keep(row, self._read_state) for row in rows]
        before = [self._latest.row, *rows[:-1]]
        whole = self._states.pool.part()
        results = {STATE: whole.at(rows)}

        memories = None
        client_states: Sequence[Any] = [{}] * len(rows)
        if self._clients:
            read, client_states = self._clients.for_rounds(plan.clients for plan in block.plans)
            memories = self._clients.pool.part().at(read)
            written = np.concatenate([each.rows for each in client_states])
            results[MEMORIES] = self._clients.pool.part().at(written)

        began, starts = self._starts_in(block, before)
        arguments = self._next.arguments_of_series(
            whole.at(before),
            block.batches,
            memories,
            positions=np.concatenate([plan.clients for plan in block.plans]),
            starts=began,
        )
        counts = np.array([len(plan.clients) for plan in block.plans])
        launch = self._series.prepare(arguments, counts, self.sizes.room, results)
        start = START.get() if may_wait else start_all
        if start is start_all:  # The round then compiles while the evaluations are traced.
            launch.compile()

        every = self._experiment.eval_every
        evaluated = [place for place in range(len(rows)) if (block.first + place + 1) % every == 0]
        evaluations = {}
        if evaluated:
            weights = self._states.pool.part("weights").at([rows[place] for place in evaluated])
            with self._experiment.device_state.context:
                evaluations = self._experiment.evaluators.launches(weights, self.sizes.room.calls)
        start([launch, *evaluations.values()])
        self._latest = states[-1]
        return Running(block, launch, states, client_states, starts, evaluated, evaluations)

    def wait(self, running: Running) -> Finished:
        """Waits for the block, and takes its last state out of the pool before the next begins."""
        self._leaves = jax.tree.leaves(self._latest.value)
        metrics, *_ = running.launch.results
        measured = self._experiment.evaluators.measured(running.evaluations, self.sizes.room.calls)
        return Finished(running, metrics, dict(zip(running.evaluated, measured)))

    def _starts_in(
        self, block: Block, before: list[int]
    ) -> tuple[api.PoolRows | None, list[dict[int, StateRow]]]:
        """Returns where buffered clients began, and the starts that outlive each round."""
        if block.plans[0].began is None:
            return None, [{}] * len(before)
        began = []
        after_each = []
        for place, (plan, row) in enumerate(zip(block.plans, before)):
            starts = self._starts | {block.first + place: self._states.keep(row, self._read_start)}
            began += [starts[round].row for round in plan.began or ()]
            self._starts = {round: starts[round] for round in plan.awaited}
            after_each.append(self._starts)
        return self._start_part.at(began), after_each

    @functools.cached_property
    def _start_part(self) -> api.Part:
        return self._states.pool.part(*self._next.paths_of_start)

    def _put(self, state: State) -> StateRow:
        pool = self._states.pool
        (row,) = self._states.free_rows(1)
        pool.part().write([row], [self._next.with_held_weights(state)], pool.type_signature)
        return self._states.keep(row, self._read_state)

    def _put_start(self, start: Any) -> StateRow:
        (row,) = self._states.free_rows(1)
        self._start_part.write([row], [now(start)], self._next.type_of_start)
        return self._states.keep(row, self._read_start)

    @functools.cached_property
    def _read_state(self) -> Callable[[int], State]:
        # It doesn't refer to `self`, so that the pools are freed as soon as the run is over.
        pool = self._states.pool
        as_results = self._experiment.device_state.as_results
        return lambda row: as_results(pool.value(row))

    @functools.cached_property
    def _read_start(self) -> Callable[[int], Start]:
        read_state = self._read_state
        start_of = self._next.start_of
        return lambda row: jax.device_get(start_of(read_state(row)))
