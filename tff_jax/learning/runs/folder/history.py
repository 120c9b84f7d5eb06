"""`history.jsonl`: every round's metrics, exactly. It only grows, and checkpoints point into it."""

import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tff_jax._support.aliases import Row
from tff_jax.learning.runs.folder import logs

Mark = dict[str, Any]  # The number of `bytes` up to some round, and their `sha256`.


class History:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "history.jsonl"
        self._rounds, self._size, self._hash = 0, 0, hashlib.sha256()

    def read(self, mark: Mark, rounds: int) -> list[Row]:
        """The rows up to `mark`, after which it is written from then on."""
        content = self._path.read_bytes()[: mark["bytes"]] if self._path.exists() else b""
        if hashlib.sha256(content).hexdigest() == mark["sha256"]:
            self._rounds, self._size, self._hash = rounds, len(content), hashlib.sha256(content)
            return list(map(json.loads, content.splitlines()))
        found = {row["round"]: row for row in logs.readable_rows(self._path.parent / logs.NAME)}
        rows = [found.get(round, {}) | {"round": round} for round in range(1, rounds + 1)]
        warnings.warn(
            f"{self._path} is missing or damaged. The metrics of {sum(len(r) > 1 for r in rows)} "
            f"of the {rounds} finished rounds were recovered from {logs.NAME}.",
            stacklevel=2,
        )
        return rows

    def extend(self, rows: Sequence[Row]) -> Mark:
        """Writes those of `rows`, which are all so far, that it lacks."""
        content = "".join(f"{json.dumps(row)}\n" for row in rows[self._rounds :]).encode()
        with open(self._path, "ab") as file:
            file.truncate(self._size)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        digest = self._hash.copy()
        digest.update(content)
        self._rounds, self._size, self._hash = len(rows), self._size + len(content), digest
        return {"bytes": self._size, "sha256": digest.hexdigest()}
