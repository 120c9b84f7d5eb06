"""Decides what a column's strings mean: numbers, texts, or no value."""

import collections
import contextlib
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tff_jax.data.readers import base
from tff_jax.data.readers.base import Options
from tff_jax.data.readers.tabular import numbers
from tff_jax.data.readers.tabular.numbers import to_bools

# These stand for no value in any column. `Conventions.no_number` has those for numbers alone.
_NO_VALUE = ["", *"n/a nan null #n/a #div/0! #value! #ref! #name? #num! #null!".split()]
_USUAL_GAPS = ["", "NA", "N/A", "?", "NULL", "null"]  # Just as most files spell them.

# A column with more numbers than words is text all the same if it is a scale or has codes.
_MAX_SCALE_STEPS = 15
_MIN_SCALE_WORDS = 5  # Of cells.
_MIN_CODES = 10  # Of different words, which must also be a twentieth of the cells.

_SAMPLED_CELLS = 64
_FEW_CELLS = 1000
_SAMPLED_COLUMNS = 64  # For the decimal mark, with so many cells of each:
_CELLS_WITH_MARKS = 200
_MAY_HAVE_THOUSANDS = r"[.,][0-9]{3}([^0-9]|$)"


class Cells:
    """Reads the strings of one file.

    Args:
        options: For the marks of missing values.
        find_mark: Returns the decimal mark that the file shows, if any. That may take a search.
        prefers_point: Whether 1.250 is a fraction in a file that shows no mark.
    """

    def __init__(
        self, options: Options, find_mark: Callable[[], str | None], prefers_point: bool
    ) -> None:
        self._find_mark = find_mark
        self._prefers_point = prefers_point
        self._keeps_lines = options.is_raw
        self._no_value = {*_NO_VALUE, *(base.tidy(str(each)).lower() for each in options.missing)}
        self._no_number = pa.array([*self._no_value, *options.conventions.no_number])
        self._usual_gaps = pa.array(_USUAL_GAPS)
        self._failed_shortcuts = collections.Counter[str]()  # By column.

    def are_text(self, cells: pa.Array) -> bool | None:
        """Returns whether a column is text, or `None` if these cells have no value to show it.

        A few words among numbers make no text. They are slips, which `to_numbers` will refuse.
        """
        plain = numbers.parse_plain(self._with_usual_gaps_as_null(cells), ".")
        if plain is not None and not np.isnan(plain).all():
            return False
        cells = self.with_gaps_as_null(cells).drop_null()
        if not len(cells):
            return None
        sample = cells[:: len(cells) // _SAMPLED_CELLS + 1]
        if numbers.parse(sample).are_numbers.mean() < 0.5:
            return True
        counted = pc.value_counts(cells)
        distinct = counted.field("values")
        word_counts = counted.field("counts").to_numpy()[~numbers.parse(distinct).are_numbers]
        if len(distinct) <= _MAX_SCALE_STEPS and word_counts.sum() >= _MIN_SCALE_WORDS:
            return True  # Such as 0, 1, 2 and 3+.
        are_codes = len(word_counts) >= _MIN_CODES and word_counts.sum() >= len(cells) / 20
        return bool(are_codes and not _has_limits(distinct))

    def to_texts(self, cells: pa.Array) -> np.ndarray:
        """Returns tidy texts, of which an empty one stands for no value."""
        encoded = cells.dictionary_encode()  # So that each distinct string is tidied once.
        tidied = [self._tidy(text) for text in _bare(encoded.dictionary).to_pylist()]
        texts = ["" if text.lower() in self._no_value else text for text in tidied]
        codes = encoded.indices.fill_null(len(texts)).to_numpy()
        return np.array([*texts, ""], object)[codes]

    def to_numbers(self, name: str, cells: pa.Array, rows: np.ndarray) -> np.ndarray:
        """Returns floats with NaN for no value, or integers where a float would round them.

        The column's `name` and the numbers of the `rows` are for errors.
        """
        mark = self._mark_for(cells)
        values = self._parse_quickly(name, cells, mark) if mark else None
        if values is None:
            values = _parse_or_refuse(name, self.with_gaps_as_null(cells), rows, mark)
        if (abs(values) >= 2**53).any() and not np.isnan(values).any():
            with contextlib.suppress(pa.ArrowInvalid):
                return _bare(cells).cast(pa.int64()).to_numpy()
        return values

    def with_gaps_as_null(self, cells: pa.Array) -> pa.Array:
        """Returns the bare cells, with null for each that says that there is no number."""
        cells = _bare(cells)
        return pc.if_else(pc.is_in(pc.ascii_lower(cells), self._no_number), None, cells)

    def decimal_marks(self, columns: Iterable[pa.Array]) -> set[str]:
        """Returns the decimal marks that some cells need, among the columns that are numbers."""
        samples = []
        for cells in columns:
            if numbers.may_contain(cells, b".,") and self.are_text(cells) is False:
                marked = _bare(cells.filter(pc.match_substring_regex(cells, "[.,]")))
                unsigned = pc.utf8_ltrim(marked, "-")
                is_ambiguous = pc.match_substring_regex(unsigned, numbers.AMBIGUOUS)
                samples.append(marked.filter(pc.invert(is_ambiguous))[:_CELLS_WITH_MARKS])
            if len(samples) == _SAMPLED_COLUMNS:
                break
        return numbers.parse(pa.concat_arrays(samples)).marks if samples else set()

    def _tidy(self, text: str) -> str:
        lines = text.strip().splitlines() if self._keeps_lines else ()
        return "\n".join(map(str.rstrip, lines)) if len(lines) > 1 else base.tidy(text)

    def _parse_quickly(self, name: str, cells: pa.Array, mark: str) -> np.ndarray | None:
        """Returns a column that has only plain numbers and gaps, and `None` for any other."""
        # Each shortcut copes with more than the one before, and takes longer. One that has failed
        # for a column isn't tried on its later batches.
        shortcuts = [lambda cells: cells, self._with_usual_gaps_as_null, self.with_gaps_as_null]
        for prepare in shortcuts[self._failed_shortcuts[name] :]:
            values = numbers.parse_plain(prepare(cells), mark)
            if values is not None:
                return values
            self._failed_shortcuts[name] += 1
        return None

    def _with_usual_gaps_as_null(self, cells: pa.Array) -> pa.Array:
        """Copies no string, since it replaces only the bits that say which cells are null."""
        if cells.offset or cells.null_count or not len(cells):
            return cells
        is_valid = pc.invert(pc.is_in(cells, self._usual_gaps))
        _, offsets, content = cells.buffers()
        _, validity = is_valid.buffers()
        return pa.Array.from_buffers(cells.type, len(cells), [validity, offsets, content])

    def _mark_for(self, cells: pa.Array) -> str | None:
        """Returns the decimal mark to read cells with, or `None` if it matters and is unknown."""
        if not numbers.may_contain(cells, b".,"):
            return "."
        has_commas = numbers.may_contain(cells, b",")
        # In a small file, it is quicker to see that no cell is ambiguous than to search for a mark.
        is_small = len(cells) < _FEW_CELLS
        if is_small and not to_bools(pc.match_substring_regex(cells, _MAY_HAVE_THOUSANDS)).any():
            return "," if has_commas else "."
        if mark := self._find_mark():
            return mark
        return "." if self._prefers_point and not has_commas else None


def _bare(cells: pa.Array) -> pa.Array:
    """Strips the spaces around cells, and quotes that came after a space or after Excel's `=`."""
    if numbers.may_contain(cells, b'"'):
        cells = pc.replace_substring_regex(cells, r'^(?: +| *=)"([^"]*)" *$', r"\1")
    return pc.utf8_trim(cells, " \t\r\n\xa0\x1a\ufeff\u200b")


def _has_limits(values: pa.Array) -> bool:
    """Whether some are such as a laboratory's <0.5. As text, such a column would lose its scale."""
    return pc.any(pc.match_substring_regex(values, r"^[<>≤≥]=? ?[\d.,]+$")).as_py()


def _parse_or_refuse(name: str, cells: pa.Array, rows: np.ndarray, mark: str | None) -> np.ndarray:
    """Reads numbers in any spelling, and raises for the first cell that is none or is ambiguous."""
    readings = numbers.parse(cells)
    are_words = to_bools(cells.is_valid()) & ~readings.are_numbers
    if are_words.any():
        place = int(are_words.argmax())
        raise ValueError(
            f"Row {rows[place]}, column {name!r} has {cells[place].as_py()[:40]!r}, which is not a "
            "number. Correct it, or give it to --missing if it stands for no value; or name the "
            "column in --text-column or --ignore-column."
        )
    if mark is None and readings.are_ambiguous.any():
        place = int(readings.are_ambiguous.argmax())
        raise ValueError(
            f"Row {rows[place]}, column {name!r} has {cells[place].as_py()!r}, and nothing in the "
            "file tells a decimal mark from a thousands separator. Set decimal to ',' or '.', "
            "with --decimal."
        )
    return readings.values(mark)
