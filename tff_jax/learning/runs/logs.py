"""Writes metrics, a row for each round, to `metrics.csv` and to TensorBoard."""

import contextlib
import csv
import io
import itertools
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.data.readers import base, text
from tff_jax_proto.files import write_atomically

Cell = float | str | None

_HEADER = re.compile(r'(^|[,;\t])[" ]*round[" ]*([,;\t]|\r?$)', re.IGNORECASE)


class Logs:
    def __init__(self, folder: Path, columns: Sequence[str], tensorboard: bool) -> None:
        self._folder, self._columns, self._tensorboard = folder, columns, tensorboard
        self._path, self._board = folder / "metrics.csv", None

    def start(self, rows: Sequence[Row]) -> None:
        """Writes both anew from `rows`, which drops whatever came after the checkpoint."""
        write_atomically(self._path, to_csv([self._columns, *map(self._cells, rows)]))
        if self._tensorboard:
            self.close()
            library = checks.extra("tensorboardX", "tensorboard", "Writing TensorBoard logs")
            for old in self._folder.glob("tensorboard/events.out.tfevents.*"):
                old.unlink()
            self._board = library.SummaryWriter(str(self._folder / "tensorboard"))
            for row in rows:
                self._chart(row)

    def _cells(self, row: Row) -> list[Cell]:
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


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def to_csv(rows: Iterable[Iterable[Cell]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([map(_cell, row) for row in rows])
    return buffer.getvalue().encode()


def _cell(value: Cell) -> Cell:
    if isinstance(value, str):  # A spreadsheet would run text that starts like a formula.
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"
    return value


def read_csv(path: Path) -> list[Row]:
    """The rows that were written whole, without their empty cells. A spreadsheet may have saved
    the file again."""
    with text.open_text(path, None, "") as file:
        lines = list(itertools.dropwhile(lambda line: not _HEADER.search(line), file))
    if not lines:
        raise ValueError(f"{path} has no column `round`, so it is not a run's metrics.")
    is_one_column = base.key(lines[0]).strip('"') == "round"
    delimiter = "," if is_one_column else csv.Sniffer().sniff(lines[0], ",;\t").delimiter
    header, *records = csv.reader(lines, delimiter=delimiter)
    rows = (
        {_name(name): _value(x, delimiter) for name, x in zip(header, cells) if name and x.strip()}
        for cells in records
        if len(cells) >= len(header)
    )
    return [row for row in rows if is_number(row.get("round"))]


def _name(cell: str) -> str:
    return "round" if base.key(cell) == "round" else cell.strip().removeprefix("'")


def _value(cell: str, delimiter: str) -> Cell:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(cell if delimiter == "," else cell.replace(",", "."))
    return cell.removeprefix("'")
