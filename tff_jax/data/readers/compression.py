"""Reads through gzip, xz and bzip2, by decompressing a file into a scratch folder."""

import bz2
import gzip
import lzma
import os
import re
import shutil
from pathlib import Path
from types import ModuleType

from tff_jax.data import _storage

_LIBRARIES: dict[bytes, ModuleType] = {  # By a pattern of the file's first bytes.
    rb"\x1f\x8b": gzip,
    rb"\xfd7zXZ": lzma,
    rb"\]\x00\x00": lzma,
    rb"BZh.1AY": bz2,
}


def plain_name(path: Path) -> str:
    """Returns a file's name without a suffix such as `.gz`."""
    return re.sub(r"\.(gz|xz|lzma|bz2)$", "", path.name, flags=re.IGNORECASE)


class Decompressor:
    """Makes decompressed copies, which are deleted together with this object."""

    def __init__(self) -> None:
        self._scratch: _storage.Scratch | None = None

    def plain_path(self, path: Path) -> Path:
        """Returns the path of a decompressed copy, or the file's own if it isn't compressed."""
        with open(path, "rb") as file:
            head = file.read(8)
        for pattern, library in _LIBRARIES.items():
            if re.match(pattern, head):
                self._scratch = self._scratch or _storage.Scratch()
                copy = self._scratch.path / f"unpacked-{os.urandom(8).hex()}"
                with library.open(path) as compressed, open(copy, "wb") as plain:
                    shutil.copyfileobj(compressed, plain)
                return copy
        return path
