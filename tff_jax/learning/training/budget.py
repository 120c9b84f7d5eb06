"""Keeps the account of a private run's epsilon."""

import math
import warnings
from collections.abc import Sequence

from tff_jax._support.aliases import Row
from tff_jax.aggregators import _accounting, _ledger
from tff_jax.aggregators._base import Privacy
from tff_jax.aggregators._ledger import Ledger
from tff_jax.data._dataset import leaks_of
from tff_jax.learning.training.schedule import Schedule


class Budget:
    """It tells when it is made, and not in some later round, what the guarantee doesn't cover."""

    def __init__(
        self,
        privacy: Privacy,
        schedule: Schedule,
        rounds: int,
        delta: float,
        accountant: str,
        leaks: Sequence[str] = (),
    ) -> None:
        _accounting.check_sampling(privacy, schedule.sampler, rounds)
        self._round = _accounting.spending(privacy, schedule.sampler, 1)
        _accounting.check_accountant(accountant, self._round.sampler)
        self.delta, self._accountant, self.is_reported = delta, accountant, True
        for leak in dict.fromkeys([*leaks_of(schedule.data), *leaks]):
            warnings.warn(f"Epsilon does not cover {leak}.", stacklevel=3)
        try:
            _ledger.epsilon([], delta, accountant)
        except ModuleNotFoundError as error:
            self.is_reported = False
            warnings.warn(f"Epsilon won't be reported. {error}", stacklevel=3)

    def after_a_round(self, ledger: Ledger) -> Ledger:
        return _ledger.extended(ledger, self._round)

    def row(self, ledger: Ledger) -> Row:
        if not self.is_reported or any(math.isnan(each.noise_multiplier) for each in ledger):
            return {}
        return {"epsilon": _ledger.epsilon(ledger, self.delta, self._accountant)}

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
