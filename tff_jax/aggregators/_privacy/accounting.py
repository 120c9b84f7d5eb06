"""The privacy that a run spends, and the noise that keeps it within a limit."""

import dataclasses
from collections.abc import Callable, Sequence

from tff_jax._support import checks
from tff_jax.aggregators._base import Aggregator
from tff_jax.aggregators._privacy import calibration, composition, ledger
from tff_jax.aggregators._privacy.ledger import Ledger
from tff_jax.aggregators._privacy.mechanism import DpEvent, Limit, Mechanism
from tff_jax.data._samplers import Sampler, UniformSampler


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
    replacing one under a `UniformSampler`, and by emptying one under a `CyclicSampler`. The first
    two amplify privacy only if their cohorts are secret. `train` makes them so, and in a loop of
    your own a sampler needs `seed=None`. Dropout and availability don't lower epsilon, since who is
    missing is no secret in practice.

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
    mechanism = _mechanism_of(aggregator, accountant)
    _check(mechanism, sampler, rounds, delta)
    spending = ledger.spending(mechanism, sampler, rounds)
    return ledger.epsilon([[spending]], delta, mechanism.accountant)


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
    # A small multiplier suits any `count_noise`. The search only needs the kind of mechanism.
    mechanism = _mechanism_of(make(1e-3), accountant)
    return least_noise(with_limit(mechanism, target, delta), sampler, rounds)


def with_limit(mechanism: Mechanism, epsilon: float, delta: float) -> Mechanism:
    """Returns the mechanism with an epsilon that its runs may not exceed."""
    limit = Limit(checks.number("The target epsilon", epsilon), delta)
    return dataclasses.replace(mechanism, limit=limit)


def least_noise(
    mechanism: Mechanism, sampler: Sampler, rounds: int, earlier: Sequence[Ledger] = ()
) -> float:
    """Finds the noise multiplier that keeps a run and the `earlier` ones within its limit."""
    limit = mechanism.limit
    assert limit
    _check(mechanism, sampler, rounds, limit.delta)
    spending = ledger.spending(mechanism, sampler, rounds)

    def event(noise_multiplier: float) -> DpEvent:
        return ledger.event([*earlier, [spending._replace(noise_multiplier=noise_multiplier)]])

    most = calibration.MOST_NOISE
    if composition.epsilon(event(most), limit.delta, mechanism.accountant) <= limit.epsilon:
        return calibration.least_noise(event, limit, mechanism.accountant)
    if earlier:
        spent = ledger.epsilon(earlier, limit.delta, mechanism.accountant)
        raise checks.Unsuitable(
            f"The run that this one starts from spent epsilon {spent:.3g}, which counts toward the "
            f"{limit.epsilon:g}. Raise --epsilon or epsilon= to what both may spend."
        )
    raise ValueError(
        f"No noise multiplier up to {most:g} reaches epsilon {limit.epsilon:g} in {rounds} rounds. "
        "Raise epsilon or delta, or run fewer rounds."
    )


def default_delta(population: int) -> float:
    """Returns a delta that is well below one over the population."""
    return min(1e-5, 0.1 / max(population, 1))


def check_accountant(accountant: str, sampler: Sampler) -> None:
    """Refuses an unknown accountant, or one that can't account for the sampler."""
    if accountant not in ("rdp", "pld"):
        raise ValueError(f"accountant must be 'rdp' or 'pld', got {accountant!r}.")
    if accountant == "pld" and isinstance(sampler, UniformSampler):
        raise checks.Unsuitable(
            "The PLD accountant can't account for uniform sampling. Use Poisson or cyclic "
            "sampling, or the accountant rdp."
        )


def _mechanism_of(aggregator: Aggregator, accountant: str | None) -> Mechanism:
    """Returns the aggregator's mechanism, with another accountant if one is given."""
    mechanism = aggregator.privacy
    if mechanism is None:
        raise ValueError(
            "The aggregator adds no noise, so it has no epsilon. Use aggregators.gaussian or "
            "aggregators.tree_aggregation."
        )
    return dataclasses.replace(mechanism, accountant=accountant or mechanism.accountant)


def _check(mechanism: Mechanism, sampler: Sampler, rounds: int, delta: float) -> None:
    checks.number("delta", delta, "(0, 1)")
    mechanism.check_run(sampler, checks.integer("rounds", rounds, 0))
    check_accountant(mechanism.accountant, sampler)
