"""Finds out which format a file is in, and unpacks it."""

import bz2
import contextlib
import errno
import gzip
import importlib
import lzma
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from tff_jax.data import _storage, _table
from tff_jax.data.readers import folders, text
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.datasets import idx, play
from tff_jax.data.readers.naming import plain_name

# These choose their own columns to read.
TABLES = ["csv_table", "excel", "json_lines", "npz", "parquet"]

_TABULAR = ["csv_table", "excel", "frames", "json_lines", "parquet"]
_COMPRESSED: dict[bytes, ModuleType] = {
    b"\x1f\x8b": gzip,
    b"\xfd7zXZ": lzma,
    b"]\x00\x00": lzma,
    b"BZh91AY": bz2,
}
_MAGIC = {
    b"SQLite format 3": "sqlite",
    b"\x89HDF": "hdf5",
    b"PAR1": "parquet",
    b"\xd0\xcf\x11\xe0": "excel",
}
_WORKBOOKS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


def reader(name: str) -> ModuleType:
    """Each is imported when it is needed, since its library may take a while."""
    folder = "tabular" if name in _TABULAR else "datasets"
    return importlib.import_module(f"{__package__}.{folder}.{name}")


def format_of(source: Source, options: Options) -> str:
    """The name of its reader."""
    with open(source.path, "rb") as file:
        head = file.read(32)
    name = plain_name(source.name).lower()
    if not head:
        raise ValueError("The file is empty.")
    for magic, found in _MAGIC.items():
        if head.startswith(magic):
            return found
    if head.startswith(b"PK") and head[2:3] < b"\x08":
        with zipfile.ZipFile(source.path) as archive:
            return "excel" if _WORKBOOKS.intersection(archive.namelist()) else "npz"
    if head[:2] == b"\0\0" and head[2:3] and head[2] in idx.DTYPES:
        return "idx"
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("It is a Git LFS pointer; run `git lfs pull`.")
    if name.endswith(folders.IMAGES):
        return "images"
    if name.endswith((".jsonl", ".ndjson")):
        return "json_lines"
    if name.endswith((".csv", ".tsv", ".data")):
        return "csv_table"
    with text.open_text(source.path, options.encoding) as lines:
        sample = lines.read(1 << 16).lstrip()
    if re.match(r"\{.*\}\s*\n\s*\{", sample):
        return "json_lines"
    if sample[:1] in ("{", "[") or name.endswith(".json"):
        return "leaf"
    return "play" if play.is_play(sample) else "csv_table"


class Unpacker:
    """What it unpacks lasts as long as it does."""

    def __init__(self) -> None:
        self._scratch: _storage.Scratch | None = None

    def plain(self, path: Path) -> Path:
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
def reading(name: Path | list[Path]) -> Iterator[None]:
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
        elif type(error) not in (ValueError, _table.Unlike):
            problem = f"It is damaged, cut short or nested too deeply ({problem})."
        raise ValueError(f"Can't read {where}. {problem}") from error
