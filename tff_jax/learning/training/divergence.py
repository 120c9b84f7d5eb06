"""Tells a run that has diverged from one that has met a bad client."""

import functools
import itertools
import math
import warnings
from collections.abc import Sequence

from tff_jax._support.aliases import Row
from tff_jax.data._dataset import FederatedData
from tff_jax.learning.training.experiment import Experiment, Progress

_PATIENCE = 3  # Rounds in a row.
_VICTIMS = 20  # Clients rejected in a row, which a few with bad data would hardly be.
_GROWTH = 1e4  # Of the loss, over the first model's or 1.
_GRACE = 10  # Rounds before rejected clients are reported, in case they are a divergence's start.
_SAMPLE = 100  # Clients to measure the loss on, without a test set.


class DivergenceWarning(UserWarning):
    """`train` stopped a run that diverged, and gives it as it was by then.

    To have it raised, call `warnings.simplefilter("error", learning.DivergenceWarning)`.
    """


class Watch:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._rejection: Row | None = None  # The first round that left clients out.
        self._has_warned = False

    def diverged(self, progress: Progress, last: Row | None = None) -> str | None:
        """What happened and what to try, if it has. Given its `last` row, it waits for no more."""
        rows, is_last = progress.rows, last is not None
        why = rows and (self._stalled(rows, is_last) or self._exploded(progress, last))
        if why:
            return (
                f"The run diverged, and ended after round {len(rows)}: {why}. Lower the learning "
                "rate tenfold, clip the updates, or standardize the inputs and the labels; and "
                "check the data for NaN, and the labels for classes that the model lacks."
            )
        if rows and not self._has_warned:
            self._report_rejections(rows[-1], is_last)
        return None

    def _report_rejections(self, row: Row, is_last: bool) -> None:
        first = self._rejection = self._rejection or (row if row.get("rejected") else None)
        if first and (is_last or row["round"] >= first["round"] + _GRACE):
            self._has_warned = True
            warnings.warn(
                f"In round {first['round']}, {first['rejected']} clients were left out because "
                "their updates were not finite. Lower the learning rate, or check the data.",
                stacklevel=5,
            )

    def _stalled(self, rows: Sequence[Row], is_last: bool) -> str | None:
        skipped = list(itertools.takewhile(lambda row: row.get("skipped"), reversed(rows)))
        rejected = sum(row.get("rejected", 0) for row in skipped)
        overflows = sum(row.get("clients", 1) > 0 for row in skipped)
        if overflows >= (1 if is_last else _PATIENCE):
            return "the server's step overflows"
        is_enough = rejected >= _VICTIMS and len(skipped) >= _PATIENCE
        if is_last:
            everyone = min(_VICTIMS, len(self._experiment.schedule.data))
            is_enough = rejected >= (1 if len(skipped) == len(rows) else everyone)
        return "no client's update is finite" if is_enough else None

    def _exploded(self, progress: Progress, last: Row | None) -> str | None:
        """One wild client can make the training loss huge, so the server's model is measured."""
        recent = [last] if last else progress.rows[-_PATIENCE:]
        if (len(recent) < _PATIENCE and not last) or not all(map(self._is_wild, recent)):
            return None
        loss = self._experiment.assessment.loss(progress.state, progress.memories, self._data)
        if not self._is_beyond(loss):
            return None
        return f"the loss went from {self._first_loss:.3g} to {loss:.3g}"

    def _is_wild(self, row: Row) -> bool:
        trained = row.get("train_loss", 0) if row.get("clients") else 0
        return self._is_beyond(trained) or self._is_beyond(row.get("test_loss", 0))

    def _is_beyond(self, loss: float) -> bool:
        if loss <= _GROWTH:  # So most runs never measure the first loss.
            return False
        first = abs(self._first_loss)
        return math.isfinite(first) and not loss <= _GROWTH * first

    @functools.cached_property
    def _data(self) -> FederatedData:
        data, test = self._experiment.schedule.data, self._experiment.assessment.sets.get("test")
        return data.select(data.ids[:_SAMPLE]) if test is None else test

    @functools.cached_property
    def _first_loss(self) -> float:
        return self._experiment.assessment.loss(None, {}, self._data)
