"""What a program may ask of a site's data: each kind in words, and as its arguments."""

import json
from collections.abc import Callable, Iterable

import federated_language as fl
import numpy as np

from tff_jax._site import answers
from tff_jax._site.holdings import Holdings, aligned
from tff_jax._site.shelf import Shelf
from tff_jax.data import _table
from tff_jax.data._dataset import rows_of
from tff_jax.data._remote import Json
from tff_jax.data.tasks.spellings import Places
from tff_jax_executor import api
from tff_jax_proto.sites.wire import Refusal

_ANSWERS: dict[str, Callable[[Holdings, Json], dict[str, np.ndarray]]] = {
    "columns": answers.columns,
    "values": answers.values,
    "steepness": answers.steepness,
    "classes": answers.classes,
}


class Source:
    def __init__(self, about: Json, holdings: Holdings) -> None:
        self._about, self._kind, self._holdings = about, about["kind"], holdings

    def described(self) -> str:
        about = self._about
        if self._kind == "rows":
            return f"all rows, with {_listed(name for name, _, _ in about['columns'])}"
        if self._kind == "columns":
            return "the names and kinds of the columns, and what marks a missing value"
        if self._kind == "values":
            asked = {
                "numbers": "the sum, the sum of squares and the number of gaps in {}",
                "lists": "the different values in {}, and how often each label occurs",
                "declared": "whether a value in {} is missing from the server's list",
            }
            parts = [text.format(_listed(about[key])) for key, text in asked.items() if about[key]]
            return "; ".join(["the number of rows", *parts])
        encoding, part = about["encoding"], {"train": "training", "test": "test"}[about["part"]]
        used = [entry["column"] for entry in [*encoding["inputs"], encoding["label"]] if entry]
        used += [encoding["weight"]] if encoding["weight"] else []
        rows = f"{'a part of ' * bool(about['splits'])}the {part} rows, with {_listed(used)}"
        if self._kind == "batches":
            return f"batches of {rows}; work: {json.dumps(about['work'])}"
        return {
            "steepness": f"a count and the summed products of the inputs, over {rows}",
            "classes": f"a count of each class, over {rows}",
        }[self._kind]

    def columns(self, details: Json, shelf: Shelf) -> list[api.Column]:
        about, holdings = self._about, self._holdings
        if self._kind == "rows":
            return [self._rows()]
        if self._kind == "batches":
            shelf.check_data(holdings.encoded(about).digest)
            work = about["work"] | {"seed": details["seed"]}
            return api.columns_of(holdings.part(about).cohort([0], about["size"], **work))
        found = _ANSWERS[self._kind](holdings, about)
        return [self.tensor(np.asarray(found[name])) for name in sorted(found)]

    @staticmethod
    def tensor(array: np.ndarray) -> api.Column:
        return api.Column.of_tensors(fl.TensorType(array.dtype, array.shape), [array])

    def _rows(self) -> api.Column:
        asked, splits = self._about["columns"], self._holdings.splits
        for name, _, _ in asked:
            if not self._holdings.named([name]):
                raise Refusal(f"It has no column {name!r}.")
        is_text = {name: texts is not None for name, _, texts in asked}
        parts = [rows_of(aligned(data, is_text)) for data in splits[:2] if data is not None]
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
        raise Refusal(f"Its column {name!r} has gaps or numbers that are no {dtype}. Use floats.")
    return whole


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "no column"
