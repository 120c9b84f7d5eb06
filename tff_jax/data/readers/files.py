"""Reads a dataset's files, or a data frame, split by split."""

import collections
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tff_jax._support import checks
from tff_jax.data import _table
from tff_jax.data._dataset import FederatedData, Piece, collect
from tff_jax.data.readers import base, folders, formats
from tff_jax.data.readers.base import Column, Known, Options, Source
from tff_jax.data.readers.naming import File, plain_name
from tff_jax.data.readers.splits import split_in

Readable = Any  # The path of a file or a folder, or a data frame.

_MOST_NOTES = 10


def read(
    path: Readable,
    split: str | None = None,
    *,
    client_column: Column | None = None,
    ignore_columns: Sequence[Column] = (),
    text_columns: Sequence[Column] = (),
    encoding: str | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    missing: Sequence[str | float] = (),
) -> FederatedData:
    """Reads one split of a file or a folder, whose format it finds out.

    Args:
        path: A CSV, a workbook, JSON Lines, Parquet, NumPy's .npz, IDX, LEAF's JSON, TFF's SQLite
            or HDF5, FedJAX's SQLite or a play's text, plain or compressed; a folder of those, or of
            images; or a data frame.
        split: By default the training split, or the only one. In a workbook, the sheet.
        client_column: Of a table or an .npz. By default, one with a name such as `client_id`. Any
            column may be given by its position, from 0, or -1 for the last.
        ignore_columns: Those to leave unread.
        text_columns: Those of a table to keep as text though they look like numbers.
        encoding: Of a text file that is neither Unicode nor Windows-1252.
        decimal: "." or ",", for a CSV whose numbers don't show which it uses.
        delimiter: The character between a CSV's columns. A space stands for any run of them.
        header: Whether a row names the columns. Without one they are "0", "1" and so on.
        missing: What else stands for no value in a table, such as -999 or "not done".

    Returns:
        The clients, with their features as they are stored. A missing number is NaN, and a missing
        text is empty. `load` also encodes them for a model.
    """
    spelling = encoding, decimal, delimiter, header, missing
    options = Options(client_column, None, ignore_columns, text_columns, *spelling)
    data = Files(path, options).read(split)
    tell(options.known)
    return data


def tell(known: Known) -> None:
    """Warns of what was noted, on behalf of the function that calls this."""
    notes = list(known.notes)
    known.notes.clear()
    if len(notes) > _MOST_NOTES + 1:
        notes[_MOST_NOTES:] = [f"And {len(notes) - _MOST_NOTES:,} more such warnings."]
    for note in notes:
        warnings.warn(note, stacklevel=3)


def title(source: Readable) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the data frame"


