"""Which texts are one value, spelled in different ways."""

import collections
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

GAPS = ("", "NA", "na", "<NA>", "?")  # How a text is left out.


def folded(text: str) -> str:
    """Without its case or a final full stop."""
    return unicodedata.normalize("NFKC", text).casefold().strip().rstrip(" .") or text


def alike(values: Iterable[Any]) -> list[list[str]]:
    """Each group of several texts that fold to the same."""
    groups = collections.defaultdict(list)
    for value in values:
        if isinstance(value, str):
            groups[folded(value)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def texts(values: np.ndarray) -> list[str]:
    return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in values.flat]


def coded(
    values: np.ndarray, form: Callable[[Any], Any] = lambda value: value
) -> tuple[list[Any], np.ndarray]:
    """The different `form`s that the values have, and each value's place among those."""
    if values.dtype == object:
        distinct: dict[Any, int] = {}
        codes = np.array([distinct.setdefault(x, len(distinct)) for x in values.flat], np.int64)
        found = texts(np.array(list(distinct), object))
    else:
        numbers, codes = np.unique(values.ravel(), return_inverse=True)
        found = numbers.tolist()
    forms: dict[Any, int] = {}
    places = np.array([forms.setdefault(form(x), len(forms)) for x in found], np.int64)
    return list(forms), places[codes]


class Places(dict[Any, int]):
    """Of values in a list. Another spelling finds its value if only one fits, and else -1."""

    def __init__(self, known: Sequence[Any]) -> None:
        super().__init__({value: place for place, value in enumerate(known)})
        unsure = {value for group in alike(known) for value in group}
        self._folded = {
            folded(x): at for x, at in self.items() if isinstance(x, str) and x not in unsure
        }
        self._gap = next((self[gap] for gap in GAPS if gap in self), -1)

    def __missing__(self, value: Any) -> int:
        self[value] = self._gap if value in GAPS else -1
        if isinstance(value, str) and self[value] < 0:
            self[value] = self._folded.get(folded(value), -1)
        return self[value]

    def of(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == object:
            return np.array([self[text] for text in texts(values)], np.int32).reshape(values.shape)
        distinct, codes = np.unique(values, return_inverse=True)
        return np.array([self[x] for x in distinct.tolist()], np.int32)[codes].reshape(values.shape)
