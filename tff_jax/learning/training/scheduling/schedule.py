"""Who takes part in each round, and with which batches."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import numpy as np

from tff_jax._support import checks
from tff_jax.aggregators._privacy.mechanism import Mechanism
from tff_jax.data import _batching, _dataset, _samplers
from tff_jax.data._dataset import FederatedData
from tff_jax.data._samplers import Sampler, UniformSampler, WeightedSampler
from tff_jax.data._streams import Stream
from tff_jax.learning.algorithms.algorithm import TracedRound
from tff_jax.learning.training.federations import Federation, federation_of
from tff_jax.learning.training.federations.protocol import Cohort, LocalWork
from tff_jax.learning.training.scheduling import timeline
from tff_jax.learning.training.scheduling.timeline import RoundPlan
from tff_jax.learning.training.scheduling.world import Devices
from tff_jax_executor import api


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """Gives each round's cohort, from these settings and the round alone. So a run can resume.

    Rounds are counted from 0 here.

    Attributes:
        data: The clients.
        sampler: It chooses among them.
        batch_size: The examples in a local step.
        epochs: The local work of a round, unless `steps` or `devices` gives that.
        steps: The local work of a round, as a number of batches.
        shuffle: Whether each epoch has the examples in a new order.
        seed: Of the shuffling, and of who is online.
        devices: The clients' simulated speeds, availability and epochs.
        traced_round: The algorithm's round, which knows its bytes, its buffer and its attack.
        seeded_by: The same examples under other ids, if those are to seed the clients' shuffling
            and their keys.
    """

    data: FederatedData
    sampler: Sampler
    batch_size: int
    epochs: int | None = None
    steps: int | None = None
    shuffle: bool = True
    seed: int = 0
    devices: Devices = dataclasses.field(default_factory=Devices)
    traced_round: TracedRound | None = None
    seeded_by: FederatedData | None = None

    @functools.cached_property
    def federation(self) -> Federation:
        return federation_of(self.data)

    @property
    def buffer_size(self) -> int | None:
        """The updates that the server waits for, if the algorithm is asynchronous."""
        return self.traced_round.buffer if self.traced_round else None

    def check(self) -> None:
        """Refuses now what would otherwise fail in the first round."""
        population = len(self.data)
        sampled_from = getattr(self.sampler, "population", population)
        if sampled_from != population:
            raise ValueError(f"The sampler has {sampled_from} clients, and the data {population}.")
        # An empty cohort is enough to have the batch size, the epochs and the steps checked.
        self.data.cohort([], self.batch_size, epochs=self.epochs, steps=self.steps)
        attack = self.traced_round.attack if self.traced_round else None
        if attack and attack.population != population:
            raise ValueError(
                f"The attack has {attack.population} clients, and the data {population}."
            )
        if self.buffer_size or self.devices.deadline or self.devices.availability is not None:
            self._check_turnout(needed=self.buffer_size or 1)

    def with_secret(self, secret: int | None) -> "Schedule":
        """Returns a schedule whose cohorts follow from `secret`, if there is one, not a seed."""
        if secret is None:
            return self
        assert isinstance(self.sampler, _samplers.SeededSampler)
        return dataclasses.replace(self, sampler=_samplers.with_secret(self.sampler, secret))

    def sampled(self, round: int) -> np.ndarray:
        """Returns the positions of the clients that the sampler chooses."""
        try:
            chosen = self.sampler(round)
        except (LookupError, StopIteration) as error:
            raise IndexError(
                f"The sampler has no cohort for round {round}, counted from 0 ({error!r}). Give it "
                "one for each round, or run fewer rounds."
            ) from error
        return _dataset.positions(self.data, chosen)

    def plan(self, round: int) -> RoundPlan:
        """Returns whose updates the round takes, and how long it lasts."""
        if self._buffered:
            return self._buffered.plan(round)
        return timeline.synchronous(self._invited(round), self._seconds, self._deadline)

    def cohort(self, round: int, plan: RoundPlan | None = None) -> Cohort:
        """Returns the round's plan, unless that is given, with its clients' batches."""
        plan = plan or self.plan(round)
        return Cohort(plan, self._batches(plan.clients, (self.seed, round)))

    def batches(self, first: int, plans: Sequence[RoundPlan]) -> api.ClientArray:
        """Returns the batches of several rounds from `first` on, one cohort after another."""
        rounds = range(first, first + len(plans))
        salts = np.concatenate([_batching.salt_of((self.seed, round)) for round in rounds])
        counts = [len(plan.clients) for plan in plans]
        clients = np.concatenate([plan.clients for plan in plans])
        return self._batches(clients, _dataset.Salts(np.repeat(salts, counts)))

    @property
    def has_builtin_sampler(self) -> bool:
        return _samplers.is_builtin(self.sampler)

    @property
    def largest_cohort(self) -> int | None:
        """A size that cohorts all but never pass, if one is known."""
        if self.buffer_size:
            return self.buffer_size
        if self.has_builtin_sampler:
            assert isinstance(self.sampler, _samplers.SeededSampler)
            return _samplers.largest_size(self.sampler)
        return None

    @property
    def concurrency(self) -> int:
        """The clients that may still be at work when a round ends. Only a buffer leaves any."""
        return self._buffered.concurrency if self._buffered else 0

    @functools.cached_property
    def steps_of_clients(self) -> np.ndarray:
        """The number of batches that each client has in a round."""
        epochs = self._epochs(np.arange(len(self.data)))
        epochs = 1 if epochs is None else epochs
        return _batching.step_counts(self.data.sizes, self.batch_size, epochs, self.steps)

    @functools.cached_property
    def mean_steps(self) -> float:
        """The mean of those numbers, over the clients as they are sampled."""
        sampler = self.sampler
        shares = _samplers.shares_of(sampler) if isinstance(sampler, WeightedSampler) else None
        return float(np.average(self.steps_of_clients, weights=shares))

    def expected_sizes(self) -> tuple[float, float, float]:
        """Returns a cohort's mean size: as sampled, after dropout, and when the round ends.

        The last leaves out the clients that are offline or late.
        """
        sampler = self.sampler
        assert isinstance(sampler, _samplers.SeededSampler)
        after_dropout = sampler.clients_per_round * (1 - sampler.dropout)
        turnout = float(np.mean(self._availability() * self._are_in_time()))
        return sampler.clients_per_round, after_dropout, after_dropout * turnout

    @property
    def is_late_by_size(self) -> bool:
        """Whether some clients miss the deadline that might meet it with fewer examples."""
        return self.devices.speed is not None and not self.steps and not self._are_in_time().all()

    def _batches(self, clients: np.ndarray, seed: Any) -> api.ClientArray:
        work = LocalWork(
            batch_size=self.batch_size,
            epochs=self._epochs(clients),
            steps=self.steps,
            seed=seed if self.shuffle else None,
        )
        federation = self.federation if self.seeded_by is None else federation_of(self.seeded_by)
        return federation.cohort(clients, work)

    @functools.cached_property
    def _buffered(self) -> timeline.Buffered | None:
        if not self.buffer_size:
            return None
        return timeline.Buffered(
            invited=self._invited,
            seconds=self._seconds,
            deadline=self._deadline,
            population=len(self.data),
            concurrency=getattr(self.sampler, "clients_per_round", None) or len(self.sampled(0)),
            buffer_size=self.buffer_size,
        )

    def _invited(self, round: int) -> np.ndarray:
        """Returns the sampled clients that are online.

        Uniform sampling takes other online clients in place of the rest, unless the run is private,
        where that would void the accounting.
        """
        sampled = self.sampled(round)
        if self.devices.availability is None:
            return sampled
        rng = np.random.default_rng([self.seed, round, Stream.ONLINE_IN_ROUND])
        is_online = rng.random(len(self.data)) < self.devices.availability
        invited = sampled[is_online[sampled]]
        if self._is_private or not isinstance(self.sampler, UniformSampler):
            return invited
        is_online[sampled] = False
        others = np.flatnonzero(is_online)
        count = min(len(sampled) - len(invited), len(others))
        return np.union1d(invited, rng.choice(others, count, replace=False))

    def _epochs(self, clients: np.ndarray) -> Any:
        """Returns one number for all these clients, or an array of each one's own."""
        return self.epochs if self.devices.epochs is None else self.devices.epochs[clients]

    def _seconds(self, clients: np.ndarray) -> np.ndarray:
        """Returns the time that each needs for a round. Without a clock, all need the same."""
        if not self.devices.keep_time:
            return np.ones(len(clients))
        seconds = np.zeros(len(clients))
        if self.devices.speed is not None:
            seconds += self._examples(clients) / self.devices.speed[clients]
        if self.devices.bandwidth is not None and self.traced_round:
            seconds += sum(self.traced_round.traffic) / self.devices.bandwidth[clients]
        return seconds

    def _examples(self, clients: np.ndarray) -> int | np.ndarray:
        """Returns how many examples each goes through in a round."""
        if self.steps and self._is_private:
            # Padding counts here, so that who is late doesn't depend on anyone's data.
            return self.steps * self.batch_size
        sizes = self.data.sizes[clients]
        return _batching.examples(sizes, self.batch_size, self._epochs(clients), self.steps)

    def _availability(self) -> np.ndarray:
        availability = self.devices.availability
        return np.ones(len(self.data)) if availability is None else availability

    def _are_in_time(self) -> np.ndarray:
        return self._seconds(np.arange(len(self.data))) <= self._deadline

    def _check_turnout(self, needed: int) -> None:
        """Refuses a world in which too few clients can ever be online and in time."""
        is_able = self._are_in_time() & (self._availability() > 0)
        has_examples = self.data.sizes > 0
        useful = (is_able & has_examples).sum()
        if useful and is_able.sum() >= needed:
            return
        fastest = ""
        if self.devices.deadline:
            seconds = self._seconds(np.flatnonzero(has_examples))
            fastest = f" The fastest takes {seconds.min(initial=math.inf):.3g} s."
        raise checks.Unsuitable(
            f"A round needs {needed} of the {len(self.data)} clients, and only {useful} can take "
            f"part.{fastest} Lower any buffer, or raise the deadline or the availability."
        )

    @property
    def _deadline(self) -> float:
        return self.devices.deadline or math.inf

    @property
    def _is_private(self) -> bool:
        return bool(self.traced_round and self.traced_round.aggregator.privacy)


