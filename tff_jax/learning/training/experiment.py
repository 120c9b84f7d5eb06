"""What a run computes: each round is a function of the settings and the progress so far."""

import dataclasses
import warnings
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_jax._support.aliases import Row
from tff_jax.aggregators._ledger import Ledger
from tff_jax.data import _samplers
from tff_jax.data._dataset import FederatedData, is_central
from tff_jax.learning.algorithms.builder import Algorithm
from tff_jax.learning.algorithms.round import Memory, State
from tff_jax.learning.models.model import network_of
from tff_jax.learning.training.budget import Budget
from tff_jax.learning.training.evaluation import evaluate, metric_names
from tff_jax.learning.training.labels import warn_if_unignored
from tff_jax.learning.training.memories import ById, Memories
from tff_jax.learning.training.residence import Residence
from tff_jax.learning.training.schedule import Cohort, Schedule

_ALWAYS = ["round", "train_loss", "test_loss", "test_accuracy"]


class Change(NamedTuple):
    """What one round gives."""

    state: State
    memories: dict[int, Memory]  # Of its cohort.
    row: Row
    ledger: Ledger


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on."""

    state: State
    memories: Memories
    rows: list[Row] = dataclasses.field(default_factory=list)  # One for each finished round.
    ledger: Ledger = ()  # What those rounds spent, if they were private.
    ended_by: str | None = None  # The callback that ended it, by its `signature`.
    is_whole: bool = True

    def advance(self, change: Change) -> None:
        self.is_whole = False  # Ctrl-C may come between any two of the next lines.
        self.state, self.ledger, self.ended_by = change.state, change.ledger, None
        self.memories.update(change.memories)
        self.rows.append(change.row)
        self.is_whole = True


@dataclasses.dataclass
class Experiment:
    algorithm: Algorithm
    schedule: Schedule
    test: FederatedData | None
    eval_every: int
    budget: Budget | None  # `None` unless the algorithm is private.

    def __post_init__(self) -> None:
        model, test = self.algorithm.model, self.test
        warn_if_unignored(network_of(model), self.schedule.data)
        self._has_memory = bool(jax.tree.leaves(self.algorithm.memory))
        self._tested = [] if test is None else metric_names(model, test)
        self.residence = Residence(_samplers.usual_size(self.schedule.sampler))
        # Local layers are their clients' secrets, which a private run's metrics may not depend on.
        self._is_personal = bool(jax.tree.leaves(network_of(model).local)) and not self.budget
        is_unowned = test is not None and is_central(test) and not is_central(self.schedule.data)
        if self._is_personal and is_unowned:
            self._is_personal = False
            warnings.warn(
                "The test set is central, so it is evaluated with the initial local weights and "
                "not with any client's. To test theirs, make it with the clients' split_examples.",
                stacklevel=4,
            )

    def start(self) -> Progress:
        with self.residence.keeping:
            state = self.algorithm.initialize()
        return Progress(state, Memories(self.algorithm.memory, len(self.schedule.data)))

    def columns(self) -> list[str]:
        """All that it puts in a row, in the order of `metrics.csv`."""
        released = self.algorithm.next.type_signature.result[1].member.fields()
        tested = [f"test_{name}" for name in self._tested]
        spent = ["epsilon"] if self.budget and self.budget.is_reported else []
        return list(dict.fromkeys([*_ALWAYS, *tested, *spent, *map(self._column, released)]))

    def _column(self, metric: str) -> str:
        return f"train_{metric}" if metric in self.algorithm.metrics else metric

    def run_round(self, progress: Progress, cohort: Cohort) -> Change:
        number, clients, ledger = len(progress.rows) + 1, cohort.clients.tolist(), progress.ledger
        known = list(map(progress.memories.get, clients)) if self._has_memory else None
        with self.residence.keeping:
            state, metrics, memories = self.algorithm.next(progress.state, cohort.batches, known)
        changed = dict(zip(clients, memories)) if self._has_memory else {}
        values = jax.device_get(list(metrics.values()))  # In one wait.
        row = {"round": number} | {self._column(n): x.tolist() for n, x in zip(metrics, values)}
        if self.budget:
            ledger = self.budget.after_a_round(ledger)
            row |= self.budget.row(ledger)
        if number % self.eval_every == 0:
            maps: list[Any] = [changed, progress.memories]
            row |= self.tested(state, ChainMap(*maps))
        return Change(state, changed, row, ledger)

    def tested(self, state: State, memories: Mapping[int, Memory]) -> Row:
        results = {} if self.test is None else self.evaluate(state, memories, self.test)
        return {f"test_{name}": np.asarray(results[name]).tolist() for name in self._tested}

    def evaluate(
        self, state: State | None, memories: Mapping[int, Memory], data: FederatedData
    ) -> dict[str, Any]:
        own = ById(memories, self.schedule.data) if self._is_personal else None
        return evaluate(self.algorithm.model, state, data, memories=own)