class Files:
    """The files of one dataset, by split."""

    def __init__(self, source: Readable, options: Options) -> None:
        self._path, self._options = Path(title(source)).expanduser(), options
        self._unpacker, self._frame = formats.Unpacker(), None
        self.splits: dict[str, list[tuple[str, Source]]] = {}  # Each with its format.
        if not isinstance(source, str | os.PathLike):
            if not (hasattr(source, "columns") or isinstance(source, dict)):
                raise TypeError(f"Expected a path or a data frame, got a {type(source).__name__}.")
            self._frame, self.splits["train"] = source, [("frames", Source(self._path, self._path))]
            return
        sheets = set[frozenset[str]]()
        for file in self._listed():
            with formats.reading(file.path):
                format, own = self._opened(file.path)
                reader = formats.reader(format)
                inner = reader.splits(own) if hasattr(reader, "splits") else []
            own = dataclasses.replace(own, client=file.client, constants=dict(file.constants))
            sheets.add(frozenset(inner if format == "excel" else ()))
            if len(sheets) > 1 and not frozenset.intersection(*sheets):
                raise ValueError(
                    f"{file.path} and the files before it have no sheet in common. Leave only the "
                    "table's sheet in each workbook."
                )
            for split in inner or [None]:
                sources = self.splits.setdefault(split or file.split or "train", [])
                sources.append((format, dataclasses.replace(own, split=split)))

    def _listed(self) -> list[File]:
        if not self._path.exists():
            raise FileNotFoundError(f"There is no file or folder {str(self._path)!r}.")
        if self._path.is_dir() and self._options.version == 1:
            return folders.files_in_version_1(self._path)
        if self._path.is_dir():
            return folders.files_in(self._path, self._options.known, self._is_like)
        if plain_name(self._path).lower().endswith("-ubyte"):  # Its labels are beside it.
            return folders.files_beside(self._path, "-ubyte")
        return [File(self._path)]

    def _opened(self, path: Path) -> tuple[str, Source]:
        source = Source(self._unpacker.plain(path), path)
        return formats.format_of(source, self._options), source

    def _is_like(self, path: Path, other: Path) -> bool:
        def columns(path: Path) -> set[str]:
            options = dataclasses.replace(self._options, only=(), known=Known())
            with formats.reading(path):
                format, source = self._opened(path)
                next(formats.reader(format).pieces(source, options), None)
            return set(options.known.names)

        usual = columns(other)
        try:
            own, problem = columns(path), "it doesn't have the columns of the others"
        except ValueError as error:
            own, problem = set(), f"of this: {error}"
        if 2 * len(own & usual) <= len(usual):
            self._options.known.note(f"{path} went unread, because {problem.rstrip('.')}.")
        return 2 * len(own & usual) > len(usual)

    def training_split(self) -> str:
        found = [name for name in self.splits if split_in(name)[0] == "train"]
        if len(found or self.splits) > 1:
            listed = checks.choices("", self.splits)
            raise ValueError(f"Choose a split or a sheet of {self._path}, with --split. {listed}")
        return next(iter(found or self.splits))

    def test_split(self, training: str) -> str | None:
        """The split that goes with `training`, as `all_test` does with `all_train`."""
        parts = {split_in(name): name for name in self.splits if name != training}
        rest = split_in(training)[1]
        return parts.get(("test", rest)) or parts.get(("validation", rest))

    def read(self, split: str | None) -> FederatedData:
        split = self.training_split() if split is None else split
        if split not in self.splits:
            raise ValueError(
                f"{self._path} has no split {split!r}. {checks.choices(split, self.splits)}"
            )
        sources, current, options = self.splits[split], [self._path], self._options
        is_table = sources[0][0] in [*formats.TABLES, "frames"]
        if options.client_column is not None and not is_table and options.only is None:
            options.known.note(f"{self._path} is no table, so the client column is unused.")
        options.known.present.clear()
        with formats.reading(current):
            data = _collected(lambda: self._pieces(sources, current))
            current[0] = self._path
            if not data.sizes.any():
                raise ValueError("It has no examples.")
            if options.only is None:
                options.check_columns()
        return data

    def _pieces(self, sources: list[tuple[str, Source]], current: list[Path]) -> Iterator[Piece]:
        """`current` holds the name of the file that is being read."""
        first, options = formats.reader(sources[0][0]), self._options
        if self._frame is not None:
            yield from first.pieces(self._frame, sources[0][1], options)
        elif hasattr(first, "pieces_of_all"):
            pieces = first.pieces_of_all([source for _, source in sources], options)
            yield from map(self.adapted, pieces)
        else:
            for format, source in sources:
                current[0], is_empty = source.name, True
                for piece in formats.reader(format).pieces(source, options):
                    is_empty = False
                    yield piece if format in formats.TABLES else self.adapted(piece)
                if is_empty and len(sources) > 1:
                    options.known.note(f"{source.name} has no examples.")

    def adapted(self, piece: Piece) -> Piece:
        """A piece of what is no table, without the columns that are ignored."""
        names, options = piece.features, self._options
        for name in names.keys() - options.known.present:
            options.known.names[base.key(name)] = name
            options.known.present.add(name)
        ignored = options.among(options.ignore_columns, names)
        return piece._replace(features={n: x for n, x in names.items() if n not in ignored})


def _collected(pieces: Callable[[], Iterator[Piece]]) -> FederatedData:
    """A column may first appear, or first show that it is text, in a late row or file. Then all is
    read through to learn of the columns, and again to store them."""
    try:
        return collect(pieces())
    except _table.Unlike:
        collections.deque(pieces(), 0)
        return collect(pieces())
