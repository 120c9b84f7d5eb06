"""What a run measures on its validation and test sets."""

import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tff_jax._support.aliases import Row
from tff_jax.data import _partitions
from tff_jax.data._dataset import ClientId, FederatedData, is_central
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.records import Memory, State
from tff_jax.learning.models.model import network_of
from tff_jax.learning.models.weights import personal_in
from tff_jax.learning.training.evaluating.evaluation import Evaluation, TaskOptions, metric_names
from tff_jax.learning.training.memories import ById

Memories = Mapping[int, Memory]


class Evaluators:
    def __init__(
        self, algorithm: Algorithm, data: FederatedData, sets: dict[str, FederatedData], seed: int
    ) -> None:
        """`data` is what it trains on, and `sets` has "test" and "validation", if there are any."""
        self._model, self._data, self.sets, self._seed = algorithm.model, data, sets, seed
        self._names = {name: metric_names(self._model, own) for name, own in sets.items()}
        self._evaluation = functools.cache(self._prepare)
        # What clients keep is their secret, which a private run's metrics may not depend on.
        is_open, local = not algorithm.aggregator.privacy, network_of(self._model).local
        has_own = personal_in(algorithm.memory) is not None
        self._has_layers = is_open and not has_own and bool(jax.tree.leaves(local))
        self._kinds = ["", "personal_"] if is_open and has_own else [""]
        for name in sets:
            if self._has_layers and self._is_unowned(name):
                warnings.warn(
                    f"The {name} set is central, so it is evaluated with the initial local weights "
                    "and not with any client's. To test theirs, make it with the clients' "
                    "split_examples.",
                    stacklevel=4,
                )

    def _is_unowned(self, name: str) -> bool:
        return is_central(self.sets[name]) and not is_central(self._data)

    def columns(self) -> list[str]:
        return [f"{s}_{kind}{n}" for s in self.sets for kind in self._kinds for n in self._names[s]]

    def row(self, state: State, memories: Memories) -> Row:
        row: Row = {}
        for name, kind in itertools.product(self.sets, self._kinds):
            results = self._evaluation(name, kind, False)(state, ById(memories, self._data))
            row |= self._cells(name, kind, results)
        return row

    def by_client(self, state: State, memories: Memories) -> dict[ClientId, Row]:
        """On the test set."""
        rows: dict[ClientId, Row] = {}
        for kind in self._kinds:
            results = self._evaluation("test", kind, True)(state, ById(memories, self._data))
            for client, own in results["per_client"].items():
                rows.setdefault(client, {"examples": own["examples"]})
                rows[client] |= self._cells("test", kind, own)
        return rows

    def loss(self, state: State | None, memories: Memories, data: FederatedData) -> float:
        """Of the server's model, with the clients' local layers."""
        wishes = TaskOptions(has_memories=self._has_layers and bool(memories))
        if is_central(data) and not is_central(self._data):
            wishes = TaskOptions()
        return self._made(data, wishes)(state, ById(memories, self._data))["loss"]

    def _prepare(self, name: str, kind: str, per_client: bool) -> Evaluation:
        data, is_unowned = self.sets[name], self._is_unowned(name)
        if is_unowned and (kind or per_client):
            data, is_unowned = _partitions.like(data, self._data, self._seed), False
        wishes = TaskOptions(per_client, self._has_layers and not is_unowned, has_own=bool(kind))
        return self._made(data, wishes)

    def _made(self, data: FederatedData, wishes: TaskOptions) -> Evaluation:
        return Evaluation(self._model, data, wishes)

    def _cells(self, name: str, kind: str, results: Mapping[str, Any]) -> Row:
        return {f"{name}_{kind}{n}": np.asarray(results[n]).tolist() for n in self._names[name]}
