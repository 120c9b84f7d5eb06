"""Opens a text file in whichever encoding it was saved."""

import codecs
from pathlib import Path
from typing import TextIO

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_BLOCK = 1 << 16
_CONTROLS = bytes(range(32))


def open_text(path: Path, encoding: str | None, newline: str | None = None) -> TextIO:
    """Without a byte-order mark."""
    encoding = checked(encoding or detect(path))
    return open(path, encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline=newline)


def checked(encoding: str) -> str:
    try:
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}; try one such as 'cp1251'.") from None


def detect(path: Path, other: str | None = None) -> str:
    """Unicode, or one `other`, by default Windows-1252: the old encodings can't be told apart."""
    if not (sample := _sample(path)):
        return "utf-8"
    import chardet  # It takes a while to import.

    choices = [*_UNICODE, other or "cp1252"]
    found = chardet.detect(sample, include_encodings=choices, no_match_encoding=choices[-1])
    if found["encoding"] is None:
        raise ValueError("It is not text, nor in a binary format that tff-jax knows.")
    return found["encoding"]


def _sample(path: Path) -> bytes:
    """The first line that isn't ASCII, which may be far down. UTF-16 has no such lines."""
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            if 0 in block:
                return block
            if not block.isascii():
                lines = (block + file.readline(_BLOCK)).splitlines()
                line = next(line for line in lines if not line.isascii())
                return line.translate(None, _CONTROLS) + b"\n"
    return b""


def first_bad_line(path: Path, encoding: str) -> int:
    with open(path, encoding=encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
