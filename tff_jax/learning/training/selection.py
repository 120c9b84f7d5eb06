"""Judges a run's rounds on validation data, to keep the best and to stop when none is better."""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.learning.algorithms.round import State

_LOWER = "loss perplexity rmse mae mse error".split()


def sign(metric: str) -> int:
    """1 where more is better, and -1 for a loss or an error."""
    return -1 if metric.lower().rpartition("_")[2] in _LOWER else 1


def monitored(metric: str | None, columns: Collection[str]) -> str:
    """The column that `metric` means. By default the loss, of the personal models if any."""
    own = [name.removeprefix("validation_") for name in columns if name.startswith("validation_")]
    name = metric or ("personal_loss" if "personal_loss" in own else "loss")
    if name.removeprefix("validation_") not in own:
        raise checks.Unsuitable(
            f"Rounds are judged on validation data only, which has no metric {name!r}. "
            + checks.choices(name, own)
        )
    return f"validation_{name.removeprefix('validation_')}"


class Best(NamedTuple):
    round: int = 0
    score: float | None = None  # More is better.
    state: State | None = None  # If it is kept.


@dataclasses.dataclass(frozen=True)
class Selection:
    column: str
    keeps: bool
    patience: int | None  # In rounds.

    def judged(self, best: Best, row: Row, state: State) -> tuple[Best, Row]:
        """After a round, with what that adds to its row."""
        if isinstance(row.get(self.column), list):
            raise checks.Unsuitable(f"{self.column} is no single number. Monitor another metric.")
        score = sign(self.column) * row.get(self.column, math.nan)
        if math.isfinite(score) and (best.score is None or score > best.score):
            best = Best(row["round"], score, state if self.keeps else None)
        return best, {"best_round": best.round} if self.keeps and best.round else {}

    def has_run_out(self, best: Best, rounds: int) -> bool:
        return self.patience is not None and rounds - best.round >= self.patience
