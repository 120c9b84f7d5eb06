"""Keeps a run's checkpoints and logs up to date as it goes."""

import contextlib
import time
from collections.abc import Sequence

from tff_jax._support.aliases import Row
from tff_jax.learning.runs.folder.checkpointer import Checkpointer
from tff_jax.learning.runs.folder.logs import Logs
from tff_jax.learning.training.experiment import Progress
from tff_jax.learning.training.later import is_at_hand

# By default, the wait for the next checkpoint is this many times what the last one took to write,
# but no less than the least wait.
_WAIT_FACTOR = 30
_LEAST_WAIT_SECONDS = 1.0


class Recorder(contextlib.AbstractContextManager["Recorder"]):
    """Logs each round, and saves a checkpoint `every` so many rounds or else by the clock.

    If its `with` ends in an error or in Ctrl-C, it saves the last finished round.
    """

    def __init__(
        self, checkpointer: Checkpointer, progress: Progress, logs: Logs, every: int | None
    ) -> None:
        self._checkpointer = checkpointer
        self._progress = progress
        self._logs = logs
        self._every = every
        self._saved_round = progress.rounds_done
        self._next_save = time.monotonic() + _LEAST_WAIT_SECONDS
        logs.rewrite(progress.rows)

    def record(self, row: Row) -> None:
        """Takes the row of the round that has just been added to the progress."""
        if self._logs.has_columns_for(row):
            self._logs.append(row)
        else:
            self._logs.rewrite(self._progress.rows)
        if self._is_due(row["round"]):
            self._save()

    def finish(self, rows: Sequence[Row]) -> None:
        """Saves the last round, and logs `rows`, whose last may have gained a final evaluation."""
        self._save()
        if rows[-1:] != self._progress.rows[-1:]:
            self._logs.rewrite(rows)
        self._logs.drop_superseded()

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type and self._progress.is_consistent:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                self._save()
        self._logs.close()

    def _is_due(self, round: int) -> bool:
        if self._every:
            return round % self._every == 0
        # Fetching a state from the middle of a block would wait for the next block.
        return time.monotonic() > self._next_save and is_at_hand(self._progress.latest)

    def _save(self) -> None:
        if self._progress.rounds_done <= self._saved_round:
            return
        start = time.monotonic()
        self._checkpointer.save(self._progress)
        end = time.monotonic()
        self._saved_round = self._progress.rounds_done
        self._next_save = end + max(_WAIT_FACTOR * (end - start), _LEAST_WAIT_SECONDS)
