"""Opens a text file in whichever encoding it was saved."""

import codecs
from pathlib import Path
from typing import TextIO

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_EXAMINED_BYTES = 1 << 24
# Text may hold these, such as DOS's end of file, but a few make chardet call a short file binary.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\a\b\v\f\x1a\x1b\x1c\x1d\x1e\x1f", b" " * 10)


def open_text(path: Path, encoding: str | None, newline: str | None = None) -> TextIO:
    """Opens a file in the given encoding, or else in its own. A byte-order mark is skipped."""
    codec = codec_name(encoding or detect(path))
    return open(path, encoding="utf-8-sig" if codec == "utf-8" else codec, newline=newline)


def codec_name(encoding: str) -> str:
    """Returns Python's usual name for an encoding."""
    try:
        return codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}; try one such as 'cp1251'.") from None


def detect(path: Path, legacy: str | None = None) -> str:
    """Returns a file's encoding: one of Unicode's, or else `legacy`, by default Windows-1252.

    There is only one such candidate, since a table has too little prose to tell several apart.
    """
    import chardet  # It takes a while to import.

    legacy = legacy or "cp1252"
    with open(path, "rb") as file:
        head = file.read(_EXAMINED_BYTES)
    encoding = chardet.detect(
        head.translate(_CONTROLS_AS_SPACES),
        max_bytes=_EXAMINED_BYTES,
        include_encodings=["ascii", *_UNICODE, legacy],
        no_match_encoding=legacy,
    )["encoding"]
    if encoding is None:
        raise ValueError("It is not text, nor in a binary format that tff-jax knows.")
    if codec_name(encoding) in _UNICODE:
        return encoding
    if head.isascii():  # If the rest is in another encoding, UTF-8 fails and garbles nothing.
        return "utf-8"
    _refuse_mixed_encodings(path, head)
    return encoding


def check_decodes(path: Path, encoding: str) -> None:
    """Raises an error with the number of the first line that is not in an encoding, if any."""
    with open(path, encoding=encoding, errors="replace") as file:
        for number, line in enumerate(file, 1):
            if "\N{REPLACEMENT CHARACTER}" in line:
                raise ValueError(
                    f"Line {number} is not in the encoding {encoding}. Correct that line, or give "
                    "the file's --encoding."
                ) from None


def _refuse_mixed_encodings(path: Path, head: bytes) -> None:
    """Raises if a file begins in UTF-8 and goes on in another encoding, which would garble it."""
    try:
        head.decode("utf-8")
    except UnicodeDecodeError as error:
        earlier_lines, _, _ = head[: error.start].rpartition(b"\n")
        if not earlier_lines.isascii():
            check_decodes(path, "utf-8")
