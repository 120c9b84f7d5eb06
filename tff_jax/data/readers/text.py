"""Opens a text file in whichever encoding it was saved."""

import codecs
from pathlib import Path
from typing import TextIO

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_text(path: Path, encoding: str | None, newline: str | None = None) -> TextIO:
    try:
        return open(path, encoding=encoding or detect(path), newline=newline)
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}; try one such as 'cp1251'.") from None


def detect(path: Path) -> str:
    """Unicode, else Windows-1252. Other old encodings can't be told apart, and must be named."""
    with open(path, "rb") as file:
        head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for first, encoding in enumerate(["utf-16-be", "utf-16-le"]):
        if (
            head[first::2].count(0) > len(head) / 4
            and head[1 - first :: 2].count(0) < len(head) / 20
        ):
            return encoding
    if 0 in head:
        raise ValueError("It is not text, nor in a binary format that tff-jax knows.")
    return next(e for e in ["utf-8-sig", "cp1252", "latin-1"] if _decodes(path, e))


def _decodes(path: Path, encoding: str) -> bool:
    try:
        with open(path, encoding=encoding) as file:
            while file.read(1 << 20):
                pass
    except UnicodeDecodeError:
        return False
    return True
