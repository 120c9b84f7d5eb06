"""Who takes part in each round, and with which batches."""

import contextlib
import dataclasses
import functools
from concurrent import futures
from typing import NamedTuple

import numpy as np

from tff_jax.aggregators._base import Privacy
from tff_jax.data import _dataset
from tff_jax.data._dataset import FederatedData
from tff_jax.data._samplers import CyclicSampler, PoissonSampler, Sampler, UniformSampler
from tff_jax_executor import api


class Cohort(NamedTuple):
    clients: np.ndarray  # Positions in `data.ids`.
    batches: api.ClientArray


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

    def clients(self, round: int) -> np.ndarray:
        try:
            chosen = self.sampler(round)
        except (LookupError, StopIteration) as error:
            raise IndexError(
                f"The sampler has no cohort for round {round}, counted from 0 ({error!r}). Give it "
                "one for each round, or run fewer rounds."
            ) from error
        return _dataset.positions(self.data, chosen)

    def cohort(self, round: int) -> Cohort:
        clients, seed = self.clients(round), (self.seed, round) if self.shuffle else None
        work = {"epochs": self.epochs, "steps": self.steps, "seed": seed}
        return Cohort(clients, _dataset.cohort_by_id(self._keyed, clients, self.batch_size, **work))


class ReadAhead(futures.ThreadPoolExecutor):
    """Brings a coming round's examples into the operating system's cache, if they are in files."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(1, "tff-jax-data")
        self._schedule = schedule
        self._reading: futures.Future[None] | None = None

    def start(self, round: int) -> None:
        data, is_idle = self._schedule.data, not self._reading or self._reading.done()
        if is_idle and _dataset.rows_of(data).table.is_in_files:
            with contextlib.suppress(IndexError):  # That round may never come.
                self._reading = self.submit(_read, data, self._schedule.clients(round))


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
