"""Gives the loop one finished round after another, and keeps the device busy in between.

A round runs in a block where it can, and otherwise *alone*, as one call of `next`. Which
of the two follows from the run's settings and the round's own cohort. It never depends on a clock
or on where a run was resumed.
"""

import collections
import functools
import logging
import time
from typing import NamedTuple

import jax

from tff_jax._language.running import contexts
from tff_jax.learning.algorithms.calling import MEMORIES, STATE, Next
from tff_jax.learning.training.blocks import sizes
from tff_jax.learning.training.blocks.runner import Block, BlockRunner, Finished, Running
from tff_jax.learning.training.experiment import Experiment, Progress, Trained
from tff_jax.learning.training.scheduling.schedule import ReadAhead
from tff_jax.learning.training.scheduling.timeline import RoundPlan
from tff_jax_executor import api

_log = logging.getLogger("tff_jax")

_BLOCK_SECONDS = 0.25  # Ctrl-C waits for a block, and so does the progress bar.
_GROWTH = 8  # A block has at most this many times the rounds of the one before.


class Demands(NamedTuple):
    """What the loop needs of the rounds."""

    last_round: int
    has_callbacks: bool  # They need each round before the next begins, and may change its state.
    is_shown: bool
    checkpoint_every: int | None  # A block ends there, so the next can run during the writing.


