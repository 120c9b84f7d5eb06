"""Reads Excel's and LibreOffice's workbooks. Each of several sheets is a split."""

import re
from collections.abc import Iterator

import python_calamine

from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import numbers, tables
from tff_jax.data.readers.tabular.grid import Grid
from tff_jax.data.readers.tabular.header import Row

_AMBIGUOUS = re.compile(numbers.AMBIGUOUS)


def splits(source: Source) -> list[str]:
    names = list(_filled_sheets(source))
    return names if len(names) > 1 else []


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    sheets = _filled_sheets(source)
    if not sheets:
        return iter(())
    sheet = sheets[source.split] if source.split else next(iter(sheets.values()))
    grid = Grid(_rows(sheet), source, options)
    table = tables.Table(grid.names, lambda _: grid.batches(grid.blocks(_rows(sheet))))
    return tables.pieces(table, source, options)


def _filled_sheets(source: Source) -> dict[str, python_calamine.CalamineSheet]:
    with open(source.path, "rb") as file:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    return {name: sheet for name, sheet in sheets.items() if sheet.height}


def _rows(sheet: python_calamine.CalamineSheet) -> Iterator[Row]:
    for number, values in enumerate(sheet.iter_rows(), 1):
        yield Row(number, list(map(_as_string, values)))


def _as_string(value: object) -> str:
    """Spells a cell as a CSV would. 1.125 becomes 1.1250, so that it can't pass for thousands."""
    if not isinstance(value, float):
        return str(value)
    text = repr(value).removesuffix(".0")
    return text + "0" if _AMBIGUOUS.match(text.lstrip("-")) else text
