"""Reads data for a trained model, as its run read its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tff_jax.data._dataset import FederatedData
from tff_jax.data.readers import base, files
from tff_jax.data.readers.base import Column, Known, Options
from tff_jax.data.readers.files import Files, Readable
from tff_jax.data.tasks import kinds, preparation, sources
from tff_jax.data.tasks.columns import labels
from tff_jax.data.tasks.encoding import Encoding
from tff_jax.data.tasks.stored.task_file import TaskFile

_SPELLING = ["encoding", "decimal", "delimiter"]
_OPTIONS = ["split", "client_column", "label_column", "header", "missing", *_SPELLING]


class Unlabelled(NamedTuple):
    """Data to predict for."""

    columns: FederatedData  # As they were read.
    encoded: FederatedData
    names: list[str]  # The columns that say which row is which.


class Reader:
    """Reads only the columns that a run's model needs, each as text or numbers as the run did.

    Attributes:
        known: What the files show, with the warnings for the user.
    """

    def __init__(self, source: Readable, stored: TaskFile, given: Mapping[str, Any]) -> None:
        """`given` are the options in which the data differs from the run's."""
        if unknown := sorted(given.keys() - _OPTIONS):
            raise TypeError(f"There is no option {unknown[0]!r}. They are {', '.join(_OPTIONS)}.")
        self._source = source
        self._stored = stored
        self._given = {name: x for name, x in given.items() if x is not None and x != ()}
        reading = stored.reading
        self.known = Known(
            order=list(reading.get("columns", ())),
            has_colours=reading.get("has_colours"),
            habits={name: reading[name] for name in _SPELLING if reading.get(name)},
        )
        encoding = stored.encoding
        kind = kinds.of(encoding)
        for entry in encoding.inputs:
            self._want([entry["column"]], is_text=kind.is_text(entry))
        self._client = self._given.get("client_column", reading.get("client"))
        self._label = self._given.get("label_column", (encoding.label or {}).get("column"))

    def unlabelled(self) -> Unlabelled:
        """Reads data to predict for. The client is just another column, so a row needs none."""
        names = self._want(self._named(self._client, base.CLIENT_NAMES), is_text=True)
        names += self._want(self._stored.reading.get("ids", []), is_text=True)
        data = self._read(client="")
        encoding = dataclasses.replace(self._stored.encoding, label=None, weight=None)
        encoded = self._encoded(data, encoding)
        if self.known.has_colours is not None:  # They are images, which their paths tell apart.
            names.append("file")
        return Unlabelled(data, encoded, [name for name in names if name in self.known.present])

    def to_evaluate(self, has_labels: bool) -> FederatedData:
        """Reads data with its clients, its weights and, if the model needs them, its labels."""
        encoding = self._stored.encoding
        if encoding.weight:
            self._want([encoding.weight], is_text=False)
        if encoding.is_language:  # The text is its own label.
            return self._encoded(self._read(self._client), encoding)
        if not has_labels:
            encoding = dataclasses.replace(encoding, label=None)
            return self._encoded(self._read(self._client), encoding)

        classes = encoding.classes or []
        is_text = bool(classes) and isinstance(classes[0], str)
        candidates = self._want(self._named(self._label, base.LABEL_NAMES), is_text=is_text)
        data = self._read(self._client)
        name, labelled = self._labelled(data, candidates, classes)
        is_one_hot = data.features[name][1] == (len(classes),) and not self._stored.shapes["y"]
        label = {"one_hot": is_one_hot, "column": name}
        return self._encoded(labelled, dataclasses.replace(encoding, label=label))

    def _labelled(
        self, data: FederatedData, candidates: list[str], classes: list[Any]
    ) -> tuple[str, FederatedData]:
        """Returns the column of labels, and the examples that have one."""
        if name := base.guess(candidates, data.features):
            labelled = labels.labelled(data, name, labels.gaps(data, name, classes))
            if labelled.sizes.any():
                if lost := data.sizes.sum() - labelled.sizes.sum():
                    self.known.note(f"Rows without a label in {name!r} are left out: {lost:,}.")
                return name, labelled
        raise ValueError(
            f"{files.title(self._source)} has no labels in {self._label or 'label'!r}. "
            "Name their column with --label-column, or use predict."
        )

    def _named(self, column: Column | None, usual: Sequence[str]) -> Sequence[str]:
        """Returns a column's name, or the `usual` names if none was given."""
        return usual if column is None else [self.known.named(column)]

    def _want(self, names: Sequence[str], *, is_text: bool) -> list[str]:
        """Asks for columns to be read, and returns those that weren't asked for already."""
        new = [name for name in names if base.key(name) not in self.known.names]
        self.known.is_text |= dict.fromkeys(new, is_text)
        self.known.names |= {base.key(name): name for name in new}
        return new

    def _read(self, client: Column | None) -> FederatedData:
        given = self._given
        reading = self._stored.reading
        options = Options(
            client_column=client,
            label_column=self._label,
            encoding=given.get("encoding"),
            decimal=given.get("decimal"),
            delimiter=given.get("delimiter"),
            header=given.get("header", reading.get("header")),
            missing=given.get("missing") or reading.get("missing") or (),
            only=list(self.known.is_text),
            is_raw=self._stored.is_pretrained,
            known=self.known,
        )
        found = sources.opened(self._source, options, seed=0)
        if isinstance(found, Files):
            usual_split = "test" if "test" in found.splits else None
            found = found.read(given.get("split", usual_split))
        if client and "client_column" in given and self.known.client is None:
            raise ValueError(f"{files.title(self._source)} has no column {client!r} of clients.")
        return found

    def _encoded(self, data: FederatedData, encoding: Encoding) -> FederatedData:
        try:
            preparation.check_columns(encoding, data, self.known, "The data")
            encoded = kinds.encode(encoding, data, self.known.note)
            for name, (_, shape) in encoded.features.items():
                expected = self._stored.shapes.get(name, shape)
                if shape != expected:
                    raise ValueError(
                        f"Its {name} has the shape {list(shape)}, not {list(expected)}."
                    )
        except ValueError as error:
            title = files.title(self._source)
            raise ValueError(f"Can't use {title} with this run. {error}") from None
        return encoded
