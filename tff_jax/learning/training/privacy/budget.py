"""Keeps the account of a private run's epsilon, and holds the run to its limit."""

import bisect
import dataclasses
import math
import warnings
from collections.abc import Sequence

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.aggregators import _accounting, _ledger
from tff_jax.aggregators._accounting import Limited
from tff_jax.aggregators._base import Privacy
from tff_jax.aggregators._ledger import Ledger
from tff_jax.data._samplers import Sampler
from tff_jax.learning.training.privacy.guarantee import COLUMN, Guarantee


class PrivacyAccountant:
    """It refuses when it is made, and not in some later round, a run that would spend too much."""

    def __init__(self, privacy: Privacy, sampler: Sampler, rounds: int, before: Guarantee) -> None:
        """`before` has the run's terms, and the ledgers of the runs that it starts from."""
        _accounting.check_sampling(privacy, sampler, rounds)
        self._privacy = privacy
        self._sampler = sampler
        self._before = before
        self._round = _accounting.spending(privacy, sampler, 1)
        _accounting.check_accountant(before.accountant, self._round.sampler)
        self.delta = before.delta
        self.is_simulated = before.is_simulated
        # A run keeps the columns that it began with.
        self.column = COLUMN if "earlier_rules" in before.exemptions else before.column
        self.is_reported = True
        try:
            _ledger.epsilon([], before.delta, before.accountant)
        except ModuleNotFoundError as error:
            self.is_reported = False
            warnings.warn(f"Epsilon won't be reported. {error}", stacklevel=4)
        if isinstance(privacy, Limited) and self.affordable((), rounds) < rounds:
            raise checks.Unsuitable(self._why_too_much(privacy, rounds))

    def after_a_round(self, ledger: Ledger) -> Ledger:
        return _ledger.extended(ledger, self._round)

    def guarantee(self, ledger: Ledger, more_rounds: int = 0) -> Guarantee:
        before = self._before
        epsilon = None
        if more_rounds:
            ledger = _ledger.extended(ledger, self._round._replace(rounds=more_rounds))
        ledgers = (*before.ledgers, ledger)
        if self.is_reported and not any(math.isnan(each.noise_multiplier) for each in ledger):
            epsilon = _ledger.composed(ledgers, before.delta, before.accountant)
        return dataclasses.replace(before, epsilon=epsilon, ledgers=ledgers)

    def row(self, ledger: Ledger) -> Row:
        epsilon = self.guarantee(ledger).epsilon
        return {} if epsilon is None else {self.column: epsilon}

    def affordable(self, ledger: Ledger, wanted: int) -> int:
        """How many of the `wanted` further rounds stay within the aggregator's epsilon."""
        limit = self._privacy
        if not isinstance(limit, Limited):
            return wanted

        def exceeds(rounds: int) -> bool:
            return self._spent(limit, ledger, rounds) > limit.epsilon

        if wanted <= 0 or not exceeds(wanted):
            return wanted
        return bisect.bisect_left(range(1, wanted), True, key=exceeds)

    def _spent(self, limit: Limited, ledger: Ledger, rounds: int) -> float:
        """With so many more rounds, by the measure that the limit was set in."""
        own = _ledger.extended(ledger, self._round._replace(rounds=rounds))
        return _ledger.composed([*self._before.ledgers, own], limit.delta, limit.accountant)

    def _why_too_much(self, limit: Limited, rounds: int) -> str:
        earlier = self._before.ledgers
        counting = ", with what the earlier run spent" if earlier else ""
        needed = _accounting.least_noise(limit, self._sampler, rounds, earlier)
        return (
            f"{rounds} rounds would spend epsilon {self._spent(limit, (), rounds):.3g}{counting}, "
            f"and the noise was chosen for {limit.epsilon:g}. Run at most "
            f"{self.affordable((), rounds)}; or in a new run, give private_mean "
            f"noise_multiplier={needed * 1.001:.4g} in place of epsilon=."
        )

    def inferred(self, rows: Sequence[Row], is_noise_known: bool) -> Ledger:
        """What `rows` spent, for a run that stored no ledger. Their epsilon shows their noise."""
        stored = [row for row in rows if "epsilon" in row and self.is_reported]
        for row in stored:
            now = _ledger.epsilon([self._round._replace(rounds=row["round"])], self.delta, "rdp")
            if not math.isclose(now, row["epsilon"], rel_tol=1e-3):
                raise ValueError(
                    f"The stored run had spent epsilon {row['epsilon']:.4g} by round "
                    f"{row['round']}, where this noise would spend {now:.4g}. Resume it with the "
                    "noise that it began with, or use another folder."
                )
        if is_noise_known or len(stored) == len(rows):
            return [self._round._replace(rounds=len(rows))]
        warnings.warn(
            "Epsilon won't be reported, because the stored run doesn't show how much noise its "
            "rounds had. If it was this much, aggregators.epsilon gives it.",
            stacklevel=2,
        )
        return [self._round._replace(noise_multiplier=math.nan, rounds=len(rows))]
