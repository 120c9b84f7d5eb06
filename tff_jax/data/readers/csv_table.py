"""CSV, as spreadsheets and people save it."""

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tff_jax.data._dataset import Piece
from tff_jax.data.readers import base, numbers, text
from tff_jax.data.readers.base import Options, Source

Row = tuple[int, list[str]]  # Its number as a spreadsheet shows it, and its cells.

_DELIMITERS = "\t;|,"  # A comma is the likeliest to be in the cells, so it loses a tie.
_SAMPLE_CHARACTERS = 1 << 20
_PIECE_CELLS = 1 << 18
_ERRORS = re.compile(r"#(n/a|div/0!|value!|ref!|name\?|num!|null!)|n/a|nan|null", re.IGNORECASE)
_MISSING = {"", "-", "?", "na", "none"}  # In a column of numbers. In text, only the first.


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    return _File(source, options).pieces()


class _File:
    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._encoding = options.encoding or text.detect(source.path)
        with text.open_text(source.path, self._encoding, "") as file:
            sample = file.read(_SAMPLE_CHARACTERS) + file.readline(_SAMPLE_CHARACTERS)
        self._delimiter, (self._header_row, header) = _layout(sample, options)
        self._header = _names(header)
        self._places = {name: place for place, name in enumerate(self._header) if name}
        self._client, self._features = options.columns(self._places)

    def pieces(self) -> Iterator[Piece]:
        named = {base.find(name, self._places) for name in self._options.text_columns}
        is_text: dict[str, bool] = {}
        for row_numbers, columns in self._chunks():
            features = {}
            for name in self._features:
                cells = columns[self._places[name]]
                if name not in is_text:
                    is_text[name] = name in named or _is_mostly_text(cells)
                read = self._texts if is_text[name] else self._numbers
                features[name] = read(name, cells, row_numbers)
            clients: Any = [self._source.client]
            if self._client:
                ids = columns[self._places[self._client]]
                clients = self._texts(self._client, ids, row_numbers)
            yield Piece(features, clients)

    def _chunks(self) -> Iterator[tuple[Sequence[int], list[Sequence[str]]]]:
        rows, size = self._rows(), max(_PIECE_CELLS // len(self._header), 256)
        while chunk := list(itertools.islice(rows, size)):
            row_numbers, cells = zip(*chunk)
            yield row_numbers, list(zip(*cells))

    def _rows(self) -> Iterator[Row]:
        """The rows of data, each as wide as the header."""
        width = len(self._header)
        # An unnamed first column is the row index that pandas and R write.
        unnamed = [place for place, name in enumerate(self._header) if place and not name]
        with text.open_text(self._source.path, self._encoding, "") as file:
            for number, cells in _records(file, self._delimiter):
                if number <= self._header_row or self._is_aside(cells):
                    continue
                cells += [""] * (width - len(cells))
                for place in [*unnamed, *range(width, len(cells))]:
                    if cells[place].strip():
                        raise ValueError(
                            f"Row {number}, column {place + 1} has {cells[place][:40]!r}, but the "
                            f"header in row {self._header_row} names no such column. Name it, or "
                            f"put quotes around a cell that holds {self._delimiter!r}."
                        )
                yield number, cells[:width]

    def _is_aside(self, cells: list[str]) -> bool:
        """A comment, or the header again, as where files were joined."""
        if cells[0].startswith("#") and sum(map(bool, cells)) < len(self._places):
            return not any(cells[1:]) or cells[0].startswith("# ")
        place, name = next((p, n) for n, p in self._places.items())
        starts_alike = place < len(cells) and cells[place].strip("\ufeff \xa0").lower() == name
        first = cells[: len(self._header)]
        return starts_alike and [base.tidy(cell).lower() for cell in first] == self._header

    def _texts(self, name: str, cells: Sequence[str], row_numbers: Sequence[int]) -> list[str]:
        cleaned = {}
        for cell in dict.fromkeys(cells):
            cleaned[cell] = re.sub(r'^="(.*)"$', r"\1", base.tidy(cell))  # Excel's way to keep 007.
            problem = None
            if not cleaned[cell] or _ERRORS.fullmatch(cleaned[cell]):
                problem = f"has no value ({cell!r}). Fill it in, or remove the row"
            elif "\n" in cell and cell.count(self._delimiter) >= len(self._header) - 1:
                problem = "runs on into the next rows. Close its quotation mark"
            if problem:
                raise ValueError(
                    f"Row {row_numbers[cells.index(cell)]}, column {name!r} {problem}."
                )
        return [cleaned[cell] for cell in cells]

    def _numbers(self, name: str, cells: Sequence[str], row_numbers: Sequence[int]) -> np.ndarray:
        joined = "\n".join(cells)
        used = [mark for mark in ".," if mark in joined]
        # The quick way needs every mark in the column to be the decimal one.
        if "_" not in joined and (not used or used == [self._mark]):
            with contextlib.suppress(ValueError):
                values = np.array(joined.replace(",", ".").split("\n"), np.float64)
                if len(values) == len(cells) and np.isfinite(values).all():
                    return values
        return np.array([self._number(name, *pair) for pair in zip(row_numbers, cells)])

    def _number(self, name: str, row: int, cell: str) -> float:
        def decimal_mark() -> str:
            if self._mark is None and self._delimiter == "," and "," not in cell:
                return "."
            if self._mark is None:
                raise ValueError(
                    f"Row {row}, column {name!r} has {cell!r}, and nothing in the file tells a "
                    "decimal mark from a thousands separator. Set decimal to ',' or '.'."
                )
            return self._mark

        value = numbers.parse(cell.strip("\x1a"), decimal_mark)
        if value is None:
            what = f"has {cell[:40]!r}, which is not a number" if cell.strip() else "is empty"
            raise ValueError(
                f"Row {row}, column {name!r} {what}. Correct it or remove the row; or name the "
                "column among those to ignore, or to read as text."
            )
        return value

    @functools.cached_property
    def _mark(self) -> str | None:
        """The file's decimal mark: the one that the first cells to show it all agree on."""
        if self._options.decimal:
            return self._options.decimal
        for _, columns in self._chunks():
            read = (columns[self._places[name]] for name in self._features)
            numeric = (cells for cells in read if not _is_mostly_text(cells))
            samples = (itertools.islice(filter(_may_show_mark, cells), 200) for cells in numeric)
            possible = map(numbers.marks, itertools.chain.from_iterable(samples))
            shown = {marks[0] for marks in possible if len(marks) == 1}
            if shown:
                return shown.pop() if len(shown) == 1 else None
        return None


def _may_show_mark(cell: str) -> bool:
    return ("." in cell or "," in cell) and not numbers.AMBIGUOUS.fullmatch(cell.strip(" -"))


def _records(lines: Any, delimiter: str) -> Iterator[Row]:
    """The rows that aren't blank."""
    number = 0
    try:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for number, cells in enumerate(reader, 1):
            if any(cell.strip(" \t\xa0\x1a\ufeff") for cell in cells):
                yield number, cells
    except csv.Error as error:
        raise ValueError(f"Row {number + 1} can't be read ({error}). Check its quotes.") from None


def _layout(sample: str, options: Options) -> tuple[str, Row]:
    """The delimiter, and the header: the first full row, preferring one with expected names."""
    given = [name for name in (options.client_column, options.label_column) if name]
    expected = set(map(base.key, given or base.CLIENT_NAMES + base.LABEL_NAMES))
    declared = re.match(r'"?sep=(.)', sample)
    layouts = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        rows: list[Row] = []
        with contextlib.suppress(ValueError):  # Reading the rows will report it.
            rows.extend(itertools.islice(_records(io.StringIO(sample, ""), delimiter), 200))
        filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
        counts = collections.Counter(count for count in filled if count > 1)
        if counts:
            width, agreeing = max(counts.items(), key=lambda item: item[::-1])
            full = [row for row, count in zip(rows, filled) if count >= max(width - 1, 2)]
            known = [row for row in full if expected & set(map(base.key, row[1]))]
            exact = [row for row in full if len(row[1]) >= width]
            layouts.append(((bool(known), agreeing), delimiter, (known or exact)[0]))
    if not layouts:
        raise ValueError(
            "Expected a table of two or more columns, split by commas, semicolons or tabs."
        )
    return max(layouts, key=lambda layout: layout[0])[1:]


def _names(header: list[str]) -> list[str]:
    names = [base.tidy(cell).lower() for cell in header]
    while not names[-1]:
        names.pop()
    if all(numbers.is_number(name) for name in names if name):
        raise ValueError("Its first row has only numbers. Add a header that names the columns.")
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(
                f"The header has {name!r} {count} times. Give each column its own name."
            )
    return ["" if place == 0 and name == "unnamed: 0" else name for place, name in enumerate(names)]


def _is_mostly_text(cells: Sequence[str]) -> bool:
    """So that a stray word in a column of numbers is an error, and makes no category."""
    spread = [cell.strip() for cell in cells[:: len(cells) // 64 + 1]]
    present = [c for c in spread if c.lower() not in _MISSING and not _ERRORS.fullmatch(c)]
    return sum(map(numbers.is_number, present)) * 2 < len(present)
