"""Judges a run's rounds on validation data, to keep the best and to stop when none is better."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.data._remote import Remote
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.records import State
from tff_jax.learning.models.model import network_of
from tff_jax.learning.models.weights import personal_in
from tff_jax.learning.training.evaluating.assessment import Evaluators

_SIGNS = {
    **dict.fromkeys("accuracy precision recall f1 auc r2 score".split(), 1),
    **dict.fromkeys("loss error perplexity rmse mse mae".split(), -1),
}


def sign(metric: str) -> int:
    """1 where more is better, and -1 where less is."""
    last = metric.lower().rpartition("_")[2]
    if last not in _SIGNS:
        raise checks.Unsuitable(
            f"It isn't known whether more {metric!r} is better. For a metric of your own, end its "
            "name in _score if so, and in _error if not."
        )
    return _SIGNS[last]


def _monitored(metric: str | None, columns: Collection[str]) -> str:
    """The column that `metric` means. By default the loss, of the personal models if any."""
    own = [name.removeprefix("validation_") for name in columns if name.startswith("validation_")]
    name = metric or ("personal_loss" if "personal_loss" in own else "loss")
    if name.removeprefix("validation_") not in own:
        raise checks.Unsuitable(
            f"Rounds are judged on validation data only, which has no metric {name!r}. "
            + checks.choices(name, own)
        )
    sign(name)
    return f"validation_{name.removeprefix('validation_')}"


class Best(NamedTuple):
    round: int = 0
    score: float | None = None  # More is better.
    state: State | None = None  # If it is kept.


@dataclasses.dataclass(frozen=True)
class Selection:
    column: str
    keeps: bool
    patience: int | None  # In evaluations.

    def judged(self, best: Best, row: Row, state: State) -> tuple[Best, Row]:
        """After a round, with what that adds to its row."""
        if isinstance(row.get(self.column), list):
            raise checks.Unsuitable(f"{self.column} is no single number. Monitor another metric.")
        score = sign(self.column) * row.get(self.column, math.nan)
        if math.isfinite(score) and (best.score is None or score > best.score):
            best = Best(row["round"], score, state if self.keeps else None)
        return best, {"best_round": best.round} if self.keeps and best.round else {}

    def has_run_out(self, best: Best, rows: Sequence[Row]) -> bool:
        if self.patience is None:
            return False
        return sum(map(self._is_judged, rows[best.round :])) >= self.patience

    def _is_judged(self, row: Row) -> bool:
        """Sites release no value if one is missing, and NaN if a metric has too few people."""
        if self.column not in row:
            return False
        return self.column.endswith("_loss") or not math.isnan(row[self.column])


def chosen(
    algorithm: Algorithm,
    assessment: Evaluators,
    monitor: str | None,
    keep_best: bool,
    patience: int | None,
) -> Selection | None:
    if "validation" not in assessment.sets:
        if monitor or keep_best or patience is not None:
            raise ValueError("Rounds are judged on validation data only. Pass validation=.")
        return None
    held = assessment.sets["validation"]
    if not isinstance(held, Remote) and not held.sizes.any():
        raise checks.Unsuitable("The validation set has no examples. Hold more out.")
    has_own = personal_in(algorithm.memory) is not None
    if keep_best and (has_own or network_of(algorithm.model).is_personal):
        raise checks.Unsuitable(
            "Only the server's best weights can be kept, and these clients have weights of their "
            "own. Stop early with patience instead."
        )
    patience = None if patience is None else checks.integer("patience", patience)
    return Selection(_monitored(monitor, assessment.columns()), bool(keep_best), patience)
