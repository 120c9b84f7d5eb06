"""Finds the row that names a table's columns, among its titles, units and data."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tff_jax.data.readers import base
from tff_jax.data.readers.base import Options
from tff_jax.data.readers.tabular import dates, numbers
from tff_jax.data.readers.tabular.cells import Cells

Row = tuple[int, list[str]]  # Its number as a spreadsheet shows it, and its cells.

_CELLS = 20_000  # That are looked at, if that leaves ten rows.
_PLAIN_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_PREAMBLE = 8  # Rows above the header that may look like data, such as "Patients,60".


class Header(NamedTuple):
    names: list[str]  # Empty for a column that has none.
    end: int  # The number of the last row before the data.


def find(rows: Sequence[Row], options: Options) -> Header:
    """`rows` are the first ones that aren't blank."""
    if options.header is not False and _begins_as_before(rows, options.known.order):
        return Header(options.known.order, rows[0][0])
    rows = rows[: max(_CELLS // max(len(cells) for _, cells in rows), 10)]
    rows = [(number, [base.tidy(cell) for cell in cells]) for number, cells in rows]
    counts = collections.Counter(_filled(row) for row in rows if _filled(row) > 1)
    width = max(counts, key=lambda count: (counts[count], count), default=1)
    body = [row for row in rows if _filled(row) >= min(width, 2)]
    if options.header is False:
        return _numbered([row for row in body if not row[1][0].startswith("# ")] or body, options)
    sample = _Sample(body, options)
    full = [row for row in body if _filled(row) >= width - 1]
    known = _expected(full, sample, options)
    exact = [row for row in full if len(row[1]) >= width]
    covering = (
        row for row in exact if _filled(row) + (not row[1][0]) >= width and options.version > 1
    )
    number, cells = row = known or next(covering, exact[0])
    if not (options.header or options.version == 1) and sample.is_data(row):
        raise ValueError(
            f"Row {number} looks like data ({', '.join(cells)[:60]}), and not like a header. If "
            "the columns have no names, pass --no-header or header=False, and give them by "
            "position; if those are their names, pass --header or header=True."
        )
    is_a_text_column = options.is_raw and cells[0].isidentifier()
    if width == 1 and not (known or options.only or options.delimiter or is_a_text_column):
        raise ValueError(
            "Expected a table of two or more columns. If it is one, give the character between "
            "them as --delimiter."
        )
    following = next((row for row in rows if row[0] > number), None)
    while following and options.version > 1 and sample.is_units(following, cells):
        number = following[0]
        options.known.note(f"Row {number} looks like units or more of the header, and is left out.")
        following = next((row for row in rows if row[0] > number), None)
    return Header(_names(cells), number)


def _begins_as_before(rows: Sequence[Row], names: list[str]) -> bool:
    """With an earlier file's header and then data, as each of thousands of clients' files may."""
    first, second = ([cell.strip().lower() for cell in cells] for _, cells in [*rows, (0, [])][:2])
    return first == names and any(_PLAIN_NUMBER.fullmatch(cell) for cell in second)


def _expected(rows: Sequence[Row], sample: "_Sample", options: Options) -> Row | None:
    """The first row with a name that is looked for. What comes before it is titles, so it can't
    come after the data has begun: a cell there may happen to be `y`."""
    data_rows = 0
    for place, row in enumerate(rows):
        is_expected = sample.expected & set(map(base.key, row[1]))
        if is_expected and options.version == 1:
            return row
        is_data = options.version > 1 and sample.is_data(row)
        if is_expected and not is_data and (place == 0 or sample.is_only_names(row, data_rows > 0)):
            return row
        data_rows += is_data
        if data_rows > _PREAMBLE:
            break
    return None


def _filled(row: Row) -> int:
    return sum(map(bool, row[1]))


def _numbered(body: Sequence[Row], options: Options) -> Header:
    lengths = collections.Counter(len(cells) for _, cells in body)
    width, known = lengths.most_common(1)[0][0], options.known.order
    while width > max(len(known), 1) and not any(any(row[width - 1 : width]) for _, row in body):
        width -= 1  # Each row ends in a delimiter.
    names = known or list(map(str, range(width)))
    if width == len(names) - 1 and options.only is not None:  # New rows come without their label.
        unwanted = set(options.among([options.label_column], names)) - set(options.only)
        names = [name for name in names if name not in unwanted]
    if width != len(names):
        raise ValueError(
            f"It has {width} columns where the other data has {len(names)}, and no header to tell "
            "which is which. Give it the same columns, with empty cells where there is no value."
        )
    return Header(names, body[0][0] - 1)


def _names(header: list[str]) -> list[str]:
    names = [cell.lower() for cell in header]
    while not names[-1]:
        names.pop()
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(
                f"The header has {name!r} {count} times. Give each column its own name."
            )
    return ["" if place == 0 and name == "unnamed: 0" else name for place, name in enumerate(names)]


class _Sample:
    """The first rows, in which each cell is a number, a word or neither."""

    def __init__(self, rows: Sequence[Row], options: Options) -> None:
        width = max(len(cells) for _, cells in rows)
        self._options, self._places = options, {row[0]: place for place, row in enumerate(rows)}
        self._cells = np.array([cells + [""] * (width - len(cells)) for _, cells in rows], object)
        present = Cells(options, lambda: None, True).present(pa.array(self._cells.ravel()))
        self._values = numbers.read(present).values(".").reshape(self._cells.shape)
        self._numbers = ~np.isnan(self._values)
        self._words = numbers.flags(present.is_valid()).reshape(self._cells.shape) & ~self._numbers
        given = [str(x) for x in (options.client_column, options.label_column) if x is not None]
        names = [name for name in given if not name.lstrip("-").isdigit()]
        self.expected = set(map(base.key, names or base.CLIENT_NAMES + base.LABEL_NAMES))
        self.expected |= set(map(base.key, options.only or ()))

    def _below(self, row: Row) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        """Its place, the other rows under it, and the columns of numbers and of texts in those."""
        place = self._places[row[0]]
        below = np.flatnonzero((self._cells != self._cells[place]).any(axis=1))
        below = below[below > place]
        counts, words = self._numbers[below].sum(axis=0), self._words[below].sum(axis=0)
        return place, self._cells[below], (counts >= words) & (counts > 0), words > counts

    def is_data(self, row: Row) -> bool:
        place, below, numeric, textual = self._below(row)
        cells, words = self._cells[place], self._words[place]
        recurs = words & textual & (below == cells).any(axis=0)
        values = self._values[place, self._numbers[place] & numeric]
        if not words.any():
            return bool(self._numbers[place].any())
        # A header comes again where files were joined, but not at once.
        is_repeated = (self._cells[place + 1 : place + 2] == cells).all(axis=1).any()
        if is_repeated and not numeric[words].any():
            return True
        is_expected = np.array([base.key(cell) in self.expected for cell in cells])
        is_lettered = np.array([any(map(str.isalpha, cell)) for cell in cells])
        names = (words & ~recurs & (is_expected | (numeric & is_lettered))).sum()
        if names:
            return bool(recurs.any() and recurs.sum() + len(values) > names)
        if (len(values) and not _is_a_series(values)) or all(map(dates.is_date, cells[words])):
            return True
        repeating = sum(len(set(column)) < len(column) for column in below.T[textual])
        return bool(recurs.any() and 2 * recurs.sum() >= repeating)

    def is_only_names(self, row: Row, must_name_numbers: bool) -> bool:
        place, _, numeric, _ = self._below(row)
        values = self._values[place, self._numbers[place]]
        if len(values) and not _is_a_series(values):
            return False
        return not must_name_numbers or bool((self._words[place] & numeric).any())

    def is_units(self, row: Row, header: list[str]) -> bool:
        if row[0] not in self._places or row[1] == header:
            return False
        place, below, numeric, _ = self._below(row)
        words, options = self._words[place], self._options
        unread = options.among([*options.ignore_columns, *options.text_columns], header)
        numeric[[at for at, name in enumerate(header) if name in unread]] = False
        recurs = words & (below == self._cells[place]).any(axis=0)
        return bool((words & numeric).any() and not (self._numbers[place] | recurs).any())


def _is_a_series(values: np.ndarray) -> bool:
    """Such as the years or the wavelengths that name columns."""
    steps = np.diff(values)
    are_years = (values == values.round()).all() and 1800 <= values.min() <= values.max() <= 2200
    is_regular = len(values) >= 10 or (len(values) >= 3 and np.allclose(steps, steps[0]))
    return bool(
        len(steps) and ((steps > 0).all() or (steps < 0).all()) and (are_years or is_regular)
    )
