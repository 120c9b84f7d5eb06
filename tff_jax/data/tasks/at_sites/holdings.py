"""A site's data as one client: read in the site's way, then divided and encoded in the server's."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_jax.data import _dataset
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data._remote import Json
from tff_jax.data._table import People, Table
from tff_jax.data.readers import base
from tff_jax.data.readers.base import Known, Options
from tff_jax.data.tasks import preparation
from tff_jax.data.tasks.columns import labels
from tff_jax.data.tasks.encoding import Encoder, Encoding
from tff_jax.data.tasks.findings import TaskOptions
from tff_jax.data.tasks.preparation import Division, Splits
from tff_jax_executor import api
from tff_jax_proto.sites.wire import Refusal


class Divided(NamedTuple):
    division: Division
    options: Options
    splits: Splits  # With the rows that have no label.


class Encoded(NamedTuple):
    parts: dict[str, FederatedData]  # "train" and "test".
    digest: str


class SiteDataset:
    def __init__(
        self, read: Callable[[Options], Splits], options: Options, tell: Callable[[Known], None]
    ) -> None:
        """`tell` passes on to the site's operator what was noted of the data."""
        self._read = read
        self._tell = tell
        self._divided = functools.lru_cache(2)(self._divide)
        self._encoded = functools.lru_cache(2)(self._encode)
        self.options = options
        self.splits = _each(read(options), _without_clients_as_people)
        given = options.label_column
        named = None if given is None else options.known.named(given)
        self.label = base.label_column(named, self.splits.train.features)
        tell(options.known)

    def named(self, columns: Sequence[str]) -> list[str]:
        """Those of the server's that this site reads."""
        return self.options.among(columns, self.splits.train.features)

    def check(self, reading: Json, encoding: Json | None) -> None:
        """Refuses what doesn't fit the site's columns. It looks at no row."""
        label = self._label_of(reading)
        person = reading.get("person")
        if person and not self.options.among([person], self.options.known.names.values()):
            raise Refusal(f"It has no column {person!r} to tell its people apart by.")
        if encoding is None:
            return
        for entry in encoding["inputs"]:
            may_lack = entry.get("indicator") or "" in entry.get("categories", ())
            if not may_lack and not self.named([entry["column"]]):
                raise Refusal(f"It has no column {entry['column']!r}, which the model needs.")
        if encoding["label"] and self.named([encoding["label"]["column"]]) != [label]:
            raise Refusal(f"Its label column is not {encoding['label']['column']!r}.")

    def _label_of(self, reading: Json) -> str | None:
        label = self.label
        if reading["label"] is not None:
            asked = self.named([reading["label"]])
            if not asked or (self.options.label_column is not None and asked != [label]):
                raise Refusal(f"Its label column is not {reading['label']!r}.")
            label = asked[0]
        if label is None and reading["needs_label"]:
            raise Refusal("It has no label column. Name one with --label-column.")
        return label

    def divided(self, reading: Json) -> Divided:
        return self._divided(json.dumps(reading, sort_keys=True))

    def _divide(self, text: str) -> Divided:
        reading = json.loads(text)
        label = self._label_of(reading)
        splits = self.splits
        options = dataclasses.replace(self.options, label_column=label)
        ignored = self.named(reading["ignore"])
        texts = self.named(reading["text"])
        if ignored or texts or reading.get("person"):
            options = dataclasses.replace(
                options,
                ignore_columns=[*options.ignore_columns, *ignored],
                text_columns=[*options.text_columns, *texts],
                person_column=reading.get("person") or options.person_column,
                known=Known(),
            )
            splits = _with_fewest_people(self._read(options), self.splits)
        declared = {n: x for n, x in reading["categories"].items() if self.named([n]) == [label]}
        same: dict[str, Any] = {
            name: reading[name] for name in ("test_fraction", "seed", "needs_label")
        }
        division = preparation.divide(splits, options, TaskOptions(categories=declared, **same))
        self._tell(options.known)
        return Divided(division, options, splits)

    def encoded(self, recipe: Json) -> Encoded:
        return self._encoded(json.dumps([recipe["reading"], recipe["encoding"]], sort_keys=True))

    def _encode(self, text: str) -> Encoded:
        reading, given = json.loads(text)
        (study, *_), options, _ = self.divided(reading)
        encoding = Encoding(
            given["inputs"], given["label"], given["classes"], weight=given["weight"]
        )
        is_text = {entry["column"]: "categories" in entry for entry in encoding.inputs}
        if encoding.label:
            is_text[encoding.label["column"]] = isinstance((encoding.classes or [0])[0], str)
        if encoding.weight:
            is_text[encoding.weight] = False
        sets = [aligned(data, is_text) for data in (study.train, study.test)]
        kept = [labels.without_rare(data, encoding) for data in sets]
        if lost := sum(int(data.sizes.sum() - own.sizes.sum()) for data, own in zip(sets, kept)):
            options.known.note(f"Rows with a rare label are left out: {lost:,}.")
        train, test = map(Encoder(encoding, options.known.note).apply, kept)
        self._tell(options.known)
        digest = _dataset.digest(train) + _dataset.digest(test)
        return Encoded({"train": train, "test": test}, digest)

    def part(self, recipe: Json) -> FederatedData:
        data = self.encoded(recipe).parts[recipe["part"]]
        for fraction, seed, which in recipe["splits"]:
            data = data.split_examples(fraction, seed)[which]
        return data