class ReadAhead(futures.ThreadPoolExecutor):
    """Brings a coming round's examples into the operating system's cache, if they are in files."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(max_workers=1, thread_name_prefix="tff-jax-data")
        self._schedule = schedule
        self._rows = schedule.federation.rows()
        self._reading: futures.Future[None] | None = None

    def start(self, round: int) -> None:
        """Begins to read that round's examples, unless it is still busy with an earlier round."""
        if self._rows is None or not self._rows.table.is_in_files:
            return
        if self._reading and not self._reading.done():
            return
        with contextlib.suppress(IndexError):  # The sampler may end before that round.
            clients = self._schedule.plan(round).clients
            self._reading = self.submit(_read, self._schedule.data, clients)


def _read(data: FederatedData, clients: np.ndarray) -> None:
    rows = _dataset.rows_of(data, clients).as_stored()
    for _ in rows.pieces(*rows.table.numeric):
        pass


def default_sampler(
    privacy: Mechanism | None, population: int, count: int | None, seed: int
) -> Sampler:
    """Returns a uniform sampler, or for a private algorithm the kind that suits its accounting."""
    if privacy is None:
        return UniformSampler(population, population if count is None else count, seed=seed)
    kind = privacy.samplers[0]
    return kind(population, round(privacy.clients_per_round) if count is None else count, seed=seed)
