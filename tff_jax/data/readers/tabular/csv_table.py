"""Delimited text, as spreadsheets and people save it."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tff_jax.data._dataset import Piece
from tff_jax.data.readers import text
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import numbers, tables
from tff_jax.data.readers.tabular.grid import Block, Grid
from tff_jax.data.readers.tabular.header import Row

_DELIMITERS = ",;\t| "
_NO_DELIMITER = "\x1f"
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_ALIGNED = re.compile(r"\d\.?  +-?\d")
_NAME = re.compile(r'"?[^\W\d]\w*"?')
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 40, 1 << 14
_BLOCK_BYTES = 1 << 21


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    encoding = options.encoding or text.detect(source.path, options.known.habits.get("encoding"))
    try:
        file = _File(source, options, text.checked(encoding))
        table = tables.Table(file.grid.names, file.batches, has_points=file.delimiter in ", ")
        yield from tables.pieces(table, source, options)
    except (UnicodeError, pa.ArrowInvalid) as error:
        if not isinstance(error, UnicodeError) and "UTF8" not in str(error):
            raise
        raise ValueError(
            f"Line {text.first_bad_line(source.path, encoding)} is not in the encoding {encoding}. "
            "Correct that line, or give the file's --encoding."
        ) from None


def _delimiter(lines: list[str], options: Options) -> str:
    if options.delimiter is not None:
        given = _SPELLED.get(options.delimiter.lower(), options.delimiter)
        if len(given) != 1 or not given.isascii() or given in '"\r\n':
            raise ValueError(f"The delimiter must be one character, tab or space; got {given!r}.")
        return given
    if declared := re.match(r'"?sep=(.)', "".join(lines[:1])):
        return declared[1]
    if _is_a_column_of_prose(lines):
        return _NO_DELIMITER
    sample, choices = "\n".join(lines), _DELIMITERS + options.known.habits.get("delimiter", "")
    if all(_ALIGNED.search(line) for line in lines[1:] or [""]):
        choices = choices.replace("\t", "")  # Any tabs there only help to align.
    found = [each for each in dict.fromkeys(choices) if each.replace(" ", "  ") in sample]
    if len(found) == 1 and all(found[0] in line for line in lines):
        return found[0]  # There is nothing to choose, and CleverCSV takes half a second to import.
    import clevercsv

    dialect = clevercsv.Sniffer().sniff(re.sub(" +", " ", sample), choices)
    if dialect is None:
        raise ValueError("Several characters could be what divides its columns. Give --delimiter.")
    return dialect.delimiter or ","


def _is_a_column_of_prose(lines: list[str]) -> bool:
    """One name, over sentences that no character divides evenly. A title has a table under it."""

    def is_even(delimiter: str) -> bool:
        counts = collections.Counter(len(line.split(delimiter.strip(" ") or None)) for line in rest)
        return any(width > 1 and n > max(len(rest) / 2, 1) for width, n in counts.items())

    rest = re.sub('"[^"]*"?', "x", "\n".join(lines[1:])).splitlines()
    is_worded = any(re.search(r"[^\W\d] ", line) for line in lines[1:])
    return bool(is_worded and _NAME.fullmatch(lines[0])) and not any(map(is_even, _DELIMITERS))


class _File:
    def __init__(self, source: Source, options: Options, encoding: str) -> None:
        self._path, self._encoding = source.path, encoding
        with text.open_text(self._path, encoding) as file:
            lines = (line.strip(" \n") for line in iter(lambda: file.readline(1 << 24), ""))
            first = list(itertools.islice(filter(None, lines), _SNIFFED_LINES))
        self._line_length = max(map(len, first), default=1)
        count = max(_SNIFFED_CHARACTERS // self._line_length, 5)
        self.delimiter = _delimiter(first[:count], options)
        with contextlib.closing(self._rows()) as rows:
            self.grid = Grid(rows, source, options)
        self._has_sound_quotes = False

    def batches(self, _: list[str]) -> Iterator[tables.Batch]:
        is_aligned = self.delimiter == " "
        blocks = self.grid.blocks(self._rows(), False) if is_aligned else self._blocks()
        return self.grid.batches(map(self._with_closed_quotes, blocks))

    def _rows(self, strict: bool = False) -> Generator[Row, None, None]:
        number = 0
        with text.open_text(self._path, self._encoding, "") as file:
            try:
                for number, cells in enumerate(self._split(file, strict), 1):
                    yield number, cells
            except csv.Error:
                raise _unclosed(number + 1) from None

    def _split(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        if self.delimiter == " ":  # A run of spaces and tabs is one.
            lines = (line.replace("\t", " ").strip() for line in lines)
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)

    def _blocks(self) -> Iterator[Block]:
        """Arrow sets aside the rows of another width, which go back in their places."""
        aside = collections.deque[tuple[int, str]]()

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            aside.append((row.number, row.text))
            return "skip"

        names, done = list(map(str, range(self.grid.width))), 0
        size = min(max(_BLOCK_BYTES, 256 * self._line_length), 1 << 26)
        encoding = "utf-8" if self._encoding == "utf-8-sig" else self._encoding
        try:
            with (
                pyarrow.csv.open_csv(
                    pa.OSFile(str(self._path)),
                    pyarrow.csv.ReadOptions(
                        use_threads=False, block_size=size, column_names=names, encoding=encoding
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.delimiter,
                        newlines_in_values=True,
                        ignore_empty_lines=False,
                        invalid_row_handler=set_aside,
                    ),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
                ) as batches,
                ThreadPoolExecutor(1) as reader,
            ):
                for batch in _ahead(reader, batches):
                    end, others = done + len(batch), []
                    while aside and aside[0][0] <= end + 1:
                        others.append(aside.popleft())
                        end += 1
                    yield self._merged(np.arange(done, end) + 1, batch, others)
                    done = end
            yield self._parsed(list(aside))
        except (pa.ArrowInvalid, csv.Error):
            collections.deque(self._rows(strict=True), 0)  # An open quote is the usual cause.
            raise

    def _parsed(self, rows: list[tuple[int, str]]) -> Block:
        split = [(number, next(self._split([line]), [])) for number, line in rows]
        for number, cells in split:
            self._check_quotes(number, cells)
        return self.grid.block(split)

    def _merged(
        self, rows: np.ndarray, batch: pa.RecordBatch, others: list[tuple[int, str]]
    ) -> Block:
        if not others:
            return Block(rows, batch.columns)
        more = self._parsed(others)
        rows = np.concatenate([np.setdiff1d(rows, [number for number, _ in others]), more.rows])
        columns = [pa.concat_arrays(pair) for pair in zip(batch.columns, more.columns)]
        return Block(rows, columns).at(np.argsort(rows))

    def _with_closed_quotes(self, block: Block) -> Block:
        for column in block.columns:
            if numbers.contains(column, b"\r\n"):
                places = np.flatnonzero(numbers.flags(pc.match_substring_regex(column, "[\r\n]")))
                for number, cell in zip(block.rows[places], column.take(places).to_pylist()):
                    self._check_quotes(number, [cell])
        return block

    def _check_quotes(self, number: int, cells: list[str]) -> None:
        """A cell may have several lines, but not because its quote has swallowed other rows."""
        width = len(self.grid.names)
        for cell in cells:
            counts = [line.count(self.delimiter) for line in cell.splitlines()[1:]]
            if len(counts) > 1 and set(counts[:-1]) == {width - 1} and sum(counts) > width:
                raise _unclosed(number)
            if sum(counts) >= max(width - 1, 1) and not self._has_sound_quotes:
                collections.deque(self._rows(strict=True), 0)
                self._has_sound_quotes = True


def _ahead(
    reader: ThreadPoolExecutor, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """The next is parsed while this one's cells are converted."""
    coming = reader.submit(next, batches, None)
    while (batch := coming.result()) is not None:
        coming = reader.submit(next, batches, None)
        yield batch


def _unclosed(row: int) -> ValueError:
    return ValueError(
        f"Row {row} runs on into the next rows, or has a cell of over {csv.field_size_limit():,} "
        "characters. Close its quotation mark, and double any that is inside quotes."
    )
