"""What a privacy mechanism supplies: its noise, its `DpEvent`, its unit and its samplers."""

import abc
import dataclasses
from types import ModuleType
from typing import Any, ClassVar, Self

import jax

from tff_jax._support import checks
from tff_jax._support.aliases import Tree
from tff_jax.data._samplers import (
    CyclicSampler,
    PoissonSampler,
    Sampler,
    SeededSampler,
    UniformSampler,
)
from tff_jax_executor import api

DpEvent = Any  # A `dp_accounting.DpEvent`. That library is an extra, so it is imported on use.


def dp_accounting() -> ModuleType:
    """Imports the library `dp-accounting`, or says how to install it."""
    return checks.extra("dp_accounting", "privacy", "Privacy accounting")


@dataclasses.dataclass(frozen=True)
class Limit:
    """The most that a run may spend, where its noise was chosen for an epsilon."""

    epsilon: float
    delta: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mechanism(abc.ABC):
    """A way to make a sum of clipped values private. An aggregator has it as its `privacy`.

    A subclass gives its `name`, `noise` and `event`, and overrides the other members where the
    defaults don't hold. Any fields that it adds are stored in a run's `config.json`.

    Attributes:
        noise_multiplier: The scale of the noise over the clipping norm.
        clients_per_round: The expected size of a cohort, by which the noised sum is divided.
        accountant: The one that reports its epsilon by default: "rdp" or "pld".
        limit: What its noise was chosen for, if it was chosen for an epsilon.
        name: What `--mechanism` and stored ledgers call it, so it can never change.
        samplers: The kinds for which its accounting holds. The first is the default.
        mark: The name by which the executor knows the step that adds its noise. A server of real
            sites draws the noise of `api.noise.INDEPENDENT` itself, and refuses any other.
        refusal_at_sites: Why it can't run at real sites, or `None` if it can.
    """

    noise_multiplier: float
    clients_per_round: float
    accountant: str = "rdp"
    limit: Limit | None = None

    name: ClassVar[str]
    samplers: ClassVar[tuple[type[SeededSampler], ...]] = (
        PoissonSampler,
        UniformSampler,
        CyclicSampler,
    )
    mark: ClassVar[str] = api.noise.CORRELATED
    refusal_at_sites: ClassVar[str | None] = (
        "This mechanism's noise follows from a key, and a server of sites keeps none. Use the "
        "default one: aggregators.gaussian, or leave --mechanism out."
    )

    @abc.abstractmethod
    def noise(self, key: jax.Array, round: jax.Array, like: Tree) -> Tree:
        """Draws one round's noise in JAX, for a noise multiplier and a clipping norm of 1.

        Args:
            key: The run's key, which is the same in every round.
            round: Counted from 0.
            like: The sum that the noise is for.
        """

    @classmethod
    @abc.abstractmethod
    def event(cls, noise_multiplier: float, rounds: int) -> DpEvent:
        """Describes what `rounds` rounds in a row release of a client that is in one of them.

        The client's value has an L2 norm of at most 1. The ledger adds the sampling and composes
        the rounds. The accountant "pld" gives the Rényi bound for any event but a Gaussian.
        """

    @classmethod
    def for_sampler(cls, sampler: SeededSampler, noise_multiplier: float) -> Self:
        """Makes the mechanism for the cohorts that `sampler` draws."""
        cohort = sampler.clients_per_round * (1 - sampler.dropout)
        return cls(noise_multiplier=noise_multiplier, clients_per_round=cohort)

    @classmethod
    def check_sampler(cls, sampler: Sampler) -> None:
        """Refuses a kind of sampler for which the accounting does not hold."""
        if type(sampler) not in cls.samplers:  # A subclass might draw in any way.
            *others, last = (f"a {kind.__name__}" for kind in cls.samplers)
            suitable = f"{', '.join(others)} or {last}" if others else last
            raise ValueError(
                f"There is no privacy accounting for {type(sampler).__name__}. Use {suitable}."
            )

    def check_run(self, sampler: Sampler, rounds: int) -> None:
        """Refuses a run for which the accounting does not hold."""
        self.check_sampler(sampler)

    def adaptive_noise(self) -> tuple[float, float]:
        """Divides the noise between the values and the count that a quantile learns from.

        Returns:
            The values' noise multiplier, and the scale of the count's noise.
        """
        raise ValueError(
            f"The mechanism {self.name} can't adapt its clipping, so clip_norm must be a number."
        )

    def unit(self, client: str) -> str:
        """Says whom the guarantee protects, given the words for one of the run's clients."""
        return client

    def own_settings(self) -> dict[str, Any]:
        """Returns the fields that the subclass has added, by name."""
        common = {field.name for field in dataclasses.fields(Mechanism)}
        names = [field.name for field in dataclasses.fields(self) if field.name not in common]
        return {name: getattr(self, name) for name in names}

    def __post_init__(self) -> None:
        for name, interval in ("noise_multiplier", "[0, inf)"), ("clients_per_round", "(0, inf)"):
            # As a plain float, which JSON can hold.
            object.__setattr__(self, name, checks.number(name, getattr(self, name), interval))