def persons(*sets: FederatedData) -> np.ndarray:
    """For each example of the sets, its person's number. Without a column, each is another's."""
    rows = list(map(rows_of, sets))
    people = [own.people for own in rows if own.people]
    if len(people) < len(sets):
        return np.arange(sum(len(own.numbers) for own in rows))
    if all(own is people[0] for own in people):
        return people[0].codes[np.concatenate([own.numbers for own in rows])].astype(np.int64)
    keys = [own for own in map(_dataset.people, sets) if own is not None]
    return np.unique(np.concatenate(keys), return_inverse=True)[1]


def people_in(*sets: FederatedData) -> int:
    return len(np.unique(persons(*sets)))


def _each(splits: Splits, change: Callable[[FederatedData], FederatedData]) -> Splits:
    test = None if splits.test is None else change(splits.test)
    return splits._replace(train=change(splits.train), test=test)


def _with(data: FederatedData, people: People | None) -> FederatedData:
    return FederatedData(data.ids, data.sizes, rows_of(data)._replace(people=people))


def _without_clients_as_people(data: FederatedData) -> FederatedData:
    """Here a client is the site, or one of its files."""
    people = rows_of(data).people
    return _with(data, people if people and people.column else None)


def _with_fewest_people(asked: Splits, own: Splits) -> Splits:
    """The server may say that more rows belong together than the site knew, but not fewer."""

    def chosen(data: FederatedData, known: FederatedData) -> FederatedData:
        is_coarser = people_in(data) < people_in(known)
        is_comparable = np.array_equal(rows_of(data).numbers, rows_of(known).numbers)
        return _with(data, rows_of(known).people) if is_comparable and not is_coarser else data

    asked = _each(asked, _without_clients_as_people)
    test = None if asked.test is None or own.test is None else chosen(asked.test, own.test)
    return asked._replace(train=chosen(asked.train, own.train), test=test)


def is_empty(data: FederatedData, name: str) -> bool:
    dtype, shape = data.features[name]
    return dtype.kind == "f" and not shape and bool(np.isnan(rows_of(data).column(name)).all())


def aligned(data: FederatedData, is_text: Mapping[str, bool]) -> FederatedData:
    """With these columns, under the server's names. One that the site lacks has empty cells."""
    rows = rows_of(data)
    columns = {}
    count = next(iter(rows.table.columns.values())).shape[0]
    for name, wants_text in is_text.items():
        own = base.match(name, data.features)
        if own and (data.features[own][0] == object) == wants_text:
            columns[name] = rows.table.columns[own]
        elif own and not is_empty(data, own):
            raise ValueError(f"The column {name!r} is not {'text' if wants_text else 'numbers'}.")
        else:
            gaps = np.full(count, "", object) if wants_text else np.full(count, np.nan)
            columns[name] = api.InMemory.of(gaps)
    return FederatedData(data.ids, data.sizes, rows._replace(table=Table(columns)))
