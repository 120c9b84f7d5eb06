"""What a run computes: each round is a function of the settings and the progress so far."""

import dataclasses
import math
from collections import ChainMap
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_jax._support.aliases import Row
from tff_jax.aggregators._ledger import Ledger
from tff_jax.data import _samplers
from tff_jax.learning.algorithms.algorithm import Algorithm, has_exact_metrics
from tff_jax.learning.algorithms.calling import Next
from tff_jax.learning.algorithms.records import Memory, Round, Start, State, start_of
from tff_jax.learning.models.model import network_of
from tff_jax.learning.training.evaluating.assessment import Evaluators
from tff_jax.learning.training.evaluating.labels import check_labels
from tff_jax.learning.training.evaluating.selection import Best, Selection
from tff_jax.learning.training.memories import Memories
from tff_jax.learning.training.privacy.budget import PrivacyAccountant
from tff_jax.learning.training.residence import DeviceState
from tff_jax.learning.training.scheduling.schedule import Cohort, Schedule
from tff_jax.learning.training.scheduling.timeline import RoundPlan

_ALWAYS = ["round", "train_loss", "test_loss", "test_accuracy"]


class Change(NamedTuple):
    """What one round gives."""

    state: State
    memories: dict[int, Memory]  # Of its cohort.
    row: Row
    ledger: Ledger
    best: Best
    starts: dict[int, Start]


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on."""

    state: State
    memories: Memories
    rows: list[Row] = dataclasses.field(default_factory=list)  # One for each finished round.
    ledger: Ledger = ()  # What those rounds spent, if they were private.
    ended_by: str | None = None  # The callback that ended it, by its `signature`.
    best: Best = dataclasses.field(default_factory=Best)
    # By their rounds, the earlier models that clients of a buffered algorithm still work from.
    starts: dict[int, Start] = dataclasses.field(default_factory=dict)
    # What a private run's cohorts follow from. The key of its noise is in the state.
    secret: int | None = dataclasses.field(default=None, repr=False)
    is_whole: bool = True

    def advance(self, change: Change) -> None:
        self.is_whole = False  # Ctrl-C may come between any two of the next lines.
        self.state, self.ledger, self.ended_by = change.state, change.ledger, None
        self.best, self.starts = change.best, change.starts
        self.memories.update(change.memories)
        self.rows.append(change.row)
        self.is_whole = True


@dataclasses.dataclass
class Experiment:
    algorithm: Algorithm
    schedule: Schedule
    assessment: Evaluators
    eval_every: int
    budget: PrivacyAccountant | None  # `None` unless the algorithm is private.
    selection: Selection | None  # `None` without validation data.

    def __post_init__(self) -> None:
        check_labels(network_of(self.algorithm.model), self.schedule.data)
        self._has_memory = bool(jax.tree.leaves(self.algorithm.memory))
        buffer = self.schedule.design.buffer if self.schedule.design else None
        self.residence = DeviceState(buffer or _samplers.usual_size(self.schedule.sampler))
        if buffer and not isinstance(self.algorithm.next, Next):
            raise TypeError("A buffered algorithm trains only with the `next` that it came with.")

    def start(self) -> Progress:
        with self.residence.keeping:
            state = self.algorithm.initialize()
        progress = Progress(state, Memories(self.algorithm.memory, len(self.schedule.data)))
        if self.budget and not self.budget.is_simulated:
            progress.secret = _samplers.new_secret()
        return progress

    def columns(self, progress: Progress) -> list[str]:
        """Those that each row may have, in the order of `metrics.csv`."""
        spent = [self.budget.column] if self.budget and self.budget.is_reported else []
        released = map(self._column, self._released)
        costs = self._costs(RoundPlan(np.zeros(0, int), 0, 0, 0), progress.rows)
        kept = ["best_round"] if self.selection and self.selection.keeps else []
        measured = [*self.assessment.columns(), *spent, *released]
        return list(dict.fromkeys([*_ALWAYS, *measured, *costs, *kept]))

    @property
    def _released(self) -> list[str]:
        return self.algorithm.next.type_signature.result[1].member.fields()

    def _column(self, metric: str) -> str:
        return f"train_{metric}" if metric in self.algorithm.metrics else metric

    def run_round(self, progress: Progress, cohort: Cohort) -> Change:
        done, turn, ledger, best = len(progress.rows), cohort.turn, progress.ledger, progress.best
        starts = progress.starts
        if turn.began is not None:
            starts = starts | {done: jax.device_get(start_of(progress.state))}
        state, metrics, memories = self._next(progress, cohort, starts)
        changed = dict(zip(turn.clients.tolist(), memories)) if self._has_memory else {}
        values = jax.device_get(list(metrics.values()))  # In one wait.
        row = {"round": done + 1} | {self._column(n): x.tolist() for n, x in zip(metrics, values)}
        row = row | self._costs(turn, progress.rows) | row  # An aggregator may count its own bytes.
        if self.budget:
            ledger = self.budget.after_a_round(ledger)
            row |= self.budget.row(ledger)
        if row["round"] % self.eval_every == 0:
            maps: list[Any] = [changed, progress.memories]
            best, row = self.assessed(best, row, state, ChainMap(*maps))
        return Change(state, changed, row, ledger, best, {n: starts[n] for n in turn.awaited})

    def _next(self, progress: Progress, cohort: Cohort, starts: dict[int, Start]) -> Round:
        next, clients, began = self.algorithm.next, cohort.turn.clients, cohort.turn.began
        known = list(map(progress.memories.get, clients.tolist())) if self._has_memory else None
        with self.residence.keeping:
            if not isinstance(next, Next):  # The user has put another in its place.
                return next(progress.state, cohort.batches, known)
            sent = None if began is None else [starts[round] for round in began]
            return next.knowing(clients, sent, progress.state, cohort.batches, known)

    def _costs(self, turn: RoundPlan, before: list[Row]) -> Row:
        """The round's bytes, and the time so far."""
        row: Row = {}
        design, devices = self.schedule.design, self.schedule.devices
        privacy, sent, arrived = self.algorithm.aggregator.privacy, turn.sent, len(turn.clients)
        is_secret = privacy is not None and not has_exact_metrics(self.algorithm)
        if privacy and is_secret:  # Even how many took part is.
            sent = arrived = round(privacy.clients_per_round)
        if design and all("bytes_up" in row for row in before[-1:]):  # An older run has none.
            row = {
                "bytes_down": sent * design.traffic.down,
                "bytes_up": arrived * design.traffic.up,
            }
        if devices.keep_time:
            # To end a round before its deadline would show who took part.
            seconds = devices.deadline if is_secret and devices.deadline else turn.seconds
            row["time"] = (before[-1].get("time", math.nan) if before else 0) + seconds
        return row | ({"late": turn.late} if devices.deadline and not is_secret else {})

    def assessed(self, best: Best, row: Row, state: State, memories: Any) -> tuple[Best, Row]:
        """`row` with an evaluation, and the best round with that one."""
        row = row | self.assessment.row(state, memories)
        best, more = self.selection.judged(best, row, state) if self.selection else (best, {})
        return best, row | more