class Rounds:
    """The rounds that follow `progress`. The caller adds each to that before it takes the next.

    An error in a round that is prepared ahead is raised only when that round's turn comes.
    """

    def __init__(self, experiment: Experiment, progress: Progress, demands: Demands) -> None:
        self._experiment = experiment
        self._progress = progress
        self._demands = demands
        self._schedule = experiment.schedule.with_secret(progress.secret)
        self._read_ahead = ReadAhead(self._schedule)
        self._series = _series_of(experiment)
        self._runner: BlockRunner | None = None
        self._way = functools.cache(self._way_for)
        self._length = 1  # Of the next block.
        self._started_at = 0.0
        self._has_finished_a_block = False

        # A round passes through these in turn.
        self._next_to_plan = progress.rounds_done
        self._planned = collections.deque[RoundPlan]()
        self._prepared: Block | None = None
        self._running: Running | None = None
        self._finished: Finished | None = None
        self._places_left = collections.deque[int]()  # Those in `_finished` that aren't yet taken.

        self._plan_error: Exception | None = None
        self._start_error: Exception | None = None

    def close(self) -> None:
        self._read_ahead.shutdown()
        del self._way  # It refers to `self`, and would keep the pools until a garbage collection.

    def take(self) -> Trained:
        """Returns the next round."""
        if not self._places_left:
            self.start_next()
            try:
                self._finish_block()
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error) or self._has_finished_a_block:
                    raise
                self._give_up_blocks()
        if not self._places_left:
            return self._run_alone()
        assert self._finished
        return self._finished.round(self._places_left.popleft())

    def start_next(self) -> None:
        """Starts the next block, if all earlier rounds are taken and their callbacks have run."""
        if not self._places_left:
            self._start_block()

    def _start_block(self) -> None:
        if self._running or self._start_error:
            return
        try:
            self._prepare_block()
            if self._prepared is None:
                return
            assert self._runner
            if self._demands.has_callbacks:
                self._runner.follow(self._progress.state)
            self._started_at = time.monotonic()
            self._running = self._runner.start(self._prepared, self._may_wait)
            self._prepared = None
        except Exception as error:
            self._start_error = error

    def _finish_block(self) -> None:
        """Waits for the running block, if there is one, and meanwhile prepares the next."""
        if self._start_error:
            raise self._start_error
        running = self._running
        if running is None:
            return
        assert self._runner
        # A sampler of the user's may choose by what a callback has seen, so it isn't asked early.
        if self._schedule.has_builtin_sampler or not self._demands.has_callbacks:
            try:
                self._prepare_block()
            except Exception as error:
                self._start_error = error
        self._finished = self._runner.wait(running)

        count = len(running.block.plans)
        fitting = count * _BLOCK_SECONDS / max(time.monotonic() - self._started_at, 1e-6)
        if not self._demands.has_callbacks:
            self._length = max(int(min(fitting, _GROWTH * self._length)), 1)
            self._length = min(self._length, self._runner.sizes.room.calls)
        self._has_finished_a_block = True
        self._running = None
        self._places_left.extend(range(count))
        if not self._demands.has_callbacks:
            self._start_block()

    def _prepare_block(self) -> None:
        """Makes the next block's batches, unless the next round is to run alone."""
        if self._prepared or self._series is None or not self._plan(1):
            return
        first = self._next_to_plan - len(self._planned)
        count = len(self._planned[0].clients)
        way = self._way(count)
        if way is None or not self._set_up_runner(count):
            return
        assert self._runner
        length = self._length
        if every := self._demands.checkpoint_every:
            length = min(length, every - first % every)
        self._plan(length)

        plans: list[RoundPlan] = []
        clients = 0
        for plan in self._planned:
            clients += len(plan.clients)
            has_room = len(plans) < length and clients <= self._runner.sizes.most_clients
            if not has_room or self._way(len(plan.clients)) != way:
                break
            plans.append(plan)
        if plans:
            self._prepared = Block(first, plans, self._schedule.batches(first, plans))
            for _ in plans:
                self._planned.popleft()

    def _plan(self, count: int) -> bool:
        """Plans until so many rounds wait, or as far as it can. Returns whether any round waits."""
        stop = min(self._next_to_plan - len(self._planned) + count, self._demands.last_round)
        while self._next_to_plan < stop and not self._plan_error:
            try:
                self._planned.append(self._schedule.plan(self._next_to_plan))
                self._next_to_plan += 1
            except Exception as error:
                self._plan_error = error
        return bool(self._planned)

    def _way_for(self, count: int) -> int | None:
        """Returns `None` if such a cohort runs alone, or else what a block's rounds must share."""
        series = self._series
        next_round = self._experiment.algorithm.next
        assert series and isinstance(next_round, Next)
        usual = self._experiment.device_state.usual_cohort_size or count
        steps = usual * self._schedule.mean_steps
        if next_round.can_take(count) and series.suits(usual, steps):
            return series.grouped_for(count)
        return None

    def _set_up_runner(self, count: int) -> bool:
        """Makes the runner if there is none, for a first round of so many clients, if it fits."""
        assert self._series
        if self._runner is None:
            cohort = self._schedule.largest_cohort or max(count, 1)
            chosen = sizes.choose(self._series, self._schedule, cohort, self._demands.has_callbacks)
            if chosen is None:
                self._series = None
                return False
            self._runner = BlockRunner(self._experiment, self._progress, self._series, chosen)
        return True

    def _give_up_blocks(self) -> None:
        """Has all rounds run alone, which takes less memory and can halve a group of clients."""
        _log.warning("A block of rounds ran out of memory; running them one at a time.")
        if self._prepared:
            self._planned.extendleft(reversed(self._prepared.plans))
        if self._running:
            self._planned.extendleft(reversed(self._running.block.plans))
        self._series = None
        self._prepared = None
        self._running = None
        self._start_error = None

    def _run_alone(self) -> Trained:
        if not self._plan(1):
            assert self._plan_error
            raise self._plan_error
        self._runner = None  # Its pools won't have this round.
        self._finished = None
        round = self._progress.rounds_done
        cohort = self._schedule.cohort(round, self._planned.popleft())
        if round + 1 < self._demands.last_round:
            self._read_ahead.start(round + 1)
        return self._experiment.train(self._progress, cohort)

    @property
    def _may_wait(self) -> bool:
        """Whether no user's code or progress bar would notice other runs between the blocks."""
        is_watched = self._demands.has_callbacks or self._demands.is_shown
        return self._schedule.has_builtin_sampler and not is_watched


def _series_of(experiment: Experiment) -> api.Series | None:
    """Returns the series of a simulation's round, if its data and its context allow one."""
    next_round = experiment.algorithm.next
    if not isinstance(next_round, Next) or not experiment.federation.is_in_memory:
        return None
    with experiment.device_state.context:
        series = contexts.series(next_round.function)
    # A user's aggregator may return its state with the fields in another order, which calls match
    # by name.
    return series if series and all(map(series.returns_alike, (STATE, MEMORIES))) else None
