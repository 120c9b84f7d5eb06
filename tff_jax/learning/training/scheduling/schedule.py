"""Who takes part in each round, and with which batches."""

import contextlib
import dataclasses
import functools
import math
import weakref
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from tff_jax._support import checks
from tff_jax.aggregators._base import Privacy
from tff_jax.data import _batching, _dataset, _samplers
from tff_jax.data._dataset import FederatedData
from tff_jax.data._remote import Remote
from tff_jax.data._samplers import CyclicSampler, PoissonSampler, Sampler, UniformSampler
from tff_jax.learning.algorithms.algorithm import TracedRound
from tff_jax.learning.training.scheduling import timeline
from tff_jax.learning.training.scheduling.timeline import RoundPlan
from tff_jax.learning.training.scheduling.world import Devices
from tff_jax_executor import api


class Cohort(NamedTuple):
    turn: RoundPlan
    batches: api.ClientArray


# A sweep's runs of one seed have the same cohorts, and making a small one is a tenth of its round.
# So each dataset has the first cohorts of its last schedule, beside that schedule's settings.
_made = weakref.WeakKeyDictionary[FederatedData, tuple[object, dict[int, Cohort]]]()
_KEPT_ROUNDS, _KEPT_PLACES = 500, 2048  # Places for examples, in one round.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A round's cohort depends on these settings and the round alone, so a run can resume."""

    data: FederatedData
    sampler: Sampler
    batch_size: int
    epochs: int | None
    steps: int | None
    shuffle: bool
    seed: int
    by_id: bool = True  # In version 1, a client's shuffling and keys followed its position.
    devices: Devices = dataclasses.field(default_factory=Devices)
    design: TracedRound | None = None  # The algorithm's, for its bytes and its buffer.

    @functools.cached_property
    def _keyed(self) -> FederatedData:
        data = self.data
        positions = range(len(data))
        return data if self.by_id else FederatedData(positions, data.sizes, _dataset.rows_of(data))

    def check(self) -> None:
        """Refuses now what would otherwise fail in the first round."""
        population = getattr(self.sampler, "population", len(self.data))
        if population != len(self.data):
            raise ValueError(
                f"The sampler has {population} clients, and the data {len(self.data)}."
            )
        self.data.cohort([], self.batch_size, epochs=self.epochs, steps=self.steps)
        attack, buffer = (self.design.attack, self.design.buffer) if self.design else (None, None)
        if attack and attack.population != len(self.data):
            raise ValueError(
                f"The attack has {attack.population} clients, and the data {len(self.data)}."
            )
        if buffer or self.devices.deadline or self.devices.availability is not None:
            self._check_turnout(buffer or 1)

    def _check_turnout(self, needed: int) -> None:
        seconds, availability = self._seconds(np.arange(len(self.data))), self.devices.availability
        able = (seconds <= self._deadline) & (True if availability is None else availability > 0)
        has_examples = self.data.sizes > 0
        if (count := (able & has_examples).sum()) == 0 or able.sum() < needed:
            fastest = seconds[has_examples].min(initial=math.inf)
            deadline = f" The fastest takes {fastest:.3g} s." * (self._deadline < math.inf)
            raise checks.Unsuitable(
                f"A round needs {needed} of the {len(self.data)} clients, and only {count} "
                f"can take part.{deadline} Lower any buffer, or raise the deadline or the "
                "availability."
            )

    def with_secret(self, secret: int | None) -> "Schedule":
        """Its cohorts then follow from `secret`, if there is one, and not from a seed."""
        if secret is None:
            return self
        assert isinstance(self.sampler, _samplers.SeededSampler)
        return dataclasses.replace(self, sampler=_samplers.with_secret(self.sampler, secret))

    def expected_sizes(self) -> tuple[float, float, float]:
        """Of a cohort: as it is sampled, after dropout, and of those who are online and in time."""
        sampler = self.sampler
        availability = self.devices.availability
        assert isinstance(sampler, _samplers.SeededSampler)
        chances = np.ones(len(self.data)) if availability is None else availability
        after_dropout = sampler.clients_per_round * (1 - sampler.dropout)
        turnout = float(np.mean(chances * self._are_in_time))
        return sampler.clients_per_round, after_dropout, after_dropout * turnout

    @property
    def _are_in_time(self) -> np.ndarray:
        return self._seconds(np.arange(len(self.data))) <= self._deadline

    @property
    def is_late_by_size(self) -> bool:
        """Whether clients miss the deadline that might meet it with fewer examples."""
        return self.devices.speed is not None and not self.steps and not self._are_in_time.all()

    @property
    def _is_private(self) -> bool:
        return bool(self.design and self.design.aggregator.privacy)

    def drawn(self, round: int) -> np.ndarray:
        """The sampler's choice."""
        try:
            chosen = self.sampler(round)
        except (LookupError, StopIteration) as error:
            raise IndexError(
                f"The sampler has no cohort for round {round}, counted from 0 ({error!r}). Give it "
                "one for each round, or run fewer rounds."
            ) from error
        return _dataset.positions(self.data, chosen)

    def _invited(self, round: int) -> np.ndarray:
        """Those of the sampler's choice that are online. Uniform sampling takes others in place of
        the rest, unless the run is private, whose accounting that would void."""
        drawn = self.drawn(round)
        if self.devices.availability is None:
            return drawn
        rng = np.random.default_rng([self.seed, round, 3])
        is_online = rng.random(len(self.data)) < self.devices.availability
        kept = drawn[is_online[drawn]]
        if self._is_private or not isinstance(self.sampler, UniformSampler):
            return kept
        is_online[drawn] = False
        count = min(len(drawn) - len(kept), int(is_online.sum()))
        return np.union1d(kept, rng.choice(np.flatnonzero(is_online), count, replace=False))

    def _epochs(self, clients: np.ndarray) -> Any:
        return self.epochs if self.devices.epochs is None else self.devices.epochs[clients]

    def _seconds(self, clients: np.ndarray) -> np.ndarray:
        """Without speeds, all take the same time."""
        speed, bandwidth = self.devices.speed, self.devices.bandwidth
        seconds = np.full(len(clients), float(not self.devices.keep_time))
        if speed is not None and self.steps and self._is_private:
            # Padding counts, so that who is late doesn't depend on anyone's data.
            seconds += self.steps * self.batch_size / speed[clients]
        elif speed is not None:
            work = self.batch_size, self._epochs(clients), self.steps
            seconds += _batching.examples(self.data.sizes[clients], *work) / speed[clients]
        if bandwidth is not None and self.design:
            seconds += sum(self.design.traffic) / bandwidth[clients]
        return seconds

    @property
    def _deadline(self) -> float:
        return self.devices.deadline or math.inf

    @functools.cached_property
    def _buffered(self) -> timeline.Buffered | None:
        if not (self.design and self.design.buffer):
            return None
        at_work = getattr(self.sampler, "clients_per_round", None) or len(self.drawn(0))
        sizes = len(self.data), at_work, self.design.buffer
        return timeline.Buffered(self._invited, self._seconds, self._deadline, *sizes)

    def turn(self, round: int) -> RoundPlan:
        if self._buffered:
            return self._buffered.turn(round)
        return timeline.together(self._invited(round), self._seconds, self._deadline)

    @functools.cached_property
    def _kept(self) -> dict[int, Cohort] | None:
        """`None` unless its cohorts are small, and follow from numbers alone."""
        sampler: Any = self.sampler
        is_plain = all(x is None for x in self.devices) and not self._buffered
        is_plain &= not isinstance(self.data, Remote)
        # Other samplers, and subclasses of these, may be equal and yet choose differently.
        if not is_plain or type(sampler) not in (UniformSampler, PoissonSampler, CyclicSampler):
            return None
        size, epochs, steps = self.batch_size, self.epochs, self.steps
        batches = steps or math.ceil(self.data.sizes.max() / size) * (epochs or 1)
        if sampler.clients_per_round * batches * size > _KEPT_PLACES:
            return None
        settings = sampler, size, epochs, steps, self.shuffle, self.seed, self.by_id
        known = _made.get(self.data)
        if known is None or known[0] != settings:
            known = _made[self.data] = settings, {}
        return known[1]

    def cohort(self, round: int) -> Cohort:
        if self._kept is None or round >= _KEPT_ROUNDS:
            return self._cohort(round)
        return self._kept.get(round) or self._kept.setdefault(round, self._cohort(round))

    def _cohort(self, round: int) -> Cohort:
        turn, seed = self.turn(round), (self.seed, round) if self.shuffle else None
        work = {"epochs": self._epochs(turn.clients), "steps": self.steps, "seed": seed}
        return Cohort(
            turn, _dataset.cohort_by_id(self._keyed, turn.clients, self.batch_size, **work)
        )


class ReadAhead(futures.ThreadPoolExecutor):
    """Brings a coming round's examples into the operating system's cache, if they are in files."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(1, "tff-jax-data")
        self._schedule = schedule
        self._reading: futures.Future[None] | None = None

    def start(self, round: int) -> None:
        data, is_idle = self._schedule.data, not self._reading or self._reading.done()
        if is_idle and not isinstance(data, Remote) and _dataset.rows_of(data).table.is_in_files:
            with contextlib.suppress(IndexError):  # That round may never come.
                self._reading = self.submit(_read, data, self._schedule.turn(round).clients)


def _read(data: FederatedData, clients: np.ndarray) -> None:
    rows = _dataset.rows_of(data, clients)
    for _ in rows.at(np.argsort(rows.numbers)).pieces(*rows.table.numeric):
        pass


def default_sampler(
    privacy: Privacy | None, population: int, count: int | None, seed: int
) -> Sampler:
    """Uniform; or, for a private algorithm, the kind that its accounting does best with."""
    if privacy is None:
        return UniformSampler(population, population if count is None else count, seed=seed)
    kind = CyclicSampler if privacy.tree else PoissonSampler
    return kind(population, round(privacy.clients_per_round) if count is None else count, seed=seed)
