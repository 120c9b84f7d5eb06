"""Writes metrics, a row for each round, to `metrics.csv` and to TensorBoard."""

import contextlib
import csv
import io
import itertools
import json
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.data.readers import base, text
from tff_jax_proto.files import write_atomically

Cell = float | str | list[Any] | None

NAME, CLIENTS = "metrics.csv", "clients.csv"
_EARLIER = "metrics.earlier-{}.csv"
_HEADER = r'(?i)(^|[,;\t])[" ]*{}[" ]*([,;\t]|\r?$)'


class Logs:
    def __init__(self, folder: Path, columns: Sequence[str], tensorboard: bool) -> None:
        self._folder, self._columns, self._tensorboard = folder, columns, tensorboard
        self._path, self._board = folder / NAME, None

    def keep_beyond(self, done: int, rounds: int) -> None:
        """Sets the file aside if it has rounds past the `done` that the run resumes from."""
        logged = max((row["round"] for row in readable_rows(self._path)), default=0)
        if max(done, logged) > rounds:
            lost = "" if done > rounds else f" Its checkpoint is gone, but {NAME} has them."
            raise ValueError(
                f"The run in {self._folder} has done {max(done, logged)} rounds already.{lost} Ask "
                "for at least that many, or use another folder."
            )
        if logged > done:
            names = (self._folder / _EARLIER.format(number) for number in itertools.count(1))
            self._path.rename(next(name for name in names if not name.exists()))

    def drop_superseded(self) -> None:
        """Removes what was set aside, if it has all been measured again to the same values."""
        for path in self._folder.glob(_EARLIER.format("*")):
            now = {row["round"]: row for row in read_csv(self._path)}
            if all(old.items() <= now.get(old["round"], {}).items() for old in readable_rows(path)):
                path.unlink()

    def has_columns_for(self, row: Row) -> bool:
        return row.keys() <= set(self._columns)

    def start(self, rows: Sequence[Row]) -> None:
        """Writes both anew from `rows`, which drops whatever came after the checkpoint."""
        self._columns = list(dict.fromkeys(itertools.chain(self._columns, *rows)))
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


class _Verbatim(str):
    """A cell as it was read, such as a negative number."""


def _cell(value: Cell) -> Cell:
    if isinstance(value, _Verbatim) and not isinstance(_value(value, ","), str):
        return value
    if isinstance(value, str):  # A spreadsheet would run text that starts like a formula.
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"
    return json.dumps(value) if isinstance(value, list) else value


def readable_rows(path: Path) -> list[Row]:
    try:
        return read_csv(path)
    except (FileNotFoundError, ValueError, csv.Error):
        return []


def read_csv(path: Path, as_text: bool = False, needed: str = "round") -> list[Row]:
    """The rows that were written whole, without their empty cells. A spreadsheet may have saved
    the file again. With `as_text`, only the round is converted. Each has a number as `needed`."""
    is_header = re.compile(_HEADER.format(needed)).search
    with text.open_text(path, None, "") as file:
        lines = list(itertools.dropwhile(lambda line: not is_header(line), file))
    if not lines:
        raise ValueError(f"{path} has no column `{needed}`, so it is not a run's metrics.")
    is_one_column = base.key(lines[0]).strip('"') == "round"
    delimiter = "," if is_one_column else csv.Sniffer().sniff(lines[0], ",;\t").delimiter
    header, *records = csv.reader(lines, delimiter=delimiter)

    def value(name: str, cell: str) -> Cell:
        is_kept = as_text and name != "round" and (delimiter == "," or "," not in cell)
        return _Verbatim(cell) if is_kept else _value(cell, delimiter)

    names = [needed if base.key(x) == needed else x.strip().removeprefix("'") for x in header]
    rows = (
        {name: value(name, x) for name, x in zip(names, cells) if name and x.strip()}
        for cells in records
        if len(cells) >= len(header)
    )
    return [row for row in rows if is_number(row.get(needed))]


def _value(cell: str, delimiter: str) -> Cell:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(cell if delimiter == "," else cell.replace(",", "."))
    return cell.removeprefix("'")
