"""A run's `Progress` as checkpoints, and back. docs/format.md specifies them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import jax

from tff_jax._support import trees
from tff_jax._support.aliases import Row
from tff_jax.aggregators._ledger import Spending
from tff_jax.learning.models.weights import Weights
from tff_jax.learning.runs import config, logs
from tff_jax.learning.runs.checkpoints import Checkpoint, Checkpoints, pieces
from tff_jax.learning.runs.config import Json
from tff_jax.learning.runs.history import History
from tff_jax.learning.training.budget import Budget
from tff_jax.learning.training.experiment import Progress
from tff_jax_executor.api import held

KEPT_CHECKPOINTS = 3


class Archive:
    def __init__(self, folder: Path, configuration: Json, first: Weights) -> None:
        """Those of the model's `first` weights that are held are stored only by their digests."""
        self._held = {id(leaf) for leaf in jax.tree.leaves(first.frozen) if held.of(leaf)}
        self._folder, self._configuration, self._history = folder, configuration, History(folder)
        self._checkpoints = Checkpoints(folder / "checkpoints", KEPT_CHECKPOINTS, "memories/")
        self._stored = config.stored(folder) or configuration

    def save(self, progress: Progress) -> None:
        leaves, memories = jax.tree.leaves(progress.state), progress.memories
        frozen = {n: held.digest(leaf) for n, leaf in enumerate(leaves) if id(leaf) in self._held}
        arrays = {f"state/{n}": trees.to_array(x) for n, x in enumerate(leaves) if n not in frozen}
        columns = {f"memories/{number}": each for number, each in enumerate(memories.columns)}
        facts = {
            "round": len(progress.rows),
            "run": self._configuration["run"],
            "history": self._history.extend(progress.rows),
            "spent": [each._asdict() for each in progress.ledger],
            "ended_by": progress.ended_by,
            "frozen": frozen,
        }
        if self._stored["program"] != self._configuration["program"]:
            # From now on, a change of the program can be noticed again.
            config.write(self._folder, self._configuration)
            self._stored = self._configuration
        checkpoint = Checkpoint({**arrays, "clients": memories.clients, **columns}, facts)
        self._checkpoints.write(len(progress.rows), checkpoint)

    def restore(self, progress: Progress, budget: Budget | None) -> None:
        """Takes `progress` from the start to the last checkpoint, if there is one."""
        latest = self._checkpoints.latest()
        if latest is None:
            return
        number, (arrays, facts) = latest
        if "run" in facts:
            self._require(number, facts["run"] == self._configuration["run"])
            progress.rows = self._history.read(facts["history"], facts["round"])
            progress.ledger = [Spending(**each) for each in facts["spent"]]
            progress.ended_by = facts["ended_by"]
        else:  # Version 1.
            self._require(number, self._configuration["began_in"] == 1 and "metrics" in arrays)
            progress.rows = list(map(json.loads, arrays["metrics"].tobytes().splitlines()))
            logged = logs.readable_rows(self._folder / logs.NAME)
            self._require(number, _agree(progress.rows, logged))
            if budget:
                is_known = self._stored["settings"].get("noise_multiplier") is not None
                progress.ledger = budget.inferred(progress.rows, is_known)
        leaves, structure = jax.tree.flatten(progress.state)
        digests = facts.get("frozen", {})
        for place, first in enumerate(leaves):
            if str(place) not in digests:
                leaves[place] = trees.from_array(arrays[f"state/{place}"], first)
            elif digests[str(place)] != held.digest(trees.to_array(first)):
                raise ValueError(
                    f"The model's frozen weights are not exactly those of the run in "
                    f"{self._folder}. Load the same ones, or use another folder."
                )
        progress.state = jax.tree.unflatten(structure, leaves)
        if len(arrays["clients"]):
            numbers = range(len(progress.memories.columns))
            columns = (pieces(arrays[f"memories/{number}"]) for number in numbers)
            progress.memories.restore(arrays["clients"], columns)

    def _require(self, number: int, is_ours: bool) -> None:
        if not is_ours:
            raise ValueError(
                f"The checkpoint {self._checkpoints.path(number)} is of another run than the one "
                f"in {self._folder}. Move it out of the folder, or use another folder."
            )


def _agree(stored: Sequence[Row], logged: Sequence[Row]) -> bool:
    """Version 1 has only its losses to tell its run by. A spreadsheet may have rounded them."""
    return all(
        math.isclose(old[name], new[name], rel_tol=1e-2, abs_tol=1e-2)
        for old, new in zip(stored, logged)
        for name in ("train_loss", "test_loss")
        if old["round"] == new["round"] and all(logs.is_number(row.get(name)) for row in (old, new))
    )
