"""The record of a run's private rounds, and the `DpEvent` that it amounts to."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tff_jax.aggregators._privacy import composition, registry
from tff_jax.aggregators._privacy.mechanism import DpEvent, Mechanism, dp_accounting
from tff_jax.data._samplers import (
    CyclicSampler,
    PoissonSampler,
    Sampler,
    SeededSampler,
    UniformSampler,
)

# The library's arithmetic fails outside these. Less noise counts as none, and more as the most.
_LEAST_NOISE = 1e-6
_MOST_NOISE = 1e6


class Spending(NamedTuple):
    """Consecutive rounds with the same settings. Checkpoints store these fields by name."""

    noise_multiplier: float
    mechanism: str  # Its name in the registry.
    sampler: str  # The name of its class.
    population: int
    clients_per_round: int
    rounds: int


Ledger = Sequence[Spending]  # All the rounds of one run, in their order.


def spending(mechanism: Mechanism, sampler: Sampler, rounds: int) -> Spending:
    """Returns the entry for so many rounds. The mechanism must have accepted the sampler."""
    assert isinstance(sampler, SeededSampler)
    return Spending(
        noise_multiplier=mechanism.noise_multiplier,
        mechanism=mechanism.name,
        sampler=type(sampler).__name__,
        population=int(sampler.population),
        clients_per_round=int(sampler.clients_per_round),
        rounds=rounds,
    )


def extended(ledger: Ledger, more: Spending) -> Ledger:
    """Returns the ledger with more rounds. They join its last entry if their settings match."""
    if ledger and ledger[-1]._replace(rounds=more.rounds) == more:
        return (*ledger[:-1], more._replace(rounds=ledger[-1].rounds + more.rounds))
    return (*ledger, more)


def rounds_in(ledger: Ledger) -> int:
    """Returns how many rounds the ledger counts."""
    return sum(entry.rounds for entry in ledger)


def to_json(ledger: Ledger) -> list[dict[str, Any]]:
    """Returns the ledger as checkpoints and `privacy.json` store it."""
    return [entry._asdict() for entry in ledger]


def from_json(entries: Sequence[dict[str, Any]]) -> Ledger:
    """Reads what `to_json` gave."""
    return [Spending(**entry) for entry in entries]


def epsilon(ledgers: Sequence[Ledger], delta: float, accountant: str) -> float:
    """Returns what the runs with these ledgers have spent together."""
    return composition.epsilon(event(ledgers), delta, accountant)


def event(ledgers: Sequence[Ledger]) -> DpEvent:
    """Returns all that these runs have released, in the form that `composition` takes.

    The runs' samplers may differ, since each one's bound also holds for emptying a client.
    """
    dp = dp_accounting()
    events = [
        dp.SelfComposedDpEvent(each, count)
        for ledger in ledgers
        for each, count in _events_of_a_run(ledger)
        if count > 0
    ]
    return dp.ComposedDpEvent(events)


_Events = Iterator[tuple[DpEvent, int]]  # Each event, with how often it happens.


def _events_of_a_run(ledger: Ledger) -> _Events:
    entries = [entry for entry in ledger if entry.rounds > 0]
    if len({entry.sampler for entry in entries}) > 1:
        raise ValueError(
            "The run's rounds were sampled in different ways, whose privacy guarantees are of "
            "different kinds. Go on with the sampler that it began with."
        )
    first_round = 0
    for entry in entries:
        if entry.noise_multiplier < _LEAST_NOISE:
            yield dp_accounting().NonPrivateDpEvent(), 1
        else:
            capped = entry._replace(noise_multiplier=min(entry.noise_multiplier, _MOST_NOISE))
            yield from _SAMPLING[entry.sampler](
                registry.named(entry.mechanism), capped, first_round
            )
        first_round += entry.rounds


def _poisson(mechanism: type[Mechanism], entry: Spending, first_round: int) -> _Events:
    """Neighbouring datasets differ by adding or removing a client."""
    rate = entry.clients_per_round / entry.population
    one_round = mechanism.event(entry.noise_multiplier, 1)
    yield dp_accounting().PoissonSampledDpEvent(rate, one_round), entry.rounds


def _uniform(mechanism: type[Mechanism], entry: Spending, first_round: int) -> _Events:
    """Neighbouring datasets differ by replacing a client, which moves the sum twice as far."""
    one_round = mechanism.event(entry.noise_multiplier / 2, 1)
    sampled = dp_accounting().SampledWithoutReplacementDpEvent(
        entry.population, entry.clients_per_round, one_round
    )
    yield sampled, entry.rounds


def _cyclic(mechanism: type[Mechanism], entry: Spending, first_round: int) -> _Events:
    """Neighbouring datasets differ by emptying a client, which is in one round of each pass."""
    period = entry.population // entry.clients_per_round
    # A pass that began under other settings counts again, from its start.
    whole_passes, further_rounds = divmod(first_round % period + entry.rounds, period)
    yield mechanism.event(entry.noise_multiplier, period), whole_passes
    if further_rounds > 0:
        yield mechanism.event(entry.noise_multiplier, further_rounds), 1


# How each kind of sampler turns a mechanism's event into those of a run.
_SAMPLING: dict[str, Callable[[type[Mechanism], Spending, int], _Events]] = {
    PoissonSampler.__name__: _poisson,
    UniformSampler.__name__: _uniform,
    CyclicSampler.__name__: _cyclic,
}
