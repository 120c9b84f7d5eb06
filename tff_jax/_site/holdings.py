"""A site's data as one client: read in the site's way, then divided and encoded in the server's."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_jax.data import _dataset
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data._remote import Json
from tff_jax.data._table import Table
from tff_jax.data.readers import base, files
from tff_jax.data.readers.base import Known, Options
from tff_jax.data.tasks import loading, preparation, summary
from tff_jax.data.tasks.encoding import Encoder, Encoding
from tff_jax.data.tasks.findings import Wishes
from tff_jax.data.tasks.preparation import Division, Splits
from tff_jax_executor import api
from tff_jax_proto.sites.wire import Refusal


class Encoded(NamedTuple):
    parts: dict[str, FederatedData]  # "train" and "test".
    digest: str


class Holdings:
    def __init__(
        self, name: str, data: str, test_data: str | None, split: str | None, options: Json
    ) -> None:
        self._name, self._files = name, (data, split, test_data)
        self._divided = functools.lru_cache(2)(self._divide)
        self._encoded = functools.lru_cache(2)(self._encode)
        self.splits, self.options = self._splits(Options(**options))
        given, known = self.options.label_column, self.options.known
        named = None if given is None else known.named(given)
        self._label = base.label_column(named, self.splits.train.features)
        files.tell(known)

    def summary(self) -> list[str]:
        train, test = self.splits.train, self.splits.test
        more = "" if test is None else f" and {test.sizes.sum():,} to test on"
        lines = [f"{train.sizes.sum():,} rows{more}, of {summary.some(train.features)}"]
        return lines + [f"Label: {self._label}"] * bool(self._label)

    def _splits(self, options: Options) -> tuple[Splits, Options]:
        data, split, test = self._files
        found = loading.read_splits(data, options, split, 0, test)

        def whole(data: FederatedData) -> FederatedData:
            return FederatedData(
                [self._name], data.sizes.sum(keepdims=True), rows_of(data).as_stored()
            )

        held = None if found.test is None else whole(found.test)
        return found._replace(train=whole(found.train), test=held), options

    def named(self, columns: Sequence[str]) -> list[str]:
        """Those of the server's that this site reads."""
        return self.options.among(columns, self.splits.train.features)

    def divided(self, reading: Json) -> tuple[Division, Options]:
        return self._divided(json.dumps(reading, sort_keys=True))

    def _divide(self, text: str) -> tuple[Division, Options]:
        reading, splits, options = json.loads(text), self.splits, self.options
        label = self._label
        if reading["label"] is not None:
            asked = self.named([reading["label"]])
            if not asked or (options.label_column is not None and asked != [label]):
                raise Refusal(f"Its label column is not {reading['label']!r}.")
            label = asked[0]
        if label is None and reading["needs_label"]:
            raise Refusal("It has no label column. Name one with --label-column.")
        options = dataclasses.replace(options, label_column=label)
        if (ignored := self.named(reading["ignore"])) + (texts := self.named(reading["text"])):
            more: Json = {"ignore_columns": [*options.ignore_columns, *ignored], "known": Known()}
            more["text_columns"] = [*options.text_columns, *texts]
            splits, options = self._splits(dataclasses.replace(options, **more))
        declared = {n: x for n, x in reading["categories"].items() if self.named([n]) == [label]}
        same: dict[str, Any] = {
            name: reading[name] for name in ("test_fraction", "seed", "needs_label")
        }
        division = preparation.divide(splits, options, Wishes(categories=declared, **same))
        files.tell(options.known)
        return division, options

    def encoded(self, recipe: Json) -> Encoded:
        return self._encoded(json.dumps([recipe["reading"], recipe["encoding"]], sort_keys=True))

    def _encode(self, text: str) -> Encoded:
        reading, given = json.loads(text)
        (study, label, _, _), options = self.divided(reading)
        encoding = Encoding(
            given["inputs"], given["label"], given["classes"], weight=given["weight"]
        )
        is_text = {entry["column"]: "categories" in entry for entry in encoding.inputs}
        for entry in encoding.inputs:
            may_lack = entry.get("indicator") or "" in entry.get("categories", ())
            if not may_lack and not base.match(entry["column"], study.train.features):
                raise Refusal(f"It has no column {entry['column']!r}, which the model needs.")
        if encoding.label:
            if base.match(encoding.label["column"], study.train.features) != label:
                raise Refusal(f"Its label column is not {encoding.label['column']!r}.")
            is_text[encoding.label["column"]] = isinstance((encoding.classes or [0])[0], str)
        is_text |= {encoding.weight: False} if encoding.weight else {}
        encoder = Encoder(encoding, options.known.note)
        train, test = (encoder.apply(aligned(data, is_text)) for data in (study.train, study.test))
        files.tell(options.known)
        return Encoded(
            {"train": train, "test": test}, _dataset.digest(train) + _dataset.digest(test)
        )

    def part(self, recipe: Json) -> FederatedData:
        data = self.encoded(recipe).parts[recipe["part"]]
        for fraction, seed, which in recipe["splits"]:
            data = data.split_examples(fraction, seed)[which]
        return data


def is_empty(data: FederatedData, name: str) -> bool:
    dtype, shape = data.features[name]
    return dtype.kind == "f" and not shape and bool(np.isnan(rows_of(data).column(name)).all())


def aligned(data: FederatedData, is_text: Mapping[str, bool]) -> FederatedData:
    """With these columns, under the server's names. One that the site lacks has empty cells."""
    rows, columns = rows_of(data), {}
    count = next(iter(rows.table.columns.values())).shape[0]
    for name, wants_text in is_text.items():
        own = base.match(name, data.features)
        if own and (data.features[own][0] == object) == wants_text:
            columns[name] = rows.table.columns[own]
        elif own and not is_empty(data, own):
            raise Refusal(f"Its column {name!r} is not {'text' if wants_text else 'numbers'}.")
        else:
            gaps = np.full(count, "", object) if wants_text else np.full(count, np.nan)
            columns[name] = api.InMemory.of(gaps)
    return FederatedData(data.ids, data.sizes, rows._replace(table=Table(columns)))
