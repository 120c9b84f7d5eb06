"""Choose each round's cohort, from the seed and the round's number alone."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_jax._support import checks

Sampler = Callable[[int], Any]  # From a round, counted from 0, to positions in `data.ids`.


@dataclasses.dataclass(frozen=True)
class _Sampler:
    population: int
    clients_per_round: int
    _: dataclasses.KW_ONLY
    seed: int = 0
    dropout: float = 0.0  # The chance that a chosen client fails to take part.

    def __post_init__(self) -> None:
        checks.integer("The population", self.population)
        name = f"With {self.population:,} clients, clients_per_round"
        checks.integer(name, self.clients_per_round, 1, self.population)
        checks.seed(self.seed)
        checks.number("dropout", self.dropout, "[0, 1)")

    def __call__(self, round: int) -> np.ndarray:
        """The positions of the cohort's clients, in ascending order."""
        rng = np.random.default_rng([self.seed, checks.integer("round", round, 0), 1])
        chosen = np.sort(self._choose(rng, round))
        return chosen[rng.random(len(chosen)) >= self.dropout]

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        raise NotImplementedError


class UniformSampler(_Sampler):
    """Exactly `clients_per_round` different clients, all equally likely."""

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        return rng.choice(self.population, self.clients_per_round, replace=False)


class PoissonSampler(_Sampler):
    """Takes each client independently, `clients_per_round` on average. A cohort may be empty."""

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        count = rng.binomial(self.population, self.clients_per_round / self.population)
        return rng.choice(self.population, count, replace=False)


class CyclicSampler(_Sampler):
    """Goes through the clients in a new order every `period` rounds, taking none twice in that."""

    @property
    def period(self) -> int:
        return self.population // self.clients_per_round

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        cycle, step = divmod(round, self.period)
        start = step * self.clients_per_round
        return _order(self.population, self.seed, cycle)[start : start + self.clients_per_round]


@functools.lru_cache(maxsize=2)
def _order(population: int, seed: int, cycle: int) -> np.ndarray:
    return np.random.default_rng([seed, cycle, 2]).permutation(population)


class WeightedSampler(_Sampler):
    """Draws different clients one after another, each in proportion to its weight."""

    def __init__(
        self, weights: Any, clients_per_round: int, *, seed: int = 0, dropout: float = 0.0
    ) -> None:
        weights = np.asarray(weights, float)
        if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("weights must have a finite number, 0 or more, for each client.")
        super().__init__(len(weights), clients_per_round, seed=seed, dropout=dropout)
        if np.count_nonzero(weights) < clients_per_round:
            raise ValueError(f"Fewer than {clients_per_round} clients have a weight above zero.")
        self._chances = weights / weights.sum()

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        return rng.choice(self.population, self.clients_per_round, replace=False, p=self._chances)


def usual_size(sampler: Sampler) -> int | None:
    """Two standard deviations above the mean size of its cohorts, if that is known."""
    if not isinstance(sampler, _Sampler):
        return None
    most = sampler.population if isinstance(sampler, PoissonSampler) else sampler.clients_per_round
    mean = sampler.clients_per_round * (1 - sampler.dropout)
    return min(math.ceil(mean + 2 * math.sqrt(mean * (1 - mean / most))), most)
