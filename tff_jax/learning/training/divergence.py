"""Tells a run that has diverged from one that has only met a bad client.

A run has diverged if it has stalled, which means that its rounds take no step any more, or if the
loss of the server's model has exploded.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Sequence

from tff_jax._support.aliases import Row
from tff_jax.data._dataset import FederatedData
from tff_jax.learning.training.experiment import Experiment, Progress

_BAD_ROUNDS = 3  # So many in a row must look bad before a run is stopped.
_REJECTED_CLIENTS = 20  # So many rejections in a row can hardly come from a few with bad data.
_GROWTH = 1e4  # A loss has exploded if it is above this, and this many times the first loss.
_WARNING_DELAY = 10  # Rounds before a rejection is reported, in case it begins a divergence.
_SAMPLE_CLIENTS = 100  # Without a test set, the loss is measured on so many training clients.


class DivergenceWarning(UserWarning):
    """`train` stopped a run that diverged, and returned it as it was by then.

    To have it raised, call `warnings.simplefilter("error", learning.DivergenceWarning)`.
    """


class DivergenceWatch:
    """Looks at a run after each round. It also warns, once, of clients that were rejected."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._first_rejection: Row | None = None
        self._has_warned = False

    def verdict(self, progress: Progress, final_row: Row | None = None) -> str | None:
        """Returns what happened and what to try if the run has diverged, and otherwise `None`.

        With the run's `final_row`, it decides on the evidence so far, since no more will come.
        """
        rows = progress.rows
        if not rows:
            return None
        is_final = final_row is not None
        cause = self._why_stalled(rows, is_final) or self._why_exploded(progress, final_row)
        if cause:
            return (
                f"The run diverged, and ended after round {len(rows)}: {cause}. Lower the learning "
                "rate tenfold, clip the updates, or standardize the inputs and the labels; and "
                "check the data for NaN, and the labels for classes that the model lacks."
            )
        self._warn_of_rejections(rows[-1], is_final)
        return None

    def _warn_of_rejections(self, row: Row, is_final: bool) -> None:
        if self._first_rejection is None and row.get("rejected"):
            self._first_rejection = row
        first = self._first_rejection
        if first is None or self._has_warned:
            return
        if is_final or row["round"] >= first["round"] + _WARNING_DELAY:
            self._has_warned = True
            warnings.warn(
                f"In round {first['round']}, {first['rejected']} clients were left out because "
                "their updates were not finite. Lower the learning rate, or check the data.",
                stacklevel=6,
            )

    def _why_stalled(self, rows: Sequence[Row], is_final: bool) -> str | None:
        """Looks at the latest rounds in a row that took no step."""
        skipped = list(itertools.takewhile(lambda row: row.get("skipped"), reversed(rows)))
        # If a round had usable updates and still took no step, then the step overflowed.
        overflows = sum(row.get("clients", 1) > 0 for row in skipped)
        if overflows >= (1 if is_final else _BAD_ROUNDS):
            return "the server's step overflows"

        rejected = sum(row.get("rejected", 0) for row in skipped)
        if not is_final:
            has_stalled = rejected >= _REJECTED_CLIENTS and len(skipped) >= _BAD_ROUNDS
        elif len(skipped) == len(rows):  # The run never took a step.
            has_stalled = rejected > 0
        else:
            has_stalled = rejected >= min(_REJECTED_CLIENTS, len(self._experiment.schedule.data))
        return "no client's update is finite" if has_stalled else None

    def _why_exploded(self, progress: Progress, final_row: Row | None) -> str | None:
        if final_row:
            recent = [final_row]
        elif len(progress.rows) >= _BAD_ROUNDS:
            recent = progress.rows[-_BAD_ROUNDS:]
        else:
            return None
        if not all(map(self._has_a_huge_loss, recent)):
            return None
        # One wild client can make the training loss huge, so the server's model is measured.
        loss = self._experiment.evaluators.loss(progress.state, progress.client_states, self._data)
        if not self._is_huge(loss):
            return None
        return f"the loss went from {self._first_loss:.3g} to {loss:.3g}"

    def _has_a_huge_loss(self, row: Row) -> bool:
        train_loss = row.get("train_loss", 0) if row.get("clients") else 0
        return self._is_huge(train_loss) or self._is_huge(row.get("test_loss", 0))

    def _is_huge(self, loss: float) -> bool:
        if loss <= _GROWTH:  # This comes first, so that most runs never measure the first loss.
            return False
        first_loss = abs(self._first_loss)
        return math.isfinite(first_loss) and (math.isnan(loss) or loss > _GROWTH * first_loss)

    @functools.cached_property
    def _data(self) -> FederatedData:
        """The examples on which the server's model is measured."""
        sets = self._experiment.evaluators.sets
        if "test" in sets:
            return sets["test"]
        training = self._experiment.schedule.data
        return training.select(training.ids[:_SAMPLE_CLIENTS])

    @functools.cached_property
    def _first_loss(self) -> float:
        return self._experiment.evaluators.loss(None, {}, self._data)
