"""Sets a private run up: its noise, its divisor and its budget, or its refusal."""

import math
from typing import NamedTuple

import jax
import numpy as np

from tff_jax._support import checks, trees
from tff_jax.aggregators import _accounting
from tff_jax.aggregators._accounting import Limited
from tff_jax.aggregators._base import Privacy
from tff_jax.aggregators._ledger import Ledger
from tff_jax.data._dataset import FederatedData, is_central
from tff_jax.data._remote import Remote
from tff_jax.learning.algorithms import algorithm as algorithms
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.models.model import Model
from tff_jax.learning.training.privacy import privacy_rules
from tff_jax.learning.training.privacy.budget import PrivacyAccountant
from tff_jax.learning.training.privacy.guarantee import EXEMPTIONS, MADE_UP_CLIENT, Guarantee
from tff_jax.learning.training.privacy.privacy_rules import Plan
from tff_jax.learning.training.scheduling.schedule import Schedule


class Terms(NamedTuple):
    """What `train` was given for a private run."""

    rounds: int
    delta: float | None
    accountant: str | None
    noise_seed: int | None
    public_encoding: bool
    per_client: bool
    chooses_a_round: bool
    client_column: str | None
    is_old: bool  # It began before runs had secrets, and goes on as it began.


class Prepared(NamedTuple):
    algorithm: Algorithm
    budget: PrivacyAccountant
    warning: str | None  # What an old run's epsilon doesn't cover.


def prepared(
    algorithm: Algorithm, schedule: Schedule, sets: dict[str, FederatedData], terms: Terms
) -> Prepared:
    privacy = algorithm.aggregator.privacy
    data = schedule.data
    assert privacy
    _accounting.check_sampling(privacy, schedule.sampler, terms.rounds)
    if terms.noise_seed is not None:
        algorithm = algorithms.with_noise_seed(algorithm, terms.noise_seed)
    is_simulated = _is_simulated(algorithm, data, terms.is_old)
    plan = Plan(
        algorithm=algorithm,
        schedule=schedule,
        sets=sets,
        is_simulated=is_simulated,
        public_encoding=terms.public_encoding,
        per_client=terms.per_client,
        chooses_a_round=terms.chooses_a_round,
    )
    findings = privacy_rules.uncovered(plan)
    if not terms.is_old:
        privacy_rules.refuse(findings)
        algorithm = _expecting_turnout(algorithm, privacy, schedule)
    before = Guarantee(
        epsilon=None,
        delta=_delta(privacy, len(data), terms),
        accountant=terms.accountant or privacy.accountant,
        unit=_unit(data, terms.client_column),
        is_simulated=is_simulated,
        exemptions=_exemptions(algorithm, terms),
        ledgers=() if terms.is_old else spent_before(algorithm.model),
    )
    budget = PrivacyAccountant(privacy, schedule.sampler, terms.rounds, before)
    warning = _old_warning(is_simulated, findings) if terms.is_old else None
    return Prepared(algorithm, budget, warning)


def spent_before(model: Model | None) -> tuple[Ledger, ...]:
    """The ledgers of the private runs that the model's first weights came from."""
    earlier = privacy_rules.earlier_run(model)
    return earlier.guarantee.ledgers if earlier and earlier.guarantee else ()


def _is_simulated(algorithm: Algorithm, data: FederatedData, is_old: bool) -> bool:
    has_seed = algorithms.noise_seed_of(algorithm) is not None
    if isinstance(data, Remote):
        if has_seed:
            raise checks.Unsuitable(
                "At sites the noise is always secret. Leave out --noise-seed or noise_seed=."
            )
        return False
    if has_seed or is_old:
        return True
    if algorithms.has_own_start(algorithm):
        return False
    # Another `initialize`, such as one that was saved long ago, may have its key built in.
    first, second = (jax.tree.leaves(algorithm.initialize()) for _ in range(2))
    return all(np.array_equal(trees.to_array(x), trees.to_array(y)) for x, y in zip(first, second))


def _expecting_turnout(algorithm: Algorithm, privacy: Privacy, schedule: Schedule) -> Algorithm:
    """The algorithm, dividing by the clients that really report, if it expects those sampled.

    Any other divisor was the user's own choice, and stays.
    """
    sampled, after_dropout, expected = schedule.expected_sizes()
    divisor = privacy.clients_per_round
    follows_sampler = round(divisor) == sampled or math.isclose(divisor, after_dropout)
    if not follows_sampler or math.isclose(expected, sampled) or math.isclose(expected, divisor):
        return algorithm
    return algorithms.expecting(algorithm, expected)


def _delta(privacy: Privacy, population: int, terms: Terms) -> float:
    if terms.delta is not None:
        return checks.number("delta", terms.delta, "(0, 1)")
    if isinstance(privacy, Limited) and not terms.is_old:
        return privacy.delta
    return _accounting.default_delta(population)


def _unit(data: FederatedData, client_column: str | None) -> str:
    if isinstance(data, Remote):
        return "one site, with all its data"
    if isinstance(data.ids, range):
        return MADE_UP_CLIENT
    if is_central(data):
        return "the whole dataset, which is one client"
    if client_column:
        return f"one client: all the rows with one value of {client_column!r}"
    return "one client, with all its examples"


def _exemptions(algorithm: Algorithm, terms: Terms) -> tuple[str, ...]:
    earlier = privacy_rules.earlier_run(algorithm.model)
    applies = {
        "public_encoding": terms.public_encoding,
        "public_start": earlier is not None and earlier.is_public,
        "unnoised_metrics": algorithms.has_exact_metrics(algorithm),
        "earlier_rules": terms.is_old,
    }
    inherited = earlier.guarantee.exemptions if earlier and earlier.guarantee else ()
    return tuple(name for name in EXEMPTIONS if applies[name] or name in inherited)


def _old_warning(is_simulated: bool, findings: list[str]) -> str | None:
    problems = []
    if is_simulated:
        problems.append("Its noise follows from a public seed, so its epsilon is only simulated.")
    if findings:
        problems.append(f"Its epsilon does not cover {privacy_rules.without_fixes(findings)}.")
    if not problems:
        return None
    return (
        f"This run began with an earlier tff-jax, and goes on as it began. {' '.join(problems)} "
        "For a guarantee, start a new run in another folder."
    )
