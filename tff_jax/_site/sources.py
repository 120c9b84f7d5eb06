"""What a program may ask of a site's data: each kind in words, and as its arguments."""

import json

import federated_language as fl
import numpy as np

from tff_jax._site.leaving import UNKNOWN, Readership
from tff_jax._site.shelf import ClientStateStore
from tff_jax.data import _table
from tff_jax.data._dataset import IGNORED, WEIGHT, FederatedData, rows_of
from tff_jax.data._remote import Json
from tff_jax.data.tasks.at_sites import answers, sketches
from tff_jax.data.tasks.at_sites.answers import listed
from tff_jax.data.tasks.at_sites.holdings import SiteDataset, aligned, people_in, persons
from tff_jax.data.tasks.columns.spellings import Places
from tff_jax_executor import api
from tff_jax_proto.sites.circles import Circle
from tff_jax_proto.sites.statistics import Standing
from tff_jax_proto.sites.wire import Refusal

_OF_THE_COLUMNS = "columns", "texts", "values"


class Source:
    def __init__(self, about: Json) -> None:
        self._about = about
        self._kind = about["kind"]

    def described(self) -> str:
        about = self._about
        if self._kind == "rows":
            return f"all rows, with {listed(name for name, _, _ in about['columns'])}"
        if self._kind in _OF_THE_COLUMNS:
            return answers.described(about)
        encoding, part = about["encoding"], {"train": "training", "test": "test"}[about["part"]]
        used = [entry["column"] for entry in [*encoding["inputs"], encoding["label"]] if entry]
        used += [encoding["weight"]] if encoding["weight"] else []
        rows = f"{'a part of ' * bool(about['splits'])}the {part} rows, with {listed(used)}"
        if self._kind == "batches":
            return f"batches of {rows}; work: {json.dumps(about['work'])}"
        return {
            "steepness": f"a count, and one number for how steep the loss is, over {rows}",
            "classes": f"a count of each class, over {rows}",
        }[self._kind]

    def check(self, holdings: SiteDataset, circle: Circle) -> None:
        """Refuses what doesn't fit the site's columns or its rules. It looks at no row."""
        about = self._about
        if self._kind == "rows":
            for name, _, _ in about["columns"]:
                if not holdings.named([name]):
                    raise Refusal(f"It has no column {name!r}.")
            return
        holdings.check(about["reading"], about.get("encoding"))
        if self._kind in ("columns", "texts") and about["size"] not in sketches.SIZES:
            raise Refusal("It makes no table of that size.")
        if self._kind != "batches" and tuple(about.get("rules", circle.rules)) != circle.rules:
            raise Refusal("The sites' --min-people or --min-sites have changed. Begin another run.")

    def columns(
        self, holdings: SiteDataset, details: Json, shelf: ClientStateStore, circle: Circle
    ) -> list[api.Column]:
        about = self._about
        if self._kind == "rows":
            return [self._rows(holdings)]
        if self._kind == "batches":
            shelf.check_data(holdings.encoded(about).digest)
            work = about["work"] | {"seed": details["seed"]}
            return api.columns_of(holdings.part(about).cohort([0], about["size"], **work))
        # Two questions in one program must not draw the same secret numbers.
        own = circle._replace(secret=circle.derived(json.dumps(about, sort_keys=True), 32))
        return list(map(self.tensor, answers.answer(holdings, about, own).values()))

    def readership(self, holdings: SiteDataset, circle: Circle) -> Readership:
        """An answer to a question has gates of its own."""
        about = self._about
        if self._kind == "rows":
            return Readership(people_in(*_sets(holdings)))
        if self._kind != "batches":
            return Readership()
        data = holdings.part(about)
        # Some number of steps may reach only a few of the people.
        standing = UNKNOWN if "steps" in about["work"] else _standing(data)
        return Readership(people_in(data), standing, about["sites"] == list(circle.sites))

    @staticmethod
    def tensor(array: np.ndarray) -> api.Column:
        return api.Column.of_tensors(fl.TensorType(array.dtype, array.shape), [array])

    def _rows(self, holdings: SiteDataset) -> api.Column:
        asked = self._about["columns"]
        is_text = {name: texts is not None for name, _, texts in asked}
        parts = [rows_of(aligned(data, is_text)) for data in _sets(holdings)]
        arrays = {}
        for name, dtype, texts in asked:
            values = np.concatenate([rows.column(name) for rows in parts])
            arrays[name] = _cast(name, values if texts is None else Places(texts).of(values), dtype)
        types = {name: fl.TensorType(x.dtype, x.shape[1:]) for name, x in arrays.items()}
        element = next(iter(types.values())) if self._about["is_bare"] else api.to_type(types)
        leaves: list = list(arrays.values())
        return api.Column.of_sequences(fl.SequenceType(element), leaves, [len(leaves[0])])


def _cast(name: str, values: np.ndarray, dtype: str) -> np.ndarray:
    """A table's numbers are floats, even the whole ones."""
    if api.kind(np.dtype(dtype)) == "f":
        return _table.cast(name, values + 0.0 if values.dtype == bool else values, np.dtype(dtype))
    with np.errstate(invalid="ignore"):
        whole = values.astype(dtype)
    if not np.array_equal(whole, values):
        raise ValueError(
            f"The column {name!r} has gaps or numbers that are no {dtype}. Use floats."
        )
    return whole


def _sets(holdings: SiteDataset) -> list[FederatedData]:
    return [data for data in (holdings.splits.train, holdings.splits.test) if data is not None]


def _standing(data: FederatedData) -> Standing:
    rows = rows_of(data)
    weights = rows.column(WEIGHT) if WEIGHT in data.features else np.ones(len(rows.numbers))
    if "y" in data.features:
        is_counted = rows.column("y") != IGNORED
        weights = weights * is_counted.sum(axis=tuple(range(1, is_counted.ndim)))
    _, owners = np.unique(persons(data), return_inverse=True)
    return Standing(np.bincount(owners, weights), is_weighted=WEIGHT in data.features)
