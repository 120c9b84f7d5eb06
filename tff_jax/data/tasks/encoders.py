"""Turns a source's features into a model's inputs `x` and labels `y`."""

import math
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_jax._support import checks
from tff_jax.data import _table
from tff_jax.data._dataset import (
    IGNORED,
    NOBODY,
    WEIGHT,
    ClientId,
    FederatedData,
    is_central,
    owners,
    rows_of,
)
from tff_jax.data._table import Features, Rows
from tff_jax.data.readers import base

MAX_CATEGORIES = 1000  # In a column of text that is an input.
MAX_CLASSES = 100_000
MAX_CHARACTERS = 4096  # In a text that is the input.

Input = dict[str, Any]  # A `column`, with its `mean` and `scale` or its `categories`.


class Roles(NamedTuple):
    """What the caller of `load` said about the columns."""

    label: str | None
    weight: str | None
    categories: Mapping[str, Sequence[str | int]]
    standardize: bool
    regression: bool
    version: int


class Encoder:
    def __init__(self, train: FederatedData, test: FederatedData, roles: Roles) -> None:
        self._train, self._test, self._version = train, test, roles.version
        self._label = _label(train, roles.label)
        self._weight = roles.weight and base.find(roles.weight, train.features)
        self._given = {base.find(name, train.features): x for name, x in roles.categories.items()}
        self._leaks: list[str] = []
        names = _input_names(train, self._label, self._weight)
        for name in [*names, self._label]:
            if _form(test, name) != _form(train, name):
                raise ValueError(
                    f"The feature {name!r} is {_form(train, name)} in the training set and "
                    f"{_form(test, name)} in the test set."
                )
        self.vocabulary: list[str] | None = None
        self.classes: list[Any] | None = None
        self.inputs: list[Input] = [{"column": name} for name in names]
        self._label_length = 0
        if len(names) == 1 and train.features[names[0]] == (object, ()):
            self._learn_text(names[0])
        else:
            self._learn_columns(roles.standardize)
        if not self._label_length:
            self._learn_labels(roles.regression)
        for name in self._given:
            raise ValueError(
                f"Categories are for text or for class labels, and {name!r} is neither."
            )

    def _values(self, name: str) -> Iterator[np.ndarray]:
        for data in self._train, self._test:
            yield from (piece[name] for piece in rows_of(data).pieces(name))

    def _distinct(self, name: str, limit: int) -> list[Any] | None:
        """The values that the column may have, in order; or `None` if they are too many."""
        given, holders = self._given.pop(name, None), dict[Any, set[ClientId]]()
        for data in self._train, self._test:
            for value, client in _some_holders(data, name):
                holders.setdefault(value, set()).add(client)
                if given is None and len(holders) > limit:
                    return None
        signed = [value for value in holders if not isinstance(value, str) and value < 0]
        if signed == [IGNORED] and self._version > 1:
            del holders[IGNORED]
        if given is not None:
            return _declared(name, given, list(holders), self._train.features[name][0] == object)
        if any(len(own) == 1 and next(iter(own)) is not NOBODY for own in holders.values()):
            self._leaks.append(
                f"the list of values in {name!r}, one of which only one client has. Give that list "
                "in categories=, or with --categories"
            )
        _warn_of_look_alikes(name, set(holders))
        return sorted(holders)

    def _learn_text(self, name: str) -> None:
        """The input is characters. If the labels are as long, each character has its own."""
        characters, lengths = {""}, dict[str, set[int]]()  # The empty one pads short texts.
        is_text = self._train.features[self._label][0] == object
        for column in [name, self._label] if is_text else [name]:
            for texts in map(_texts, self._values(column)):
                lengths.setdefault(column, set()).update(map(len, texts))
                characters.update("".join(texts))
        self.vocabulary, self._length = sorted(characters), max(lengths[name])
        if not is_central(self._train):
            self._leaks.append(
                "the vocabulary and the longest text, which were found in the data. Encode the "
                "text by a public vocabulary yourself"
            )
        if self._length > MAX_CHARACTERS:
            raise ValueError(
                f"A text in {name!r} has {self._length:,} characters, and the limit is "
                f"{MAX_CHARACTERS:,}. Cut it into several examples."
            )
        if lengths.get(self._label) == lengths[name] == {self._length} and self._length > 1:
            self.classes, self._label_length = self.vocabulary, self._length

    def _learn_columns(self, standardize: bool) -> None:
        scalars = []
        for entry in self.inputs:
            dtype, shape = self._train.features[entry["column"]]
            if dtype == object:
                entry["categories"] = self._categories(entry["column"])
            elif dtype == np.uint8 and shape:
                entry["scale"] = 255.0
            elif standardize and not shape:
                scalars.append(entry)
        if scalars:
            self._leaks.append(
                "the exact means and deviations that standardized this data. Load it with "
                "standardize=False, and scale it by public figures"
            )
            means, deviations = _moments(self._train, [entry["column"] for entry in scalars])
            for entry, mean, deviation in zip(scalars, means.tolist(), deviations.tolist()):
                entry.update(mean=mean, scale=deviation if deviation > 1e-12 * abs(mean) else 1.0)

    def _categories(self, name: str) -> list[str]:
        count = int(self._train.sizes.sum() + self._test.sizes.sum())
        found = self._distinct(name, min(MAX_CATEGORIES, max(count // 2, 10)))
        if found is None:
            raise ValueError(
                f"The column {name!r} has too many different texts to be categories. Name it among "
                "the columns to ignore, or as the client column."
            )
        return found

    def _learn_labels(self, regression: bool) -> None:
        dtype, shape = self._train.features[self._label]
        is_text, is_vector = dtype == object, len(shape) == 1 and shape != (1,)
        may_be_one_hot = is_vector and not (is_text or regression)
        self._is_one_hot = may_be_one_hot and all(map(_is_one_hot, self._values(self._label)))
        if self._is_one_hot:
            self.classes = list(range(shape[0]))
        elif is_text and regression:
            raise ValueError(f"Regression needs numbers, but the column {self._label!r} is text.")
        elif is_text or not (regression or any(map(_has_fractions, self._values(self._label)))):
            self.classes = self._distinct(self._label, MAX_CLASSES)
            if self.classes is None or len(self.classes) < 2:
                raise ValueError(
                    f"A classifier needs from 2 to {MAX_CLASSES:,} different labels in "
                    f"{self._label!r}. Choose another label column, or ask for regression."
                )
            self.classes = self.classes if is_text else list(map(int, self.classes))

    def apply(self, data: FederatedData) -> FederatedData:
        writer, names = _table.Writer(), [entry["column"] for entry in self.inputs]
        weight = self._weight if self._weight in data.features else None  # A test set may lack it.
        for piece in rows_of(data).pieces(*names, self._label, *filter(None, [weight])):
            weights = {WEIGHT: _weights(weight, piece[weight])} if weight else {}
            writer.append({"x": self._x(piece), "y": self._y(piece[self._label]), **weights})
        rows = Rows(writer.finish(), np.arange(data.sizes.sum()), rows_of(data).leaks)
        return FederatedData(data.ids, data.sizes, rows.leaking(*self._leaks))

    def _x(self, piece: Features) -> np.ndarray:
        if self.vocabulary:
            return self._characters(piece[self.inputs[0]["column"]], self._length)
        parts = [_encode(entry, piece[entry["column"]]) for entry in self.inputs]
        if len(parts) == 1 and parts[0].ndim > 1:
            return parts[0]
        return np.concatenate([p.reshape(len(p), math.prod(p.shape[1:])) for p in parts], 1)

    def _y(self, labels: np.ndarray) -> np.ndarray:
        if self._label_length:
            return self._characters(labels, self._label_length)
        if self._is_one_hot:
            return labels.argmax(axis=1).astype(np.int32)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if self.classes is None:
            return _encode({"column": self._label}, labels)
        places = _positions(self.classes, labels)
        if labels.dtype.kind in "if" and IGNORED not in self.classes:
            places[labels == IGNORED] = IGNORED
        return places

    def _characters(self, texts: np.ndarray, length: int) -> np.ndarray:
        joined = "".join(text.rjust(length, "\0") for text in _texts(texts))
        points = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
        known = [ord(character or "\0") for character in self.vocabulary or ()]
        return np.searchsorted(known, points).astype(np.int32).reshape(len(texts), length)


def _label(data: FederatedData, given: str | None) -> str:
    names = data.features
    found = base.label_column(given, names)
    if found is None:
        raise ValueError(f"Name its label column. {checks.choices('', names)}")
    return found


def _input_names(data: FederatedData, label: str, weight: str | None) -> list[str]:
    """The one array of numbers, such as an image, if there is just one; else all other columns."""
    others = {name: form for name, form in data.features.items() if name not in (label, weight)}
    arrays = [name for name, (dtype, shape) in others.items() if dtype != object and shape]
    if not others:
        raise ValueError(f"It has no column but its labels, {label!r}.")
    if len(arrays) == 1:
        return arrays
    return ["x"] if others.get("x") == (object, ()) else sorted(others)


def _form(data: FederatedData, name: str) -> str:
    if name not in data.features:
        return "missing"
    dtype, shape = data.features[name]
    return f"{'text' if dtype == object else 'numbers'} of the shape {list(shape)}"


def _texts(values: np.ndarray) -> list[str]:
    return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in values.flat]


def _some_holders(data: FederatedData, name: str) -> Iterator[tuple[Any, ClientId]]:
    """Each value with the first and the last client that has it, in each piece of the data."""
    clients, start = owners(data), 0
    for values in (piece[name] for piece in rows_of(data).pieces(name)):
        flat = _texts(values) if values.dtype == object else values.ravel().tolist()
        own = np.repeat(clients[start : start + len(values)], math.prod(values.shape[1:])).tolist()
        for found in dict(zip(flat, own)), dict(zip(reversed(flat), reversed(own))):
            yield from ((value, data.ids[client]) for value, client in found.items())
        start += len(values)


def _declared(name: str, given: Sequence[str | int], found: list[Any], is_text: bool) -> list[Any]:
    if isinstance(given, str) or not (is_text or all(str(x).lstrip("-").isdigit() for x in given)):
        kind = "texts" if is_text else "whole numbers"
        raise ValueError(f"The categories of {name!r} must be a list of {kind}, got {given!r}.")
    declared: set[Any] = set(map(str if is_text else int, given))
    for value in sorted(set(found) - declared):
        raise ValueError(f"The column {name!r} has {value!r}. Add it to the column's categories.")
    return sorted(declared)


def _weights(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype == object or values.size != len(values) or (_finite(name, values) < 0).any():
        raise ValueError(f"The weights in {name!r} must be a number, 0 or more, for each example.")
    return values.ravel().astype(np.float32)


def _warn_of_look_alikes(name: str, values: set[Any]) -> None:
    words = sorted(value for value in values if isinstance(value, str) and len(value) > 1)
    seen: dict[str, str] = {}
    for word in words:
        other = seen.setdefault(unicodedata.normalize("NFKC", word).casefold().strip(" ."), word)
        if other != word:
            message = f"The column {name!r} has both {other!r} and {word!r}, which count as two."
            return warnings.warn(message, stacklevel=2)


def _has_fractions(values: np.ndarray) -> bool:
    if values.dtype.kind in "biu":
        return False
    return not (np.isfinite(values) & (np.round(values) == values)).all()


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def _positions(known: Sequence[Any], values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return np.searchsorted(known, values).astype(np.int32)
    places = {text: place for place, text in enumerate(known)}
    return np.array([places[text] for text in _texts(values)], np.int32).reshape(values.shape)


def _moments(data: FederatedData, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of each column. Sums are about the first row, for precision."""
    origin: Any = None
    sums, squares = np.zeros((2, len(names)))
    for piece in rows_of(data).pieces(*names):
        rows = np.stack([_finite(name, piece[name]) for name in names], axis=1).astype(np.float64)
        origin = rows[0] if origin is None else origin
        sums, squares = sums + (rows - origin).sum(0), squares + np.square(rows - origin).sum(0)
    count = data.sizes.sum()
    return origin + sums / count, np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError(
            f"The feature {name!r} has NaN or infinity. Fill in or remove those examples."
        )
    return values


def _encode(entry: Input, values: np.ndarray) -> np.ndarray:
    if "categories" in entry:
        places = _positions(entry["categories"], values)
        return (places[..., None] == np.arange(len(entry["categories"]))).astype(np.float32)
    values = _finite(entry["column"], values)
    if "mean" in entry:
        values = (values.astype(np.float64) - entry["mean"]) / entry["scale"]
    elif "scale" in entry:
        values = values / np.float32(entry["scale"])
    values = values.astype(np.float32) if values.dtype == bool else values
    return _table.cast(entry["column"], values, np.dtype(np.float32))
