"""A run's `Progress` as checkpoints, and back. docs/format.md specifies them."""

import json
import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from tff_jax._support import trees
from tff_jax._support.aliases import Row, Tree
from tff_jax.aggregators._ledger import Spending
from tff_jax.learning.algorithms.records import Memory, start_of
from tff_jax.learning.models.weights import Weights
from tff_jax.learning.runs.folder import config, logs
from tff_jax.learning.runs.folder.checkpoints import Checkpoint, Checkpoints, pieces
from tff_jax.learning.runs.folder.config import Json
from tff_jax.learning.runs.folder.history import History
from tff_jax.learning.training.evaluating.selection import Best
from tff_jax.learning.training.experiment import Progress
from tff_jax.learning.training.memories import Memories
from tff_jax.learning.training.privacy.budget import PrivacyAccountant
from tff_jax_executor.api import held

KEPT_CHECKPOINTS = 3


def settings_of(folder: Path) -> Json:
    """Those of `config.json`, with those that a private run keeps in its checkpoints."""
    settings = (config.stored(folder) or {}).get("settings", {})
    return settings | Checkpoints(folder / "checkpoints", None).latest_facts().get("withheld", {})


class Checkpointer:
    def __init__(self, folder: Path, configuration: Json, first: Weights) -> None:
        """Those of the model's `first` weights that are held are stored only by their digests."""
        self._held = {id(leaf) for leaf in jax.tree.leaves(first.frozen) if held.of(leaf)}
        self._folder, self._configuration, self._history = folder, configuration, History(folder)
        self._checkpoints = Checkpoints(folder / "checkpoints", KEPT_CHECKPOINTS, "memories/")
        self._stored = config.stored(folder) or configuration

    def save(self, progress: Progress) -> None:
        leaves, memories, best = jax.tree.leaves(progress.state), progress.memories, progress.best
        frozen = {n: held.digest(leaf) for n, leaf in enumerate(leaves) if id(leaf) in self._held}
        arrays = _named("state", progress.state, frozen) | _named("best", best.state, frozen)
        for round, start in progress.starts.items():
            arrays |= _named(f"starts/{round}", start)
        columns = {f"memories/{number}": each for number, each in enumerate(memories.columns)}
        facts = {
            "round": len(progress.rows),
            "run": self._configuration["run"],
            "history": self._history.extend(progress.rows),
            "spent": [each._asdict() for each in progress.ledger],
            "ended_by": progress.ended_by,
            "frozen": frozen,
            "best": [best.round, best.score],
            "starts": sorted(progress.starts),
        }
        if self._configuration["withheld"]:
            facts |= {"withheld": self._configuration["withheld"], "secret": progress.secret}
        if self._stored["program"] != self._configuration["program"]:
            # From now on, a change of the program can be noticed again.
            config.write(self._folder, self._configuration)
            self._stored = self._configuration
        checkpoint = Checkpoint({**arrays, "clients": memories.clients, **columns}, facts)
        self._checkpoints.write(len(progress.rows), checkpoint)

    def restore(self, progress: Progress, budget: PrivacyAccountant | None) -> None:
        """Takes `progress` from the start to the last checkpoint, if there is one."""
        latest = self._checkpoints.latest()
        if latest is None:
            return
        number, (arrays, facts) = latest
        if "run" in facts:
            self._require(number, facts["run"] == self._configuration["run"])
            config.check_withheld(self._folder, facts.get("withheld", {}), self._configuration)
            progress.secret = facts.get("secret")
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
        frozen, leaves = facts.get("frozen", {}), jax.tree.leaves(progress.state)
        if any(held.digest(trees.to_array(leaves[int(n)])) != x for n, x in frozen.items()):
            raise ValueError(
                f"The model's frozen weights are not exactly those of the run in "
                f"{self._folder}. Load the same ones, or use another folder."
            )
        first, places = progress.state, set(map(int, frozen))
        progress.state = _tree(arrays, "state", first, places)
        kept = _tree(arrays, "best", first, places) if "best/0" in arrays else None
        progress.best = Best(*facts.get("best", ()))._replace(state=kept)
        for round in facts.get("starts", ()):
            progress.starts[round] = _tree(arrays, f"starts/{round}", start_of(first))
        if len(arrays["clients"]):
            numbers = range(len(progress.memories.columns))
            columns = (pieces(arrays[f"memories/{number}"]) for number in numbers)
            progress.memories.restore(arrays["clients"], columns)
            if self._has_normalized_errors():
                _forget_errors(progress.memories)

    def _has_normalized_errors(self) -> bool:
        """Up to version 2, FedNova's clients kept top-k's error divided by their work."""
        is_nova = self._configuration["algorithm"].get("name") == "fed_nova"
        has_top_k = '"top_k"' in json.dumps(self._configuration["aggregator"])
        return is_nova and has_top_k and self._stored["version"] <= 2

    def keep_secret(self, progress: Progress) -> None:
        """Saves the secret before any round, so that one that is run again has the same noise."""
        if self._checkpoints.numbers():
            return
        if any(map(logs.readable_rows, self._folder.glob("metrics*.csv"))):
            raise ValueError(
                f"The private run in {self._folder} has lost its checkpoints, and with them its "
                "secret. To run its rounds again with other noise would spend its epsilon twice. "
                "Restore checkpoints/, or use another folder."
            )
        self.save(progress)

    def _require(self, number: int, is_ours: bool) -> None:
        if not is_ours:
            raise ValueError(
                f"The checkpoint {self._checkpoints.path(number)} is of another run than the one "
                f"in {self._folder}. Move it out of the folder, or use another folder."
            )


def _forget_errors(memories: Memories) -> None:
    """Zeroes what the aggregator keeps at each client. Of a real site, there is only a token."""
    for client, memory in memories.items():
        if isinstance(memory, Memory):
            zeros = jax.tree.map(np.zeros_like, memory.aggregator)
            memories.update({client: memory._replace(aggregator=zeros)})


def _named(name: str, tree: Tree, frozen: Container[int] = ()) -> dict[str, np.ndarray]:
    leaves = enumerate(jax.tree.leaves(tree))
    return {f"{name}/{n}": trees.to_array(leaf) for n, leaf in leaves if n not in frozen}


def _tree(arrays: Mapping[str, Tree], name: str, like: Tree, frozen: Container[int] = ()) -> Tree:
    """What `_named` gave `arrays` for. The frozen leaves are those of `like`."""
    leaves, structure = jax.tree.flatten(like)
    for n in (n for n in range(len(leaves)) if n not in frozen):
        leaves[n] = trees.from_array(arrays[f"{name}/{n}"], leaves[n])
    return jax.tree.unflatten(structure, leaves)


def _agree(stored: Sequence[Row], logged: Sequence[Row]) -> bool:
    """Version 1 has only its losses to tell its run by. A spreadsheet may have rounded them."""
    return all(
        math.isclose(old[name], new[name], rel_tol=1e-2, abs_tol=1e-2)
        for old, new in zip(stored, logged)
        for name in ("train_loss", "test_loss")
        if old["round"] == new["round"] and all(logs.is_number(row.get(name)) for row in (old, new))
    )
