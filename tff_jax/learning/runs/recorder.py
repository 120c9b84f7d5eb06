"""Keeps a run's files up to date as it goes."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tff_jax.learning.runs import folders, plots
from tff_jax.learning.runs.checkpoints import Checkpoints
from tff_jax.learning.runs.logs import Logs, Row
from tff_jax.learning.training.experiment import Experiment, Progress

KEPT_CHECKPOINTS = 3
_WORK_PER_CHECKPOINT = 30  # Times as long as the last one took to write,
_LEAST_SECONDS = 1.0  # and at least this long.


class Recorder:
    """Resumes from the folder's last checkpoint, if it has one."""

    def __init__(
        self,
        folder: Path,
        experiment: Experiment,
        first_state: Any,
        rounds: int,
        checkpoint_every: int | None,
        tensorboard: bool,
    ) -> None:
        self._folder, self._every, self._model = (
            folder,
            checkpoint_every,
            experiment.algorithm.model,
        )
        self._checkpoints = Checkpoints(folder / "checkpoints", KEPT_CHECKPOINTS)
        self.progress = Progress(first_state)
        if latest := self._checkpoints.latest():
            self.progress = Progress.of(latest[1], first_state, experiment.algorithm.memory)
        self._saved = len(self.progress.rows)
        if self._saved > rounds:
            raise ValueError(
                f"The run in {folder} has done {self._saved} rounds already. Ask for at least that "
                "many, or use another folder."
            )
        self._due = time.monotonic() + _LEAST_SECONDS
        self._columns = experiment.columns()
        self._logs = Logs(folder, self._columns, self.progress.rows, tensorboard)
        self._tensorboard = tensorboard

    def record(self, row: Row) -> None:
        self._logs.append(row)
        if row["round"] % self._every == 0 if self._every else time.monotonic() > self._due:
            self.save()

    def save(self) -> None:
        if len(self.progress.rows) > self._saved:
            start = time.monotonic()
            self._checkpoints.write(len(self.progress.rows), self.progress.to_checkpoint())
            self._saved, end = len(self.progress.rows), time.monotonic()
            self._due = end + max(_WORK_PER_CHECKPOINT * (end - start), _LEAST_SECONDS)

    def finish(self, rows: Sequence[Row]) -> None:
        """The last of `rows` may have an evaluation that is not in the checkpoint."""
        self.save()
        if rows[-1:] != self.progress.rows[-1:]:
            self._logs.close()
            self._logs = Logs(self._folder, self._columns, rows, self._tensorboard)
        folders.write_weights(self._folder, self._model, self.progress.state)
        plots.plot({"": rows}, self._folder / "curves.png")

    def close(self) -> None:
        self._logs.close()
