"""Reads data for a trained model, as its run read its own."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from tff_jax.data._dataset import FederatedData
from tff_jax.data.readers import base, files
from tff_jax.data.readers.base import Column, Known, Options
from tff_jax.data.readers.files import Files, Readable
from tff_jax.data.tasks import loading, preparation
from tff_jax.data.tasks.columns import labels
from tff_jax.data.tasks.encoding import Encoder, Encoding
from tff_jax.learning.runs.folder.task_file import Stored

_SPELLING = ["encoding", "decimal", "delimiter"]
_OPTIONS = ["split", "client_column", "label_column", "header", "missing", *_SPELLING]
_OF_TEXT = ["categories", "tokens"]


class Unlabelled(NamedTuple):
    columns: FederatedData  # As they were read.
    encoded: FederatedData
    names: list[str]  # Of the columns that say which row is which.


class Reader:
    def __init__(self, source: Readable, stored: Stored, given: Mapping[str, Any]) -> None:
        """`given` are the options in which the data differs from the run's."""
        for name in given.keys() - _OPTIONS:
            raise TypeError(f"There is no option {name!r}. They are {', '.join(_OPTIONS)}.")
        self._source, self._stored, encoding = source, stored, stored.encoding
        self._given = {name: x for name, x in given.items() if x is not None and x != ()}
        reading = stored.reading
        self.known = Known(list(reading.get("columns", ())), has_colours=reading.get("has_colours"))
        self.known.habits = {name: reading[name] for name in _SPELLING if reading.get(name)}
        for entry in encoding.inputs:
            self._want([entry["column"]], bool(encoding.vocabulary or entry.keys() & _OF_TEXT))
        self._client = self._given.get("client_column", reading.get("client"))
        self._label = self._given.get("label_column", (encoding.label or {}).get("column"))

    def unlabelled(self) -> Unlabelled:
        """The client is just another column here, so a row needs none."""
        names = self._want(self._named(self._client, base.CLIENT_NAMES), True)
        names += self._want(self._stored.reading.get("ids", []), True)
        data = self._read(client="")
        encoded = self._encoded(
            data, dataclasses.replace(self._stored.encoding, label=None, weight=None)
        )
        names += ["file"] * (self.known.has_colours is not None)
        return Unlabelled(data, encoded, [name for name in names if name in self.known.present])

    def to_evaluate(self, has_labels: bool) -> FederatedData:
        encoding = self._stored.encoding
        self._want([encoding.weight] if encoding.weight else [], False)
        if encoding.is_language:
            return self._encoded(self._read(self._client), encoding)
        if not has_labels:
            return self._encoded(
                self._read(self._client), dataclasses.replace(encoding, label=None)
            )
        is_text = isinstance((encoding.classes or [0])[0], str)
        wanted = self._want(self._named(self._label, base.LABEL_NAMES), is_text)
        data = self._read(self._client)
        name = base.guess(wanted, data.features)
        kept = name and labels.labelled(data, name, labels.gaps(data, name, encoding.classes or ()))
        if not (name and kept and kept.sizes.any()):
            raise ValueError(
                f"{files.title(self._source)} has no labels in {self._label or 'label'!r}. "
                "Name their column with --label-column, or use predict."
            )
        if lost := data.sizes.sum() - kept.sizes.sum():
            self.known.note(f"Rows without a label in {name!r} are left out: {lost:,}.")
        is_vector = data.features[name][1] == (len(encoding.classes or ()),)
        label = {"one_hot": is_vector and not self._stored.shapes["y"], "column": name}
        return self._encoded(kept, dataclasses.replace(encoding, label=label))

    def _named(self, column: Column | None, usual: list[str]) -> list[str]:
        return usual if column is None else [self.known.named(column)]

    def _want(self, names: list[str], is_text: bool) -> list[str]:
        """Has them read in that way. Returns those that had no role yet."""
        new = [name for name in names if base.key(name) not in self.known.names]
        self.known.is_text |= dict.fromkeys(new, is_text)
        self.known.names |= {base.key(name): name for name in new}
        return new

    def _read(self, client: Column | None) -> FederatedData:
        given, reading = self._given, self._stored.reading
        spelling: dict[str, Any] = {name: given.get(name) for name in _SPELLING}
        options = Options(
            client,
            self._label,
            header=given.get("header", reading.get("header")),
            missing=given.get("missing") or reading.get("missing") or (),
            only=list(self.known.is_text),
            is_raw=bool(self._stored.encoding.processor),
            known=self.known,
            **spelling,
        )
        found = loading.opened(self._source, options, 0)
        if isinstance(found, Files):
            found = found.read(given.get("split", "test" if "test" in found.splits else None))
        if client and "client_column" in given and self.known.client is None:
            raise ValueError(f"{files.title(self._source)} has no column {client!r} of clients.")
        return found

    def _encoded(self, data: FederatedData, encoding: Encoding) -> FederatedData:
        try:
            preparation.check_columns(encoding, data, self.known, "The data")
            encoded = Encoder(encoding, self.known.note).apply(data)
            for name, (_, shape) in encoded.features.items():
                if shape != (usual := self._stored.shapes.get(name, shape)):
                    raise ValueError(f"Its {name} has the shape {list(shape)}, not {list(usual)}.")
        except ValueError as error:
            title = files.title(self._source)
            raise ValueError(f"Can't use {title} with this run. {error}") from None
        return encoded
