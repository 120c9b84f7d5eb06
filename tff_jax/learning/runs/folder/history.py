"""`history.jsonl`: every round's metrics, exactly.

The file only grows, and a checkpoint holds a mark in it in place of the rows. So a checkpoint's
size doesn't depend on the number of rounds.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tff_jax._support.aliases import Row
from tff_jax.learning.runs.folder import logs

Mark = dict[str, Any]  # The number of `bytes` up to some round, and their `sha256`.


class _Written(NamedTuple):
    """The part of the file that belongs to the run. What follows it was never in a checkpoint."""

    rounds: int
    size: int
    digest: Any  # A running SHA-256 of that part.


class History:
    """The history in one folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "history.jsonl"
        self._written = _Written(rounds=0, size=0, digest=hashlib.sha256())

    def read(self, mark: Mark, rounds: int) -> list[Row]:
        """Returns the rows of the `rounds` up to `mark`. The next `extend` goes on from there."""
        content = self._path.read_bytes()[: mark["bytes"]] if self._path.exists() else b""
        digest = hashlib.sha256(content)
        if digest.hexdigest() != mark["sha256"]:
            return self._recovered(rounds)
        self._written = _Written(rounds, len(content), digest)
        return [json.loads(line) for line in content.splitlines()]

    def extend(self, rows: Sequence[Row]) -> Mark:
        """Takes all the rows so far, and writes the new ones. Returns the mark at their end."""
        before = self._written
        content = "".join(f"{json.dumps(row)}\n" for row in rows[before.rounds :]).encode()
        with open(self._path, "ab") as file:
            file.truncate(before.size)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        digest = before.digest.copy()
        digest.update(content)
        self._written = _Written(len(rows), before.size + len(content), digest)
        return {"bytes": self._written.size, "sha256": digest.hexdigest()}

    def _recovered(self, rounds: int) -> list[Row]:
        """Takes what it can from `metrics.csv`. The next `extend` then writes the whole file."""
        logged = {row["round"]: row for row in logs.readable_rows(self._path.parent / logs.NAME)}
        rows = [logged.get(round, {}) | {"round": round} for round in range(1, rounds + 1)]
        recovered = sum(len(row) > 1 for row in rows)
        warnings.warn(
            f"{self._path} is missing or damaged. The metrics of {recovered} of the {rounds} "
            f"finished rounds were recovered from {logs.NAME}.",
            stacklevel=2,
        )
        return rows
