"""A dataset as a source of cohorts for `federated_language.program` logic."""

import json
import weakref

import federated_language as fl
from federated_language import program

from tff_jax._support import checks
from tff_jax.data._dataset import FederatedData, cohort_type, digest
from tff_jax.data._samplers import UniformSampler
from tff_jax.data.tasks.stored import migration
from tff_jax.learning.training.scheduling.schedule import Schedule
from tff_jax_executor import api

VERSION = 2  # Of a saved iterator.


class DataSource(program.FederatedDataSource):
    """Uniform cohorts of a dataset, shuffled, as `train` would draw them.

    Args:
        data: The clients.
        batch_size: That of the algorithm.
        epochs: Of local work in a round; by default one.
        steps: Instead, the number of batches.
        seed: Of the sampling and the shuffling.
    """

    def __init__(
        self,
        data: FederatedData,
        batch_size: int,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self._data = data
        self._batch_size = batch_size
        self._epochs = epochs
        self._steps = steps
        self._seed = checks.seed(seed)
        self._name = f"{digest(data)} {batch_size} {epochs} {steps} {seed}"
        _sources.add(self)

    @property
    def federated_type(self) -> fl.FederatedType:
        """The type of a cohort, as an algorithm's `next` takes it."""
        return fl.FederatedType(cohort_type(self._data.batch_type(self._batch_size)), fl.CLIENTS)

    def iterator(self) -> program.FederatedDataSourceIterator:
        """An iterator at the first round, whose `select(k)` gives a cohort of `k` clients."""
        return SourceIterator(self, round=0)

    def _schedule(self, cohort_size: int | None, version: int) -> Schedule:
        population = len(self._data)
        if cohort_size is None:
            cohort_size = population
        return Schedule(
            data=self._data,
            sampler=UniformSampler(population, cohort_size, seed=self._seed),
            batch_size=self._batch_size,
            epochs=self._epochs,
            steps=self._steps,
            seed=self._seed,
            seeded_by=migration.iterator_seeding_data(version, self._data),
        )


# A saved iterator has no data, so `from_bytes` looks for its source among those that exist.
_sources: weakref.WeakSet[DataSource] = weakref.WeakSet()


class SourceIterator(program.FederatedDataSourceIterator):
    """Gives a source's cohorts in turn. Its bytes hold its round and its source's digest."""

    def __init__(self, source: DataSource, round: int, version: int = VERSION) -> None:
        self._source = source
        self._round = round
        self._version = version

    @property
    def federated_type(self) -> fl.FederatedType:
        return self._source.federated_type

    def select(self, k: int | None = None) -> api.ClientArray:
        """Returns the next round's cohort, of `k` clients or by default of all."""
        cohort = self._source._schedule(k, self._version).cohort(self._round)
        self._round += 1
        return cohort.batches

    def to_bytes(self) -> bytes:
        saved = {"version": self._version, "source": self._source._name, "round": self._round}
        return json.dumps(saved).encode()

    def resumed(self, content: bytes) -> "SourceIterator":
        """Returns the iterator that `content` was saved from, which must be of the same source."""
        saved = json.loads(content)
        if saved["version"] > VERSION or saved["source"] != self._source._name:
            raise ValueError("The saved iterator is of other data or settings than this source.")
        return SourceIterator(self._source, saved["round"], saved["version"])

    @classmethod
    def from_bytes(cls, buffer: bytes) -> "SourceIterator":
        for source in _sources:
            if source._name == json.loads(buffer)["source"]:
                return cls(source, round=0).resumed(buffer)
        raise ValueError(
            "To load this iterator, first make a DataSource with its data and settings."
        )
