"""Reads columns of numbers as spreadsheets write them, in any locale."""

import contextlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SPACE = "[ \t\u00a0\u202f\u2009]"
_GAP = "[ \u00a0\u202f\u2009'\u2019]"  # Between thousands.
_CURRENCY = "[$€£¥]?"
_DRESSING = (
    rf"^(?P<opening>\(?)(?P<first>[-+]?){_CURRENCY}{_SPACE}?(?P<second>[-+]?)"
    rf"(?P<digits>[\d.,](?:[\d.,]|{_GAP}\d{{3}})*(?:[eE][-+]?\d+)?)"
    rf"{_SPACE}?{_CURRENCY}(?P<percent>%?)(?P<last>-?)(?P<closing>\)?)$"
)
_FORMS = {
    mark: rf"^(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}|\d+)(?:[{mark}]\d*)?"
    rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?$"
    for mark, group in [(".", ","), (",", ".")]
}
# Such as 1,234 and 12.500, where the mark could be a decimal one or could group thousands.
AMBIGUOUS = r"^[1-9]\d{0,2}[.,]\d{3}$"


class Readings(NamedTuple):
    """Each cell's value with either decimal mark: NaN where it is no finite number that way."""

    point: np.ndarray
    comma: np.ndarray

    @property
    def are_numbers(self) -> np.ndarray:
        return ~(np.isnan(self.point) & np.isnan(self.comma))

    @property
    def are_ambiguous(self) -> np.ndarray:
        return abs(self.point - self.comma) > 0

    @property
    def marks(self) -> set[str]:
        """Those that some cell needs to be a number."""
        numbers = self.are_numbers
        others = {".": self.comma, ",": self.point}
        return {mark for mark, other in others.items() if np.isnan(other[numbers]).any()}

    def values(self, mark: str | None) -> np.ndarray:
        first, second = (self.comma, self.point) if mark == "," else (self.point, self.comma)
        return np.where(np.isnan(first), second, first)


def plain(cells: pa.Array, mark: str) -> np.ndarray | None:
    """The quick way, for a column in which each cell is null or is digits with that mark."""
    if mark == "," and contains(cells, b"."):
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        dotted = pc.replace_substring(cells, ",", ".") if mark == "," else cells
        values = dotted.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return None if np.isinf(values).any() else values
    return None


def contains(cells: pa.Array, characters: bytes) -> bool:
    """Whether some cell may have one. It looks at their bytes together, which is quicker."""
    content = (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    return any(character in content for character in characters)


def read(cells: pa.Array) -> Readings:
    """With signs, brackets, currencies, percents and groups of thousands; true and false too."""
    is_wide = pc.match_substring_regex(cells, "^[\uff01-\uff5e\u3000 -~]*$")
    cells = pc.if_else(is_wide, pc.utf8_normalize(cells, "NFKC"), cells)
    cells = pc.utf8_trim_whitespace(pc.replace_substring(cells, "\u2212", "-")).fill_null("")
    found = pc.extract_regex(cells, _DRESSING)
    parts = {field.name: pc.struct_field(found, field.name).fill_null("") for field in found.type}
    has = {name: pc.binary_length(part).to_numpy() > 0 for name, part in parts.items()}
    signs = pc.binary_join_element_wise(parts["first"], parts["second"], parts["last"], "")
    is_sound = (has["opening"] == has["closing"]) & (
        pc.binary_length(signs).to_numpy() + has["opening"] <= 1
    )
    factors = np.where(has["opening"] | flags(pc.equal(signs, "-")), -1, 1)
    factors = np.where(is_sound, factors / np.where(has["percent"], 100, 1), np.nan)
    digits = pc.replace_substring_regex(parts["digits"], _GAP, "")
    truths = pc.index_in(pc.ascii_lower(cells), pa.array(["false", "true"])).cast(pa.float64())

    def reading(mark: str, group: str) -> np.ndarray:
        fitting = pc.if_else(pc.match_substring_regex(digits, _FORMS[mark]), digits, None)
        dotted = pc.replace_substring(pc.replace_substring(fitting, group, ""), ",", ".")
        values = factors * dotted.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return np.where(np.isfinite(values), values, truths.to_numpy(zero_copy_only=False))

    return Readings(reading(".", ","), reading(",", "."))


def flags(mask: pa.Array) -> np.ndarray:
    return (mask.fill_null(False) if mask.null_count else mask).to_numpy(zero_copy_only=False)
