"""Finds out which format a file or a folder is in, and which splits it has."""

import bz2
import contextlib
import dataclasses
import errno
import gzip
import lzma
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from tff_jax._support import checks
from tff_jax.data import _storage
from tff_jax.data._dataset import FederatedData, Piece, collect
from tff_jax.data.readers import base, csv_table, hdf5, idx, leaf, npz, parquet, play, sqlite, text
from tff_jax.data.readers.base import Options, Source

MAX_DEPTH = 3  # Of folders that are searched.

_COMPRESSED: dict[bytes, ModuleType] = {
    b"\x1f\x8b": gzip,
    b"\xfd7zXZ": lzma,
    b"]\x00\x00": lzma,
    b"BZh91AY": bz2,
}
_MAGIC = {b"SQLite format 3": sqlite, b"\x89HDF": hdf5, b"PAR1": parquet, b"PK": npz}
_SUFFIXES = {
    **dict.fromkeys([".sqlite", ".db"], sqlite),
    **dict.fromkeys([".h5", ".hdf5"], hdf5),
    ".parquet": parquet,
    ".npz": npz,
    "-ubyte": idx,
    **dict.fromkeys([".csv", ".tsv"], csv_table),
    ".json": leaf,
    ".txt": play,
}
_TABLES = (csv_table, npz, parquet)  # They choose their own columns to read.


def read(
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    client_column: str | None = None,
    ignore_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    encoding: str | None = None,
    decimal: str | None = None,
) -> FederatedData:
    """Reads one split of a file or a folder, whose format it finds out.

    Args:
        path: NumPy's .npz, IDX, CSV, Parquet, LEAF's JSON, TFF's SQLite or HDF5, FedJAX's SQLite,
            or a play's text; plain, or compressed by gzip, xz or bzip2.
        split: By default the training split, or the only one.
        client_column: Of a table or an .npz. By default, one with a name such as `client_id`.
        ignore_columns: Those to leave unread.
        text_columns: Those of a CSV to keep as text though they look like numbers.
        encoding: Of a text file that is neither Unicode nor Windows-1252.
        decimal: "." or ",", for a CSV whose numbers don't show which it uses.

    Returns:
        The clients, with their features as they are stored. `load` also encodes them for a model.
    """
    options = Options(client_column, None, ignore_columns, text_columns, encoding, decimal)
    return Files(path, options).read(split)


class Files:
    """The files of one dataset, by split."""

    def __init__(self, path: str | os.PathLike[str], options: Options) -> None:
        if options.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {options.decimal!r}.")
        self._path, self._options = Path(path).expanduser(), options
        self._scratch: _storage.Scratch | None = None
        self.splits: dict[str, list[Source]] = {}
        if not self._path.exists():
            raise FileNotFoundError(f"There is no file or folder {str(self._path)!r}.")
        root, names = self._path, _data_files(self._path) if self._path.is_dir() else [self._path]
        if not root.is_dir() and _suffix_reader(root) is idx:  # Its labels are in another file.
            root = root.parent
            names = _data_files(root, 1, idx)
        for name in names:
            with _reading(name):
                source = Source(self._unpacked(name), name)
                self._reader = _reader(source, options)
                inner = self._reader.splits(source) if hasattr(self._reader, "splits") else []
            outer = base.split_in(str(name.relative_to(root)))[0] if root.is_dir() else None
            for split in inner or [None]:
                sources = self.splits.setdefault(split or outer or "train", [])
                sources.append(dataclasses.replace(source, split=split))

    def training_split(self) -> str:
        found = [name for name in self.splits if base.split_in(name)[0] == "train"]
        if len(found or self.splits) > 1:
            raise ValueError(f"Choose a split of {self._path}. {checks.choices('', self.splits)}")
        return next(iter(found or self.splits))

    def test_split(self, training: str) -> str | None:
        """The split that goes with `training`, as `all_test` does with `all_train`."""
        parts = {base.split_in(name): name for name in self.splits if name != training}
        rest = base.split_in(training)[1]
        return parts.get(("test", rest)) or parts.get(("validation", rest))

    def read(self, split: str | None) -> FederatedData:
        split = self.training_split() if split is None else split
        if split not in self.splits:
            raise ValueError(
                f"{self._path} has no split {split!r}. {checks.choices(split, self.splits)}"
            )
        sources = self.splits[split]
        current = [self._path]

        def pieces() -> Iterator[Piece]:
            if self._reader is idx:
                yield from idx.pieces_of_all(sources)
                return
            for source in sources:
                current[0] = source.name
                if len(sources) > 1 and self._reader in (csv_table, npz):  # A file for each client.
                    source = dataclasses.replace(source, client=_stem(source.name, sources))
                read = self._reader.pieces(source, self._options)
                yield from read if self._reader in _TABLES else map(self._without_ignored, read)

        if self._options.client_column and self._reader not in _TABLES:
            unused = f"{self._path} is no table, so the client column is unused."
            warnings.warn(unused, stacklevel=2)

        with _reading(current):
            data = collect(pieces())
            if not data.sizes.any():
                raise ValueError("It has no examples.")
        return data

    def _without_ignored(self, piece: Piece) -> Piece:
        names = piece.features
        ignored = {base.find(name, names) for name in self._options.ignore_columns if names}
        return piece._replace(features={n: x for n, x in names.items() if n not in ignored})

    def _unpacked(self, path: Path) -> Path:
        with open(path, "rb") as file:
            head = file.read(8)
        for magic, library in _COMPRESSED.items():
            if re.sub(b"^BZh.", b"BZh9", head).startswith(magic):
                self._scratch = self._scratch or _storage.Scratch()
                target = self._scratch.path / f"unpacked-{os.urandom(8).hex()}"
                with library.open(path) as packed, open(target, "wb") as plain:
                    shutil.copyfileobj(packed, plain)
                return target
        return path


