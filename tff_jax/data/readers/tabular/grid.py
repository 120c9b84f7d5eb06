"""A grid of text, as a CSV or a spreadsheet is: which of its rows are examples."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tff_jax.data.readers import base
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import header, numbers
from tff_jax.data.readers.tabular.header import Row
from tff_jax.data.readers.tabular.numbers import flags
from tff_jax.data.readers.tabular.tables import Batch

_SAMPLE_ROWS = 200
_BLANK = " \t\xa0\x1a\ufeff"
_BLOCK_CELLS = 1 << 18
_SUMMARY = re.compile(
    r"(grand )?(totals?|sum|summe|gesamt|mean|average|median|overall):?", re.IGNORECASE
)


class Block(NamedTuple):
    """Rows of the grid's width, with their numbers."""

    rows: np.ndarray
    columns: list[pa.Array]

    def at(self, places: np.ndarray) -> "Block":
        chosen = pa.array(places, pa.int64())
        return Block(self.rows[places], [column.take(chosen) for column in self.columns])

    def row(self, place: int) -> Row:
        return int(self.rows[place]), [column[place].as_py() for column in self.columns]


def is_blank(cells: Sequence[str]) -> bool:
    return not any(cell.strip(_BLANK) for cell in cells)


class Grid:
    def __init__(self, rows: Iterable[Row], source: Source, options: Options) -> None:
        sample = list(itertools.islice((row for row in rows if not is_blank(row[1])), _SAMPLE_ROWS))
        if not sample:
            raise ValueError("The file is empty.")
        self._source, self._options = source, options
        self.names, self._end = header.find(sample, options)
        self.width = max(len(self.names), int(np.median([len(cells) for _, cells in sample])))
        self._first_named = next(place for place, name in enumerate(self.names) if name)
        self._has_short_rows = False

    def blocks(self, rows: Iterator[Row], may_be_short: bool = True) -> Iterator[Block]:
        while chunk := list(itertools.islice(rows, max(_BLOCK_CELLS // self.width, 256))):
            yield self.block(chunk, may_be_short)

    def block(self, rows: Sequence[Row], may_be_short: bool = True) -> Block:
        """From rows of any length."""
        kept = [row for row in rows if self._is_example(row) and self._fits(row, may_be_short)]
        padded = [[*cells, *[""] * self.width][: self.width] for _, cells in kept]
        columns = list(zip(*padded)) or [()] * self.width
        places = np.array([number for number, _ in kept], np.int64)
        return Block(places, [pa.array(column, pa.string()) for column in columns])

    def batches(self, blocks: Iterable[Block]) -> Iterator[Batch]:
        last = None
        for block in map(self._examples, blocks):
            if len(block.rows):
                yield from [self._batch(last)] if last else []
                last = block
        yield from [self._batch(self._without_footer(last))] if last else []

    def _batch(self, block: Block) -> Batch:
        return Batch(block.rows, dict(zip(self.names, block.columns)))

    def _examples(self, block: Block) -> Block:
        """Only the few rows that may be something else are looked at one by one."""
        is_blank = np.ones(len(block.rows), bool)
        for column in block.columns:
            if is_blank.any():
                is_blank &= _are_blank(column)
        is_odd = self._may_be_header(block) | flags(pc.starts_with(block.columns[0], "#"))
        for place in self._unnamed(self.width):
            is_odd |= ~_are_blank(block.columns[place])
        is_kept = ~is_blank & (block.rows > self._end)
        for place in np.flatnonzero(is_odd & is_kept).tolist():
            is_kept[place] = self._is_example(block.row(place))
        return block if is_kept.all() else block.at(np.flatnonzero(is_kept))

    def _may_be_header(self, block: Block) -> np.ndarray:
        name, column = self.names[self._first_named], block.columns[self._first_named]
        if not numbers.contains(column, (name[0] + name[0].upper()).encode()):
            return np.zeros(len(column), bool)
        return flags(pc.equal(pc.utf8_lower(pc.utf8_trim(column, _BLANK)), name))

    def _unnamed(self, width: int) -> list[int]:
        """Apart from a first column, which is then the row index that pandas and R write."""
        return [at for at in range(1, width) if at >= len(self.names) or not self.names[at]]

    def _is_example(self, row: Row) -> bool:
        number, cells = row
        if number <= self._end or is_blank(cells) or self._is_aside(cells):
            return False
        for place in self._unnamed(len(cells)):
            if cells[place].strip(_BLANK):
                raise ValueError(
                    f"Row {number}, column {place + 1} has {cells[place][:40]!r}, but the table "
                    "has no such column. Name it in the header, put quotes around a cell that "
                    "holds the delimiter, or give the right --delimiter."
                )
        return True

    def _is_aside(self, cells: list[str]) -> bool:
        """A comment, or the header again, as where files were joined."""
        if cells[0].startswith("#") and sum(map(bool, cells)) < sum(map(bool, self.names)):
            return not any(cells[1:]) or cells[0].startswith("# ")
        first = (base.tidy(cell).lower() for cell in cells)
        is_alike = all(
            a == b for a, b in zip(itertools.chain(first, itertools.repeat("")), self.names)
        )
        return is_alike and self._options.header is not False

    def _fits(self, row: Row, may_be_short: bool) -> bool:
        number, cells = row
        if len(cells) >= len(self.names):
            return True
        if len(cells) == 1 and not re.fullmatch(r"[-+\d.,\s]+", cells[0]):
            return self._leave_out(row, "a note")
        lacking = self.names[len(cells) :]
        if len(self._options.among(self._options.ignore_columns, lacking)) == len(lacking):
            return True
        problem = f"Row {number} has {len(cells)} cells where the table has {len(self.names)}"
        if not may_be_short:
            raise ValueError(f"{problem}, and spaces can't show which is empty. Write NA there.")
        if not self._has_short_rows:
            self._has_short_rows = True
            self._note(f"{problem}. The last cells of such rows count as empty.")
        return True

    def _without_footer(self, block: Block) -> Block:
        count = len(block.rows)
        while count > 1 and self._options.version > 1 and self._is_footer(block, count - 1):
            count -= 1
        return block if count == len(block.rows) else block.at(np.arange(count))

    def _is_footer(self, block: Block, place: int) -> bool:
        row = block.row(place)
        (column, first), *others = ((at, x) for at, x in enumerate(map(base.tidy, row[1])) if x)
        is_alone = flags(pc.equal(block.columns[column], row[1][column])).sum() == 1
        if _SUMMARY.fullmatch(first) and is_alone:
            return not self._leave_out(row, "a summary of the others")
        is_note = not others and column == 0 and " " in first and len(self.names) > 2
        return is_note and not self._leave_out(row, "a note")

    def _leave_out(self, row: Row, what: str) -> bool:
        start = next(cell for cell in row[1] if cell.strip(_BLANK))[:40]
        self._note(f"Row {row[0]} ({start!r}) looks like {what}, and is left out.")
        return False

    def _note(self, text: str) -> None:
        self._options.known.note(f"In {self._source.name}: {text}")


def _are_blank(column: pa.Array) -> np.ndarray:
    return pc.binary_length(pc.utf8_trim(column, _BLANK)).to_numpy() == 0
