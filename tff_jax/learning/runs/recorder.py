"""Keeps a run's checkpoints and logs up to date as it goes."""

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tff_jax._support.aliases import Row, Tree
from tff_jax.learning.algorithms.round import Memory, State
from tff_jax.learning.runs.checkpoints import Checkpoint, Checkpoints, from_array, to_array
from tff_jax.learning.runs.logs import Logs
from tff_jax.learning.training.experiment import Progress

KEPT_CHECKPOINTS = 3
_WORK_PER_CHECKPOINT = 30  # Times as long as the last one took to write,
_LEAST_SECONDS = 1.0  # and at least this long.


def resumed(folder: Path, first_state: State, first_memory: Memory, rounds: int) -> Progress:
    """From the folder's last checkpoint, if it has one."""
    latest = Checkpoints(folder / "checkpoints", None).latest()
    if latest is None:
        return Progress(first_state)
    _, (arrays, _) = latest

    def restore(prefix: str, like: Tree, index: Any) -> Tree:
        leaves, structure = jax.tree.flatten(like)
        stored = (arrays[f"{prefix}/{number}"][index] for number in range(len(leaves)))
        return jax.tree.unflatten(structure, map(from_array, stored, leaves))

    rows = list(map(json.loads, arrays["metrics"].tobytes().splitlines()))
    if len(rows) > rounds:
        raise ValueError(
            f"The run in {folder} has done {len(rows)} rounds already. Ask for at least that many, "
            "or use another folder."
        )
    clients = enumerate(arrays["clients"].tolist())
    memories = {client: restore("memories", first_memory, (row, ...)) for row, client in clients}
    return Progress(restore("state", first_state, ...), memories, rows)


class Recorder(contextlib.AbstractContextManager["Recorder"]):
    """If the run ends in an error or in Ctrl-C, it saves the last finished round."""

    def __init__(self, folder: Path, progress: Progress, logs: Logs, every: int | None) -> None:
        self._checkpoints = Checkpoints(folder / "checkpoints", KEPT_CHECKPOINTS)
        self._progress, self._logs, self._every = progress, logs, every
        self._saved, self._due = len(progress.rows), time.monotonic() + _LEAST_SECONDS
        self._lines: list[bytes] = []  # The rows in JSON, so that each is encoded only once.
        logs.start(progress.rows)

    def record(self, row: Row) -> None:
        self._logs.append(row)
        is_due = row["round"] % self._every == 0 if self._every else time.monotonic() > self._due
        if is_due:
            self._save()

    def finish(self, rows: Sequence[Row]) -> None:
        """The last of `rows` may have an evaluation that is not in the checkpoint."""
        self._save()
        if rows[-1:] != self._progress.rows[-1:]:
            self._logs.start(rows)

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind and self._progress.is_whole:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                self._save()
        self._logs.close()

    def _save(self) -> None:
        done, start = len(self._progress.rows), time.monotonic()
        if done > self._saved:
            self._checkpoints.write(done, Checkpoint(self._arrays(), {"round": done}))
            self._saved, end = done, time.monotonic()
            self._due = end + max(_WORK_PER_CHECKPOINT * (end - start), _LEAST_SECONDS)

    def _arrays(self) -> dict[str, np.ndarray]:
        state, memories, rows = self._progress.state, self._progress.memories, self._progress.rows
        arrays = {f"state/{i}": to_array(leaf) for i, leaf in enumerate(jax.tree.leaves(state))}
        arrays["clients"] = np.array(list(memories), np.int64)
        for number, leaves in enumerate(zip(*map(jax.tree.leaves, memories.values()))):
            arrays[f"memories/{number}"] = np.stack(list(map(to_array, leaves)))
        self._lines += [f"{json.dumps(row)}\n".encode() for row in rows[len(self._lines) :]]
        return arrays | {"metrics": np.frombuffer(b"".join(self._lines), np.uint8)}