@contextlib.contextmanager
def _reading(name: Path | list[Path]) -> Iterator[None]:
    """Names the file in an error. In a list, the name may change as reading goes on."""
    try:
        yield
    except (ImportError, Warning):
        raise
    except Exception as error:  # A library may fail on a damaged file in any way at all.
        where = name[0] if isinstance(name, list) else name
        is_the_systems = isinstance(error, OSError) and (error.errno or error.__cause__)
        if is_the_systems and getattr(error, "errno", None) != errno.EINVAL:  # That is a bad seek.
            raise
        problem = str(error) or type(error).__name__
        if isinstance(error, UnicodeError):
            encoding = getattr(error, "encoding", "")
            problem = f"It is not in the encoding {encoding}. Set the right one."
        elif type(error) is not ValueError:
            problem = f"It is damaged, cut short or nested too deeply ({problem})."
        raise ValueError(f"Can't read {where}. {problem}") from error


def _plain_name(path: Path) -> str:
    return re.sub(r"\.(gz|xz|lzma|bz2)$", "", path.name, flags=re.IGNORECASE)


def _stem(path: Path, sources: Sequence[Source]) -> str:
    """The file's name, or its folder's where each client has a folder of like-named files."""
    by_folder = sources[0].name.name == sources[1].name.name
    return path.parent.name if by_folder else _plain_name(path).rpartition(".")[0]


def _suffix_reader(path: Path) -> ModuleType | None:
    name = _plain_name(path).lower()
    return next((reader for suffix, reader in _SUFFIXES.items() if name.endswith(suffix)), None)


def _data_files(folder: Path, depth: int = MAX_DEPTH, only: ModuleType | None = None) -> list[Path]:
    """The files of the first format in `_SUFFIXES` that the folder has."""
    paths = sorted(path for n in range(depth) for path in folder.glob("/".join("*" * (n + 1))))

    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "~$", "__")) for part in path.relative_to(folder).parts)

    visible = [path for path in paths if path.is_file() and not is_hidden(path)]
    for reader in [only] if only else _SUFFIXES.values():
        found: dict[tuple[Path, str], Path] = {}
        for path in visible:
            if _suffix_reader(path) is reader:  # A file beside its own archive counts once.
                found.setdefault((path.parent, _plain_name(path).replace(".", "-")), path)
        named = [p for p in found.values() if base.split_in(str(p.relative_to(folder)))[0]]
        if found:  # Beside files that name a split, others are such as LEAF's `all_data`.
            is_split = any(base.split_in(str(p.relative_to(folder)))[0] == "train" for p in named)
            return named if is_split else list(found.values())
    raise ValueError(f"{folder} has no data files; their names end in {', '.join(_SUFFIXES)}.")


def _reader(source: Source, options: Options) -> ModuleType:
    with open(source.path, "rb") as file:
        head = file.read(32)
    if not head:
        raise ValueError("The file is empty.")
    for magic, reader in _MAGIC.items():
        if head.startswith(magic) and (magic != b"PK" or head[2:3] < b"\x08"):
            return reader
    if head[:2] == b"\0\0" and head[2:3] and head[2] in idx.DTYPES:
        return idx
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("It is a Git LFS pointer; run `git lfs pull`.")
    if _suffix_reader(source.name) is csv_table:
        return csv_table
    with text.open_text(source.path, options.encoding) as lines:
        sample = lines.read(1 << 16).lstrip("\ufeff")
    if sample.lstrip()[:1] in ("{", "[") or _suffix_reader(source.name) is leaf:
        return leaf
    return play if play.is_play(sample) else csv_table
