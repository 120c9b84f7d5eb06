"""Reads numbers as spreadsheets write them, in any locale."""

import math
import re
from collections.abc import Callable

# Such as 1,234 and 12.500, where the mark could be a decimal one or could group thousands.
AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

_GAPS = re.compile("(?<=\\d)[ \u00a0\u202f\u2009'\u2019](?=\\d{3}(?!\\d))")
_DRESSING = re.compile("(\\(?)([-+]?)[$€£¥]?\\s?([-+]?)(.*?)\\s?[$€£¥]?(%?)(-?)(\\)?)", re.DOTALL)
_TO_ASCII = {0x2212: "-"} | {0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}  # Full width.
_BOOLEANS = {"true": 1.0, "false": 0.0}
_FORMS = {
    mark: re.compile(
        rf"(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}|\d+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, group in [(".", ","), (",", ".")]
}


def _undress(cell: str) -> tuple[str, float]:
    """The digits and marks of a cell, and what its sign or percent multiplies them by."""
    match = _DRESSING.fullmatch(_GAPS.sub("", cell.translate(_TO_ASCII).strip()))
    assert match
    opening, first, second, digits, percent, last, closing = match.groups()
    signs = opening + first + second + last
    if bool(opening) != bool(closing) or len(signs) > 1:
        return "", 1
    return digits, (-1 if signs in ("-", "(") else 1) / (100 if percent else 1)


def marks(cell: str) -> list[str]:
    """The decimal marks with which `cell` is a number."""
    digits = _undress(cell)[0] if len(cell) < 400 else ""
    return [mark for mark, form in _FORMS.items() if form.fullmatch(digits)]


def is_number(cell: str) -> bool:
    return bool(marks(cell)) or cell.strip().lower() in _BOOLEANS


def parse(cell: str, decimal_mark: Callable[[], str]) -> float | None:
    """`None` if it is no finite number. `decimal_mark` is asked if the cell doesn't tell."""
    possible = marks(cell)
    if not possible:
        return _BOOLEANS.get(cell.strip().lower())
    digits, factor = _undress(cell)
    mark = decimal_mark() if AMBIGUOUS.fullmatch(digits) else possible[0]
    value = factor * float(digits.replace("," if mark == "." else ".", "").replace(",", "."))
    return value if math.isfinite(value) else None
