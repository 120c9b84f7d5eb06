"""From the Arrow columns of any kind of table to features and clients."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import arrow, numbers
from tff_jax.data.readers.tabular.cells import Cells


class Batch(NamedTuple):
    rows: np.ndarray  # Their numbers, as the user would count them.
    columns: Mapping[str, pa.Array]


class Table(NamedTuple):
    names: Sequence[str]
    batches: Callable[[list[str]], Iterator[Batch]]  # From the start, with at least these columns.
    is_typed: bool = False  # A column of text is text, even if it spells numbers.
    has_points: bool = True  # 1.250 is a fraction, unless a cell shows that it is not.


def pieces(table: Table, source: Source, options: Options) -> Iterator[Piece]:
    return _Reader(table, source, options).pieces()


class _Reader:
    def __init__(self, table: Table, source: Source, options: Options) -> None:
        self._table, self._source, self._options = table, source, options
        self._constants = {n: x for n, x in source.constants.items() if n not in table.names}
        options.known.order = options.known.order or list(table.names)
        self._client, self._features = options.columns([*table.names, *self._constants])
        self._cells = Cells(options, lambda: self._mark, table.has_points)
        self._is_text = options.known.is_text
        for name in options.among(options.text_columns, self._features):
            self._is_text[self._features[name]] = True

    def pieces(self) -> Iterator[Piece]:
        for rows, columns in self._batches():
            features = {
                own: self._values(own, columns[name], rows) for name, own in self._features.items()
            }
            clients: Any = [self._source.client]
            if self._client:
                clients = self._ids(self._client, columns[self._client], rows)
            yield Piece(self._completed(features, len(rows)), clients)

    def _batches(self) -> Iterator[Batch]:
        wanted = [*self._features, *filter(None, [self._client])]
        for rows, columns in self._table.batches([n for n in wanted if n not in self._constants]):
            constants = {name: pa.repeat(x, len(rows)) for name, x in self._constants.items()}
            yield Batch(rows, {**columns, **constants})

    def _completed(self, features: dict[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
        """With the columns that only other files have."""
        known = self._options.known
        known.features.update(dict.fromkeys(features))
        known.present.update(features)
        lacking = (name for name in known.features if name not in features)
        return features | {name: self._nothing(name, count) for name in lacking}

    def _nothing(self, name: str, count: int) -> np.ndarray:
        return np.full(count, "", object) if self._is_text.get(name) else np.full(count, np.nan)

    def _values(self, name: str, column: pa.Array, rows: np.ndarray) -> np.ndarray:
        column = arrow.decoded(column)
        if not arrow.is_scalar(column.type):
            return arrow.array(name, column, int(rows[0]), is_raw=self._options.is_raw)
        is_text = self._kind(name, column)
        if is_text is None:
            return self._nothing(name, len(rows))
        if self._is_text.setdefault(name, is_text):
            return self._texts(column)
        if arrow.is_text(column.type):
            values = self._cells.numbers(name, column.cast(pa.string()), rows)
        else:
            values = arrow.numbers(column)
        are_missing = np.isin(values, self._missing_numbers) if self._missing_numbers else None
        return values if are_missing is None else np.where(are_missing, np.nan, values)

    def _kind(self, name: str, column: pa.Array) -> bool | None:
        """Whether it is text; None while it has shown no value."""
        if name in self._is_text or column.null_count == len(column):
            return self._is_text.get(name)
        if self._table.is_typed or not arrow.is_text(column.type):
            return arrow.is_text(column.type)
        return self._cells.are_text(column.cast(pa.string()))

    def _texts(self, column: pa.Array) -> np.ndarray:
        texts = column.cast(pa.string())
        if self._table.is_typed and not self._options.missing:
            return texts.fill_null("").to_numpy(zero_copy_only=False)
        return self._cells.texts(texts)

    def _ids(self, name: str, column: pa.Array, rows: np.ndarray) -> list[Any]:
        column = arrow.decoded(column)
        ids = self._texts(column).tolist() if arrow.is_text(column.type) else column.to_pylist()
        for place, each in enumerate(ids):
            if each is None or each == "" or each != each:
                raise ValueError(
                    f"Row {rows[place]}, column {name!r} has no value, so the row has no client. "
                    "Fill it in, or remove the row."
                )
        return ids

    @functools.cached_property
    def _missing_numbers(self) -> list[float]:
        given = pa.array(list(map(str, self._options.missing)), pa.string())
        values = numbers.read(given).values(".") if len(given) else np.zeros(0)
        return values[~np.isnan(values)].tolist()

    @functools.cached_property
    def _mark(self) -> str | None:
        """The file's decimal mark: the one that the first cells to show it all agree on."""
        if self._options.decimal:
            return self._options.decimal
        for _, columns in self._batches():
            texts = [
                columns[name].cast(pa.string())
                for name, own in self._features.items()
                if arrow.is_text(columns[name].type) and not self._is_text.get(own)
            ]
            if shown := self._cells.marks(x[:256] for x in texts) or self._cells.marks(texts):
                return shown.pop() if len(shown) == 1 else None
        return None if self._table.has_points else self._options.known.habits.get("decimal")
