"""Keeps the account of a private run's epsilon, and holds the run to its limit."""

import bisect
import dataclasses
import math
import warnings

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.aggregators._privacy import accounting, ledger
from tff_jax.aggregators._privacy.ledger import Ledger, Spending
from tff_jax.aggregators._privacy.mechanism import Limit, Mechanism, dp_accounting
from tff_jax.data._samplers import Sampler
from tff_jax.learning.training.privacy.guarantee import Guarantee


class PrivacyAccountant:
    """Works out what a run has spent, and how many more rounds it may have.

    It has no state. The run's ledger is part of its progress, and the methods take that as `spent`.

    Attributes:
        delta: The one at which epsilon is reported.
        column: The name of epsilon among the run's metrics.
        is_simulated: Whether the noise follows from a seed, and so protects nobody.
        is_reported: Whether epsilon can be worked out, which needs the extra `privacy`.
    """

    def __init__(
        self, mechanism: Mechanism, sampler: Sampler, at_start: Guarantee, column: str
    ) -> None:
        """`at_start` has the run's conditions, and the ledgers of the runs that it starts from."""
        accounting.check_accountant(at_start.accountant, sampler)
        self._mechanism = mechanism
        self._sampler = sampler
        self._at_start = at_start
        self.delta = at_start.delta
        self.column = column
        self.is_simulated = at_start.is_simulated
        self.is_reported = True
        try:
            dp_accounting()
        except ModuleNotFoundError as error:
            self.is_reported = False
            warnings.warn(f"Epsilon won't be reported. {error}", stacklevel=4)

    def spending(self, rounds: int) -> Spending:
        """Returns the ledger's entry for so many of this run's rounds."""
        return ledger.spending(self._mechanism, self._sampler, rounds)

    def after_a_round(self, spent: Ledger) -> Ledger:
        """Returns the ledger with one more round."""
        return ledger.extended(spent, self.spending(1))

    def guarantee(self, spent: Ledger, more_rounds: int = 0) -> Guarantee:
        """Returns the guarantee that holds after the rounds in `spent`, and so many more."""
        if more_rounds:
            spent = ledger.extended(spent, self.spending(more_rounds))
        ledgers = (*self._at_start.ledgers, spent)
        is_noise_known = not any(math.isnan(entry.noise_multiplier) for entry in spent)
        epsilon = None
        if self.is_reported and is_noise_known:
            epsilon = ledger.epsilon(ledgers, self.delta, self._at_start.accountant)
        return dataclasses.replace(self._at_start, epsilon=epsilon, ledgers=ledgers)

    def row(self, spent: Ledger) -> Row:
        """Returns epsilon as a metric, or no metric if epsilon is unknown."""
        epsilon = self.guarantee(spent).epsilon
        return {} if epsilon is None else {self.column: epsilon}

    def check_limit(self, rounds: int) -> None:
        """Refuses a run that would exceed its limit, so that it doesn't fail in a later round."""
        limit = self._mechanism.limit
        if limit is None:
            return
        affordable = self.affordable((), rounds)
        if affordable == rounds:
            return
        planned = self._against(limit, (), rounds)
        earlier = self._at_start.ledgers
        counting = ", with what the earlier run spent" if earlier else ""
        needed = accounting.least_noise(self._mechanism, self._sampler, rounds, earlier)
        advised = needed * 1.001  # So that it is still enough when it is rounded.
        raise checks.Unsuitable(
            f"{rounds} rounds would spend epsilon {planned:.3g}{counting}, "
            f"and the noise was chosen for {limit.epsilon:g}. Run at most {affordable}; or in a "
            f"new run, give private_mean noise_multiplier={advised:.4g} in place of epsilon=."
        )

    def last_round(self, spent: Ledger, *, done: int, wanted: int) -> int:
        """Returns the round with which the run is to end.

        That is before `wanted`, with a warning, if rounds that were noised and then lost have spent
        a part of the limit.
        """
        last = done + self.affordable(spent, wanted - done)
        if last == 0:
            raise ValueError(
                "Rounds that were broken off have spent this run's epsilon, and it has no finished "
                "one."
            )
        if last < wanted:
            warnings.warn(
                f"The run ends after round {last}, since another would exceed its epsilon.",
                stacklevel=3,
            )
        return last

    def affordable(self, spent: Ledger, wanted: int) -> int:
        """Returns how many of the `wanted` further rounds stay within the limit."""
        limit = self._mechanism.limit
        if limit is None or wanted <= 0:
            return wanted

        def exceeds(rounds: int) -> bool:
            return self._against(limit, spent, rounds) > limit.epsilon

        if not exceeds(wanted):
            return wanted
        return bisect.bisect_left(range(1, wanted), True, key=exceeds)

    def _against(self, limit: Limit, spent: Ledger, more_rounds: int) -> float:
        """Returns the epsilon to compare with the limit, by its own delta and accountant."""
        spent = ledger.extended(spent, self.spending(more_rounds))
        ledgers = [*self._at_start.ledgers, spent]
        return ledger.epsilon(ledgers, limit.delta, self._mechanism.accountant)

    def rdp_epsilon(self, rounds: int) -> float:
        """Returns what so many of this run's rounds spend by themselves, by Rényi accounting."""
        return ledger.epsilon([[self.spending(rounds)]], self.delta, "rdp")
