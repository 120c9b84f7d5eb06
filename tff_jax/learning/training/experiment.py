"""What a run computes: each round is a function of the settings and the progress so far."""

import dataclasses
import warnings
from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

import jax

from tff_jax._support.aliases import Row
from tff_jax.aggregators import _accounting
from tff_jax.data import _samplers
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.learning.algorithms.builder import Algorithm
from tff_jax.learning.algorithms.round import Memory, State
from tff_jax.learning.models.model import network_of
from tff_jax.learning.training.evaluation import evaluate
from tff_jax.learning.training.residence import Residence
from tff_jax.learning.training.schedule import Cohort, Schedule

_ALWAYS = ["round", "train_loss", "test_loss", "test_accuracy"]


class Change(NamedTuple):
    """What one round gives."""

    state: State
    memories: dict[int, Memory]  # Of its cohort.
    row: Row


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on."""

    state: State
    memories: dict[int, Memory] = dataclasses.field(default_factory=dict)  # By client's position.
    rows: list[Row] = dataclasses.field(default_factory=list)  # One for each finished round.
    is_whole: bool = True

    def advance(self, change: Change) -> None:
        self.is_whole = False  # Ctrl-C may come between any two of the next lines.
        self.state = change.state
        self.memories.update(change.memories)
        self.rows.append(change.row)
        self.is_whole = True


@dataclasses.dataclass
class Experiment:
    algorithm: Algorithm
    schedule: Schedule
    test: FederatedData | None
    eval_every: int
    delta: float | None  # `None` unless the algorithm is private.

    def __post_init__(self) -> None:
        self._reports_epsilon = False
        self._has_memory = bool(jax.tree.leaves(self.algorithm.memory))
        self.residence = Residence(_samplers.usual_size(self.schedule.sampler))

    def first_state(self) -> State:
        with self.residence.keeping:
            return self.algorithm.initialize()

    def check_privacy(self, rounds: int) -> None:
        """Tells now, and not in some later round, what the guarantee would not hold for."""
        if privacy := self.algorithm.aggregator.privacy:
            _accounting.check_sampling(privacy, self.schedule.sampler, rounds)
            if rows_of(self.schedule.data).table.is_standardized:
                warnings.warn(
                    "Epsilon does not cover the exact means and deviations that standardized this "
                    "data. Load it with standardize=False, and scale it by public figures.",
                    stacklevel=3,
                )
            try:
                self._epsilon(rounds)
                self._reports_epsilon = True
            except ModuleNotFoundError as error:
                warnings.warn(f"Epsilon won't be reported. {error}", stacklevel=3)

    def columns(self) -> list[str]:
        """All that a row may have, in the order of `metrics.csv`."""
        released = self.algorithm.next.type_signature.result[1].member.fields()
        tested = [] if self.test is None else [f"test_{name}" for name in self.algorithm.metrics]
        spent = ["epsilon"] if self._reports_epsilon else []
        return list(dict.fromkeys([*_ALWAYS, *tested, *spent, *map(self._column, released)]))

    def _column(self, metric: str) -> str:
        return f"train_{metric}" if metric in self.algorithm.metrics else metric

    def _epsilon(self, rounds: int) -> float:
        assert self.delta
        aggregator, sampler = self.algorithm.aggregator, self.schedule.sampler
        return _accounting.epsilon(aggregator, sampler, rounds, self.delta)

    def run_round(self, progress: Progress, cohort: Cohort) -> Change:
        number, clients = len(progress.rows) + 1, cohort.clients.tolist()
        known = list(map(progress.memories.get, clients)) if self._has_memory else None
        with self.residence.keeping:
            state, metrics, memories = self.algorithm.next(progress.state, cohort.batches, known)
        changed = dict(zip(clients, memories)) if self._has_memory else {}
        values = jax.device_get(list(metrics.values()))  # In one wait.
        row = {"round": number} | {self._column(n): x.item() for n, x in zip(metrics, values)}
        if self._reports_epsilon:
            row["epsilon"] = self._epsilon(number)
        if number % self.eval_every == 0:
            row |= self.evaluate(state, ChainMap(changed, progress.memories))
        return Change(state, changed, row)

    def evaluate(self, state: State, memories: Mapping[int, Memory]) -> Row:
        if self.test is None:
            return {}
        model, own = self.algorithm.model, {}
        # Local layers are their clients' secrets, which a private run's metrics may not depend on.
        if jax.tree.leaves(network_of(model).local) and not self.algorithm.aggregator.privacy:
            own = {self.schedule.data.ids[client]: memory for client, memory in memories.items()}
        results = evaluate(model, state, self.test, memories=own)
        return {f"test_{name}": results[name] for name in self.algorithm.metrics}
