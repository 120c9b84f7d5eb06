"""Turns a source's features into a model's inputs `x` and labels `y`, the way a task decided."""

import dataclasses
import math
from typing import Any

import numpy as np

from tff_jax.data import _table
from tff_jax.data._dataset import IGNORED, WEIGHT, FederatedData, rows_of
from tff_jax.data._table import Features
from tff_jax.data.tasks.columns import spellings
from tff_jax.data.tasks.columns.spellings import Places
from tff_jax.data.tasks.processors import ImageProcessor, Note, Processed, Processor, Tokenizer

Entry = dict[str, Any]  # A `column`, and what is done with it. docs/format.md lists the keys.


@dataclasses.dataclass(frozen=True)
class Encoding:
    inputs: list[Entry]
    label: Entry | None
    classes: list[Any] | None
    vocabulary: list[str] | None = None
    length: int = 0  # To which texts are padded.
    weight: str | None = None
    processor: Processor | None = None  # A pretrained model's, which makes `x` a dict.

    @property
    def is_language(self) -> bool:
        """Whether each token's label is the next one."""
        return bool(self.inputs and self.inputs[0].get("next"))


class Encoder:
    def __init__(self, encoding: Encoding, note: Note) -> None:
        self._encoding, self._note = encoding, note
        self._classes = Places(encoding.classes or ())
        self._categories = {
            entry["column"]: Places(entry["categories"])
            for entry in encoding.inputs
            if "categories" in entry
        }

    def apply(self, data: FederatedData) -> FederatedData:
        writer, encoding = _table.Writer(), self._encoding
        label = encoding.label["column"] if encoding.label else None
        weight = (
            encoding.weight if encoding.weight in data.features else None
        )  # A test set may lack it.
        names = [entry["column"] for entry in encoding.inputs]
        rows = rows_of(data)
        if isinstance(encoding.processor, ImageProcessor):
            return self._with_images(encoding.processor, data, label, weight)
        # Reading many columns out of their order would take far longer than reading `x` so.
        order = (
            np.argsort(rows.numbers, kind="stable")
            if len(names) > 2
            else np.arange(len(rows.numbers))
        )
        for piece in rows.at(order).pieces(*names, *filter(None, [label, weight])):
            writer.append(self._inputs(piece) | self._others(piece, label, weight))
        encoded = rows.moved(writer.finish(), np.argsort(order, kind="stable"))
        return FederatedData(data.ids, data.sizes, encoded)

    def _inputs(self, piece: Features) -> dict[str, Any]:
        """`x`, and for a language model `y`."""
        encoding, tokenizer = self._encoding, self._encoding.processor
        if not isinstance(tokenizer, Tokenizer):
            return {"x": self.x(piece)}
        texts, length = [piece[x["column"]] for x in encoding.inputs], encoding.inputs[0]["tokens"]
        if not encoding.is_language:
            return {"x": tokenizer.inputs(texts, length, self._note)}
        return dict(zip("xy", tokenizer.shifted(texts[0], length, not encoding.label, self._note)))

    def _others(self, piece: Features, label: str | None, weight: str | None) -> Features:
        has_labels = label is not None and not self._encoding.is_language
        labels = {"y": self._y(label, piece[label])} if label and has_labels else {}
        return labels | ({WEIGHT: _weights(weight, piece[weight])} if weight else {})

    def _with_images(
        self, processor: ImageProcessor, data: FederatedData, label: str | None, weight: str | None
    ) -> FederatedData:
        writer, rows, entry = _table.Writer(), rows_of(data), self._encoding.inputs[0]
        for piece in rows.pieces(label, *filter(None, [weight])) if label else ():
            writer.append(self._others(piece, label, weight))
        table, images = writer.finish(), Processed(processor, rows, entry["column"], entry["image"])
        table = table.extended(_table.flattened({"x": {"pixel_values": images}}))
        return FederatedData(data.ids, data.sizes, rows.moved(table, np.arange(len(rows.numbers))))

    def x(self, piece: Features) -> np.ndarray:
        inputs = self._encoding.inputs
        if self._encoding.vocabulary:
            return self._characters(inputs[0]["column"], piece[inputs[0]["column"]])
        parts = [self._input(entry, piece[entry["column"]]) for entry in inputs]
        if len(parts) == 1 and parts[0].ndim > 1:
            return parts[0]
        columns = [part.reshape(len(part), math.prod(part.shape[1:])).T for part in parts]
        # Narrow columns are quicker to join as rows, and then to turn.
        return np.concatenate(columns).T

    def _input(self, entry: Entry, values: np.ndarray) -> np.ndarray:
        name = entry["column"]
        if "categories" in entry:
            places = self._categories[name].of(values)
            if "other" in entry:
                is_other = (places < 0) & ~np.isin(values, spellings.GAPS)
                places = np.where(is_other, self._categories[name][entry["other"]], places)
            unseen = [x for x in spellings.texts(values[places < 0]) if x not in spellings.GAPS]
            if unseen:
                self._note(
                    f"The column {name!r} has values that training never saw, such as "
                    f"{unseen[0][:40]!r}. They count as none of its categories."
                )
            return (places[..., None] == np.arange(len(entry["categories"]))).astype(np.float32)
        gaps = np.isnan(values)
        if values.ndim == 1 and gaps.any():
            values = np.where(gaps, _filling(entry), values)
        if "range" in entry:
            values = np.clip(values.astype(np.float64), *entry["range"])
        numbers = _numbers(name, values, entry.get("mean"), entry.get("scale"))
        return np.stack([numbers, gaps]).T if entry.get("indicator") else numbers

    def _y(self, name: str, labels: np.ndarray) -> np.ndarray:
        classes = self._encoding.classes
        if classes is not None and classes == self._encoding.vocabulary:
            return self._characters(name, labels)
        if (self._encoding.label or {}).get("one_hot"):
            return labels.argmax(axis=1).astype(np.int32)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if classes is None:
            return _numbers(name, labels)
        places = self._classes.of(labels)
        is_ignored = (places < 0) & (labels.dtype.kind in "if" and labels == IGNORED)
        for label in labels[(places < 0) & ~is_ignored][:1].tolist():
            raise ValueError(
                f"The column {name!r} has the label {label!r}, which is none of the classes "
                f"{', '.join(map(repr, classes[:12]))}. Spell it as one, or remove its rows."
            )
        return np.where(is_ignored, np.int32(IGNORED), places)

    def _characters(self, name: str, texts: np.ndarray) -> np.ndarray:
        length, given = self._encoding.length, spellings.texts(texts)
        if any(len(text) > length for text in given):
            self._note(f"Of a long text in {name!r}, only the last {length:,} characters count.")
        joined = "".join(
            text[len(text) - length :] if len(text) > length else text.rjust(length, "\0")
            for text in given
        )
        points = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
        known = np.array([ord(character or "\0") for character in self._encoding.vocabulary or ()])
        places = np.minimum(np.searchsorted(known, points), len(known) - 1)
        if (known[places] != points).any():
            self._note(f"Characters in {name!r} that training never saw count as padding.")
        return (
            np.where(known[places] == points, places, 0)
            .astype(np.int32)
            .reshape(len(texts), length)
        )


def _filling(entry: Entry) -> float:
    if "fill" not in entry and "mean" not in entry:
        raise ValueError(
            f"The column {entry['column']!r} has an empty cell, and the run stored no value for "
            "one. Fill it in, or remove the row."
        )
    return entry["fill" if "fill" in entry else "mean"]


def _numbers(
    name: str, values: np.ndarray, mean: float | None = None, scale: float | None = None
) -> np.ndarray:
    _check_finite(name, values)
    if mean is not None and scale is not None:
        values = (values.astype(np.float64, copy=False) - mean) / scale
    elif scale is not None:
        values = values.astype(np.float32) / np.float32(scale)
    values = values.astype(np.float32) if values.dtype == bool else values
    return _table.cast(name, values, np.dtype(np.float32))


def _check_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"The feature {name!r} has NaN or infinity. Fill in or remove those examples."
        )


def _weights(name: str, values: np.ndarray) -> np.ndarray:
    is_numeric = values.dtype != object and values.size == len(values)
    if not (is_numeric and ((values >= 0) & np.isfinite(values)).all()):
        raise ValueError(f"The weights in {name!r} must be a number, 0 or more, for each example.")
    return values.ravel().astype(np.float32)
