"""A dataset whose examples are at real sites. Here there is only the recipe that makes it there."""

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import federated_language as fl
import numpy as np
from numpy.typing import ArrayLike

from tff_jax._support import checks
from tff_jax.data import _batching, _splits
from tff_jax.data._dataset import ClientId, FederatedData, positions
from tff_jax_executor import api

Json = dict[str, Any]
Forms = Mapping[str, tuple[np.dtype, tuple[int, ...]]]


class Remote(FederatedData):
    """Each client is a site. Not even their sizes are known."""

    def __init__(
        self, sites: Sequence[str], features: Forms, recipe: Json, leaks: Sequence[str] = ()
    ) -> None:
        self.ids = self.sites = tuple(sites)
        self.features, self.recipe, self.leaks, self.run = features, recipe, tuple(leaks), ""
        self.everyone = self.sites  # Those of the task, of which a selection has only some.
        self._cohort_types = {}

    def __getattr__(self, name: str) -> Any:
        if name not in ("sizes", "_rows", "_starts"):
            raise AttributeError(name)
        raise checks.Unsuitable(
            "The examples are at the sites, so they can't be read, counted or dealt out here. "
            "Train or evaluate on them, or pass a cohort to a federated computation."
        )

    def __repr__(self) -> str:
        return f"FederatedData(at the sites {', '.join(self.sites)})"

    def changed(self, **attributes: Any) -> "Remote":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def select(self, clients: Iterable[ClientId]) -> "Remote":
        names = [self.sites[self._index(client)] for client in dict.fromkeys(clients)]
        chosen = Remote(names, self.features, self.recipe, self.leaks)
        return chosen.changed(run=self.run, everyone=self.everyone)

    def split_examples(
        self, fraction: float, seed: int = 0, *, version: int = _splits.VERSION
    ) -> "tuple[Remote, ...]":
        checks.integer("With sites, version", version, _splits.VERSION, _splits.VERSION)
        split = [checks.number("fraction", fraction, "[0, 1]"), checks.seed(seed)]
        lists = ([*self.recipe["splits"], [*split, part]] for part in (0, 1))
        return tuple(self.changed(recipe=self.recipe | {"splits": each}) for each in lists)

    def _cohort(
        self,
        indexes: ArrayLike,
        batch_size: int,
        by_id: bool,
        epochs: Any = None,
        steps: int | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> api.ClientArray:
        member, clients = self._cohort_type(batch_size), positions(self, indexes)
        work = _batching.checked_work(epochs, steps)
        about = self.recipe | {"kind": "batches", "size": int(batch_size), "work": work}
        about["sites"] = sorted(self.everyone)
        details = {"seed": np.asarray(seed).tolist()}
        source = api.remote.Source([self.sites[i] for i in clients], about, details, self.run)
        columns = api.columns_of(api.at_sites(member, source))
        numbers: Any = np.array(self._keys[clients] % 2**31 if by_id else clients, np.int32)
        columns[1] = api.Column.of_tensors(fl.TensorType(np.int32), numbers)
        return api.client_array(member, len(clients), columns)

    def _digest(self) -> str:
        """Each site notices itself if its examples change. Their rules change no example."""
        recipe = {name: part for name, part in self.recipe.items() if name != "rules"}
        return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]

    def _leaks(self) -> tuple[str, ...]:
        return self.leaks


def absent(data: Remote, cohort: api.ClientArray) -> list[str]:
    """The task's sites that took no part in the last call with this cohort."""
    source = api.remote.source_of(api.columns_of(cohort)[0])
    return [site for site in data.everyone if not source or site not in source.answered]
