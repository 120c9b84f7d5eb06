"""Samplers, which choose each round's cohort from its number and a seed or a secret."""

import copy
import dataclasses
import functools
import math
import secrets
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tff_jax._support import checks
from tff_jax.data._streams import Stream

Sampler = Callable[[int], ArrayLike]  # From a round, counted from 0, to positions in `data.ids`.


@dataclasses.dataclass(frozen=True)
class SeededSampler:
    """What the built-in samplers share: their settings, each round's generator, and dropout."""

    population: int
    clients_per_round: int
    _: dataclasses.KW_ONLY
    seed: int | None = 0
    dropout: float = 0.0
    _entropy: int = dataclasses.field(init=False, repr=False)  # The seed, or a secret.

    def __post_init__(self) -> None:
        checks.integer("The population", self.population)
        name = f"With {self.population:,} clients, clients_per_round"
        checks.integer(name, self.clients_per_round, 1, self.population)
        entropy = new_secret() if self.seed is None else checks.seed(self.seed)
        object.__setattr__(self, "_entropy", entropy)
        checks.number("dropout", self.dropout, "[0, 1)")

    def __call__(self, round: int) -> np.ndarray:
        """The positions of the cohort's clients, in ascending order."""
        round = checks.integer("round", round, 0)
        if self.clients_per_round == self.population and not self.dropout and is_builtin(self):
            return np.arange(self.population)  # Seeding a generator takes as long as a small round.
        rng = np.random.default_rng([self._entropy, round, Stream.COHORT])
        chosen = np.sort(self._choose(rng, round))
        if not self.dropout:
            return chosen
        return chosen[rng.random(len(chosen)) >= self.dropout]

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        raise NotImplementedError


class UniformSampler(SeededSampler):
    """Chooses different clients, all equally likely.

    Calling it with a round, counted from 0, gives the cohort's positions in `data.ids`.

    Args:
        population: The number of all clients.
        clients_per_round: Exactly so many are chosen.
        seed: With the round, all that a cohort depends on. `None` takes a secret from the operating
            system, as a private `train` always does, and a private loop of your own needs.
        dropout: The chance that a chosen client fails to take part.
    """

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        return rng.choice(self.population, self.clients_per_round, replace=False)


class PoissonSampler(SeededSampler):
    """Takes each client independently, as privacy accounting likes best.

    Calling it with a round, counted from 0, gives the cohort's positions in `data.ids`.

    Args:
        population: The number of all clients.
        clients_per_round: The mean size of a cohort. One may be empty.
        seed: With the round, all that a cohort depends on. `None` takes a secret from the operating
            system, as a private `train` always does, and a private loop of your own needs.
        dropout: The chance that a chosen client fails to take part.
    """

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        count = rng.binomial(self.population, self.clients_per_round / self.population)
        return rng.choice(self.population, count, replace=False)


class CyclicSampler(SeededSampler):
    """Goes through the clients in a new order every `period` rounds, taking none twice in that.

    Calling it with a round, counted from 0, gives the cohort's positions in `data.ids`.

    Args:
        population: The number of all clients.
        clients_per_round: Exactly so many are chosen.
        seed: With the round, all that a cohort depends on. `None` takes a secret from the operating
            system, as a private `train` always does, and a private loop of your own needs.
        dropout: The chance that a chosen client fails to take part.
    """

    @property
    def period(self) -> int:
        """The rounds in one pass over the clients."""
        return self.population // self.clients_per_round

    def _choose(self, rng: np.random.Generator, round: int) -> np.ndarray:
        cycle, step = divmod(round, self.period)
        start = step * self.clients_per_round
        return _order(self.population, self._entropy, cycle)[start : start + self.clients_per_round]


@functools.lru_cache(maxsize=2)
def _order(population: int, seed: int, cycle: int) -> np.ndarray:
    return np.random.default_rng([seed, cycle, Stream.CYCLE_ORDER]).permutation(population)


class WeightedSampler(SeededSampler):
    """Draws different clients one after another, each in proportion to its weight.

    Calling it with a round, counted from 0, gives the cohort's positions in `data.ids`.

    If the weights are the clients' sizes, `train` divides each size in the mean by the client's
    chance to be drawn, so that size counts once.

    Args:
        weights: One for each client, such as `data.sizes`.
        clients_per_round: Exactly so many are chosen.
        seed: With the round, all that a cohort depends on.
        dropout: The chance that a chosen client fails to take part.
    """

    def __init__(
        self,
        weights: ArrayLike,
        clients_per_round: int,
        *,
        seed: int | None = 0,
        dropout: float = 0.0,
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


def is_builtin(sampler: Sampler) -> bool:
    """Whether its cohorts are sure to follow from the round alone. A subclass's may not."""
    return type(sampler) in (UniformSampler, PoissonSampler, CyclicSampler, WeightedSampler)


def new_secret() -> int:
    """Returns as many bits as NumPy's generator takes, from the operating system."""
    return secrets.randbits(128)


def with_secret(sampler: SeededSampler, secret: int) -> SeededSampler:
    """Returns a copy whose cohorts follow from `secret`, and not from its seed."""
    other = copy.copy(sampler)
    object.__setattr__(other, "_entropy", secret)
    return other


def settings_of(sampler: SeededSampler) -> dict[str, object]:
    """Returns a sampler's arguments, by name. They don't show a secret."""
    given = [field.name for field in dataclasses.fields(sampler) if field.init]
    return {name: getattr(sampler, name) for name in given}


def shares_of(sampler: WeightedSampler) -> np.ndarray:
    """Returns each client's chance to be the first that is drawn."""
    return sampler._chances


def usual_size(sampler: Sampler) -> int | None:
    """Returns a cohort size two standard deviations above the mean, if the mean is known."""
    if not isinstance(sampler, SeededSampler):
        return None
    # The size is binomial, with this many trials.
    most = sampler.population if isinstance(sampler, PoissonSampler) else sampler.clients_per_round
    mean = sampler.clients_per_round * (1 - sampler.dropout)
    deviation = math.sqrt(mean * (1 - mean / most))
    return min(math.ceil(mean + 2 * deviation), most)


def largest_size(sampler: SeededSampler) -> int:
    """Returns a size that cohorts all but never pass: eight deviations, plus a margin."""
    mean = sampler.clients_per_round
    if isinstance(sampler, PoissonSampler):
        return min(int(mean + 8 * mean**0.5 + 12), sampler.population)
    return mean
