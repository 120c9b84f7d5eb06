"""Excel's and LibreOffice's workbooks. Each of several sheets is a split."""

import re
from collections.abc import Iterator

import python_calamine

from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import numbers, tables
from tff_jax.data.readers.tabular.grid import Grid
from tff_jax.data.readers.tabular.header import Row

_AMBIGUOUS = re.compile(numbers.AMBIGUOUS)


def _sheets(source: Source) -> dict[str, python_calamine.CalamineSheet]:
    with open(source.path, "rb") as file:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    return {name: sheet for name, sheet in sheets.items() if sheet.height}


def splits(source: Source) -> list[str]:
    names = list(_sheets(source))
    return names if len(names) > 1 else []


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    for name, sheet in _sheets(source).items():
        if source.split in (None, name):
            return _pieces(sheet, source, options)
    return iter(())


def _pieces(
    sheet: python_calamine.CalamineSheet, source: Source, options: Options
) -> Iterator[Piece]:
    def rows() -> Iterator[Row]:
        return ((n, list(map(_text, cells))) for n, cells in enumerate(sheet.iter_rows(), 1))

    grid = Grid(rows(), source, options)
    table = tables.Table(grid.names, lambda _: grid.batches(grid.blocks(rows())))
    return tables.pieces(table, source, options)


def _text(value: object) -> str:
    """A number is spelled so that no decimal mark could make it another."""
    if not isinstance(value, float):
        return str(value)
    text = repr(value).removesuffix(".0")
    return text + "0" if _AMBIGUOUS.match(text.lstrip("-")) else text
