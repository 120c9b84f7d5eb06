"""Keeps a run's checkpoints and logs up to date as it goes."""

import contextlib
import time
from collections.abc import Sequence

from tff_jax._support.aliases import Row
from tff_jax.learning.runs.folder.archive import Checkpointer
from tff_jax.learning.runs.folder.logs import Logs
from tff_jax.learning.training.experiment import Progress

_WORK_PER_CHECKPOINT = 30  # Times as long as the last one took to write,
_LEAST_SECONDS = 1.0  # and at least this long.


class Recorder(contextlib.AbstractContextManager["Recorder"]):
    """If the run ends in an error or in Ctrl-C, it saves the last finished round."""

    def __init__(
        self, archive: Checkpointer, progress: Progress, logs: Logs, every: int | None
    ) -> None:
        self._archive, self._progress, self._logs, self._every = archive, progress, logs, every
        self._saved, self._due = len(progress.rows), time.monotonic() + _LEAST_SECONDS
        logs.start(progress.rows)

    def record(self, row: Row) -> None:
        if self._logs.has_columns_for(row):
            self._logs.append(row)
        else:
            self._logs.start(self._progress.rows)
        is_due = row["round"] % self._every == 0 if self._every else time.monotonic() > self._due
        if is_due:
            self._save()

    def finish(self, rows: Sequence[Row]) -> None:
        """The last of `rows` may have an evaluation that is not in the checkpoint."""
        self._save()
        if rows[-1:] != self._progress.rows[-1:]:
            self._logs.start(rows)
        self._logs.drop_superseded()

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind and self._progress.is_whole:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                self._save()
        self._logs.close()

    def _save(self) -> None:
        done, start = len(self._progress.rows), time.monotonic()
        if done > self._saved:
            self._archive.save(self._progress)
            self._saved, end = done, time.monotonic()
            self._due = end + max(_WORK_PER_CHECKPOINT * (end - start), _LEAST_SECONDS)
