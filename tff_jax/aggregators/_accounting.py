"""The privacy that a run spends, and the noise that keeps it within a budget."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from tff_jax._support import checks
from tff_jax.aggregators import _ledger
from tff_jax.aggregators._base import Aggregator, Privacy
from tff_jax.aggregators._ledger import Ledger, Spending
from tff_jax.data._samplers import CyclicSampler, PoissonSampler, Sampler, UniformSampler


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limited(Privacy):
    """A mechanism whose noise was chosen for an epsilon, which a run may then not exceed."""

    epsilon: float
    delta: float


def epsilon(
    aggregator: Aggregator,
    sampler: Sampler,
    rounds: int,
    delta: float,
    *,
    accountant: str | None = None,
) -> float:
    """The privacy that a run spends. It needs the extra `privacy`.

    Neighbouring datasets differ by adding or removing a client under a `PoissonSampler`, by
    replacing one under a `UniformSampler`, and by emptying one under a `CyclicSampler`. Dropout
    and availability earn no credit, since who is missing is no secret in practice. The first two
    samplers earn theirs from secret cohorts: `train` sees to that, and in a loop of your own,
    `seed=None` does.

    Mironov, "Rényi Differential Privacy" (2017).

    Args:
        aggregator: A private one, or one that nests it.
        sampler: One of those three, which draws the run's cohorts.
        rounds: How many are run.
        delta: The chance that the guarantee fails. Keep it well below one over the population.
        accountant: "rdp" for Rényi accounting, or "pld" for the privacy loss distribution, which is
            tighter and slower, and takes no `UniformSampler`. By default "rdp", unless
            `private_mean` was given the other.

    Returns:
        Epsilon, with one client as the unit of privacy.

    Example:
        >>> from tff_jax import aggregators, data
        >>> private, sampler = aggregators.gaussian(1.0, 1.0, 100), data.PoissonSampler(10_000, 100)
        >>> round(aggregators.epsilon(private, sampler, 1000, 1e-5), 1)
        2.1
    """
    return _epsilon(_mechanism(aggregator), sampler, rounds, delta, accountant)


def noise_for_epsilon(
    make: Callable[[float], Aggregator],
    sampler: Sampler,
    rounds: int,
    delta: float,
    target: float,
    *,
    accountant: str | None = None,
) -> float:
    """Finds the least noise with which a run stays within an epsilon. It needs the extra `privacy`.

    Args:
        make: From a noise multiplier, the private aggregator.
        sampler: Draws the run's cohorts, as for `epsilon`.
        rounds: How many are run.
        delta: The chance that the guarantee fails.
        target: The epsilon to spend.
        accountant: "rdp" or "pld", as for `epsilon`.

    Returns:
        The noise multiplier, to 0.1%.

    Example:
        >>> from tff_jax import aggregators, data
        >>> def make(noise):
        ...     return aggregators.gaussian(noise, 1.0, 100)
        >>> sampler = data.PoissonSampler(10_000, 100)
        >>> round(aggregators.noise_for_epsilon(make, sampler, 1000, 1e-5, target=2.1), 1)
        1.0
    """
    privacy = _mechanism(make(1e-3))
    privacy = dataclasses.replace(privacy, accountant=accountant or privacy.accountant)
    return least_noise(limited(privacy, target, delta), sampler, rounds)


def limited(privacy: Privacy, epsilon: float, delta: float) -> Limited:
    epsilon = checks.number("The target epsilon", epsilon)
    fields: dict[str, Any] = dataclasses.asdict(privacy) | {"epsilon": epsilon, "delta": delta}
    return Limited(**fields)


def least_noise(
    limit: Limited, sampler: Sampler, rounds: int, earlier: Sequence[Ledger] = ()
) -> float:
    """The noise multiplier with which a run, after the `earlier` ones, stays within the limit."""
    target = limit.epsilon
    low = 1e-2
    high = 1e4

    def spent(multiplier: float) -> float:
        noisy = dataclasses.replace(limit, noise_multiplier=multiplier)
        return _epsilon(noisy, sampler, rounds, limit.delta, None, earlier)

    if spent(high) > target:
        if earlier:
            before = _ledger.composed(earlier, limit.delta, limit.accountant)
            raise checks.Unsuitable(
                f"The run that this one starts from spent epsilon {before:.3g}, which counts "
                f"toward the {target:g}. Raise --epsilon or epsilon= to what both may spend."
            )
        raise ValueError(
            f"No noise multiplier up to {high:g} reaches epsilon {target:g} in {rounds} rounds. "
            "Raise epsilon or delta, or run fewer rounds."
        )
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if spent(middle) > target else (low, middle)
    return high


def _mechanism(aggregator: Aggregator) -> Privacy:
    if aggregator.privacy is None:
        raise ValueError(
            "The aggregator adds no noise, so it has no epsilon. Use aggregators.gaussian or "
            "aggregators.tree_aggregation."
        )
    return aggregator.privacy


def default_delta(population: int) -> float:
    return min(1e-5, 0.1 / max(population, 1))


def accountable(sampler: Sampler) -> None:
    if type(sampler) not in (PoissonSampler, UniformSampler, CyclicSampler):
        raise ValueError(
            f"There is no privacy accounting for {type(sampler).__name__}. Use a PoissonSampler, "
            "a UniformSampler or a CyclicSampler."
        )


def check_sampling(privacy: Privacy, sampler: Any, rounds: int) -> None:
    """Refuses a sampler for which the accounting does not hold."""
    if privacy.tree and type(sampler) is not CyclicSampler:
        raise ValueError(
            "Tree aggregation lets each client take part only once in a tree, which "
            f"{type(sampler).__name__} does not ensure. Use a CyclicSampler."
        )
    accountable(sampler)
    period, restart = sampler.period if privacy.tree else None, privacy.restart_every
    if period and restart != period and rounds > min(period, restart or period):
        raise ValueError(
            f"The sampler comes back to the same clients after {period} rounds, so the tree must "
            f"restart then: pass restart_every={period} to tree_aggregation."
        )


def check_accountant(accountant: str, sampler: str) -> None:
    if accountant not in ("rdp", "pld"):
        raise ValueError(f"accountant must be 'rdp' or 'pld', got {accountant!r}.")
    if accountant == "pld" and sampler == UniformSampler.__name__:
        raise checks.Unsuitable(
            "The PLD accountant can't account for uniform sampling. Use Poisson or cyclic "
            "sampling, or the accountant rdp."
        )


def _epsilon(
    privacy: Privacy,
    sampler: Any,
    rounds: int,
    delta: float,
    accountant: str | None,
    earlier: Sequence[Ledger] = (),
) -> float:
    checks.number("delta", delta, "(0, 1)")
    check_sampling(privacy, sampler, checks.integer("rounds", rounds, 0))
    accountant = accountant or privacy.accountant
    check_accountant(accountant, type(sampler).__name__)
    return _ledger.composed([*earlier, [spending(privacy, sampler, rounds)]], delta, accountant)


def spending(privacy: Privacy, sampler: Any, rounds: int) -> Spending:
    sizes = int(sampler.population), int(sampler.clients_per_round)
    return Spending(privacy.noise_multiplier, privacy.tree, type(sampler).__name__, *sizes, rounds)
