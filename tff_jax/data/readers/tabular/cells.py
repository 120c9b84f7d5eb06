"""What a column's cells of text mean: numbers, texts, or nothing."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tff_jax.data.readers import base
from tff_jax.data.readers.base import Options
from tff_jax.data.readers.tabular import numbers
from tff_jax.data.readers.tabular.numbers import flags

# No value, in any column.
_EMPTY = ["", *"n/a nan null #n/a #div/0! #value! #ref! #name? #num! #null!".split()]
# No number. Among texts these may mean something, and a column of nothing else may be of texts.
_NO_NUMBER = ["-", "?", "na", "none"]
_NO_NUMBER_SINCE_VERSION_2 = [*"-- . n.a. <na> nat unknown missing".split(), "\u2013", "\u2014"]
_USUAL_GAPS = ["", "NA", "N/A", "?", "NULL", "null"]
_CODES = 10  # So many different words among numbers are no slips.
_STEPS = 15  # The most in a scale.
_SAMPLE, _FEW = 64, 1000
_MAY_GROUP = r"[.,][0-9]{3}([^0-9]|$)"


class Cells:
    def __init__(self, options: Options, mark: Callable[[], str | None], has_points: bool) -> None:
        """`mark` gives the decimal mark that the file shows, which may take a search. Where it
        shows none and `has_points`, 1.250 is a fraction."""
        self._usual_gaps = pa.array(_USUAL_GAPS)
        self._has_points, self._ways = has_points, collections.Counter[str]()
        self._is_raw = options.is_raw
        self._empty = {*_EMPTY, *(base.tidy(str(each)).lower() for each in options.missing)}
        no_number = _NO_NUMBER + _NO_NUMBER_SINCE_VERSION_2 * (options.version > 1)
        self._no_number, self._mark = pa.array([*self._empty, *no_number]), mark

    def texts(self, cells: pa.Array) -> np.ndarray:
        """An empty one stands for no value."""
        encoded = cells.dictionary_encode()
        cleaned = list(map(self._tidy, _bare(encoded.dictionary).to_pylist()))
        texts = ["" if text.lower() in self._empty else text for text in cleaned]
        return np.array([*texts, ""], object)[encoded.indices.fill_null(len(texts)).to_numpy()]

    def _tidy(self, text: str) -> str:
        lines = text.strip().splitlines() if self._is_raw else ()
        return "\n".join(map(str.rstrip, lines)) if len(lines) > 1 else base.tidy(text)

    def present(self, cells: pa.Array) -> pa.Array:
        """With nulls for those that say that there is no number."""
        cells = _bare(cells)
        return pc.if_else(pc.is_in(pc.ascii_lower(cells), self._no_number), None, cells)

    def _without_usual_gaps(self, cells: pa.Array) -> pa.Array:
        """It changes only the bits that say which cells are null."""
        if cells.offset or cells.null_count or not len(cells):
            return cells
        is_valid = pc.invert(pc.is_in(cells, self._usual_gaps))
        return pa.Array.from_buffers(
            cells.type, len(cells), [is_valid.buffers()[1], *cells.buffers()[1:]]
        )

    def are_text(self, cells: pa.Array) -> bool | None:
        """None if they don't show it. A few words among numbers are slips, which make no text."""
        plain = numbers.plain(self._without_usual_gaps(cells), ".")
        if plain is not None and not np.isnan(plain).all():
            return False
        cells = self.present(cells).drop_null()
        if not len(cells):
            return None
        sample = cells[:: len(cells) // _SAMPLE + 1]
        if numbers.read(sample).are_numbers.mean() < 0.5:
            return True
        counted = pc.value_counts(cells)
        are_words = ~numbers.read(counted.field("values")).are_numbers
        words = counted.field("counts").to_numpy()[are_words]
        is_a_scale = len(counted) <= _STEPS and words.sum() >= 5  # Such as 0, 1, 2 and 3+.
        are_codes = len(words) >= _CODES and words.sum() >= len(cells) / 20
        return bool(is_a_scale or (are_codes and not _has_limits(counted.field("values"))))

    def numbers(self, name: str, cells: pa.Array, rows: np.ndarray) -> np.ndarray:
        """NaN stands for no value. Whole numbers that a float would round are integers."""
        mark = self._mark_for(cells)
        values = None
        # Each way reads more than the one before, and takes longer. A column keeps to its own.
        ways = [lambda cells: cells, self._without_usual_gaps, self.present]
        while mark and values is None and self._ways[name] < len(ways):
            values = numbers.plain(ways[self._ways[name]](cells), mark)
            self._ways[name] += values is None
        if values is None:
            values = _dressed(name, self.present(cells), rows, mark)
        if (abs(values) >= 2**53).any() and not np.isnan(values).any():
            with contextlib.suppress(pa.ArrowInvalid):
                return _bare(cells).cast(pa.int64()).to_numpy()
        return values

    def _mark_for(self, cells: pa.Array) -> str | None:
        """None if it matters and nothing shows it."""
        if not numbers.contains(cells, b".,"):
            return "."
        has_commas = numbers.contains(cells, b",")
        # In a small file, it is quicker to see that the mark doesn't matter than to find it.
        if len(cells) < _FEW and not flags(pc.match_substring_regex(cells, _MAY_GROUP)).any():
            return "," if has_commas else "."
        return self._mark() or ("." if self._has_points and not has_commas else None)

    def marks(self, columns: Iterable[pa.Array]) -> set[str]:
        """The decimal marks that the first cells show, in those that are columns of numbers."""
        telling = [pa.array([], pa.string())]
        for cells in itertools.takewhile(lambda _: len(telling) <= _SAMPLE, columns):
            if numbers.contains(cells, b".,") and self.are_text(cells) is False:
                cells = _bare(cells.filter(pc.match_substring_regex(cells, "[.,]")))
                is_ambiguous = pc.match_substring_regex(
                    pc.utf8_ltrim(cells, "-"), numbers.AMBIGUOUS
                )
                telling.append(cells.filter(pc.invert(is_ambiguous))[:200])
        return numbers.read(pa.concat_arrays(telling)).marks


def _bare(cells: pa.Array) -> pa.Array:
    """Without the spaces around them, nor quotes that came after a space or after Excel's `=`."""
    if numbers.contains(cells, b'"'):
        cells = pc.replace_substring_regex(cells, r'^(?: +| *=)"([^"]*)" *$', r"\1")
    return pc.utf8_trim(cells, " \t\r\n\xa0\x1a\ufeff\u200b")


def _has_limits(values: pa.Array) -> bool:
    """As a laboratory's <0.5 is, which would hide a measurement among the categories."""
    return pc.any(pc.match_substring_regex(values, r"^[<>≤≥]=? ?[\d.,]+$")).as_py()


def _dressed(name: str, cells: pa.Array, rows: np.ndarray, mark: str | None) -> np.ndarray:
    readings = numbers.read(cells)
    for place in np.flatnonzero(flags(cells.is_valid()) & ~readings.are_numbers)[:1]:
        raise ValueError(
            f"Row {rows[place]}, column {name!r} has {cells[place].as_py()[:40]!r}, which is not a "
            "number. Correct it, or give it to --missing if it stands for no value; or name the "
            "column in --text-column or --ignore-column."
        )
    for place in np.flatnonzero(readings.are_ambiguous)[: mark is None]:
        raise ValueError(
            f"Row {rows[place]}, column {name!r} has {cells[place].as_py()!r}, and nothing in the "
            "file tells a decimal mark from a thousands separator. Set decimal to ',' or '.', "
            "with --decimal."
        )
    return readings.values(mark)
