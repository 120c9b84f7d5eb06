"""Writes metrics, a row for each round, to `metrics.csv` and to TensorBoard."""

import contextlib
import csv
import io
import itertools
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tff_jax._support import checks
from tff_jax.data.readers import base, text
from tff_jax_proto.files import write_atomically

Row = dict[str, Any]

_HEADER = re.compile(r'(^|[,;\t])[" ]*round[" ]*([,;\t]|$)', re.IGNORECASE)


class Logs:
    """Starts both anew from `rows`, which drops whatever came after the checkpoint."""

    def __init__(
        self, folder: Path, columns: Sequence[str], rows: Sequence[Row], tensorboard: bool
    ) -> None:
        self._path, self._columns, self._board = folder / "metrics.csv", columns, None
        write_atomically(self._path, to_csv([columns, *map(self._cells, rows)]))
        if tensorboard:
            library = checks.extra("tensorboardX", "tensorboard", "Writing TensorBoard logs")
            for old in folder.glob("tensorboard/events.out.tfevents.*"):
                old.unlink()
            self._board = library.SummaryWriter(str(folder / "tensorboard"))
            for row in rows:
                self._chart(row)

    def _cells(self, row: Row) -> list[Any]:
        return [row.get(column) for column in self._columns]

    def _chart(self, row: Row) -> None:
        for name, value in row.items():
            if self._board and name != "round" and is_number(value):
                self._board.add_scalar(name, value, row["round"])

    def append(self, row: Row) -> None:
        with open(self._path, "ab") as file:
            file.write(to_csv([self._cells(row)]))
        self._chart(row)

    def close(self) -> None:
        if self._board:
            self._board.close()


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def to_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([map(_cell, row) for row in rows])
    return buffer.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # A spreadsheet would run text that starts like a formula.
        return "'" * value.startswith(("=", "+", "-", "@", "\t", "\r")) + value
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"
    return value


def flat_row(metrics: Mapping[str, Any]) -> Row:
    return {
        name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()
    }


def read_csv(path: Path) -> list[Row]:
    """The rows that were written whole, without their empty cells. A spreadsheet may have saved
    the file again."""
    with text.open_text(path, None, "") as file:
        lines = list(itertools.dropwhile(lambda line: not _HEADER.search(line), file))
    if not lines:
        raise ValueError(f"{path} has no column `round`, so it is not a run's metrics.")
    delimiter = max(",;\t", key=lines[0].count)
    whole = (row for row in csv.DictReader(lines, delimiter=delimiter) if None not in row.values())
    rows = (
        {
            _name(name): _value(cell, delimiter)
            for name, cell in row.items()
            if name and cell.strip()
        }
        for row in whole
    )
    return [row for row in rows if not isinstance(row.get("round", ""), str)]


def _name(cell: str) -> str:
    return "round" if base.key(cell) == "round" else cell.strip().removeprefix("'")


def _value(cell: str, delimiter: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(cell if delimiter == "," else cell.replace(",", "."))
    return cell.removeprefix("'")
