"""The facts about all sites' examples, from two sums: of their columns, and of their values."""

import collections
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tff_jax.data._remote import Json, Remote
from tff_jax.data.tasks import questions, sketches
from tff_jax.data.tasks.census import Counts, Moments
from tff_jax.data.tasks.facts import Facts, Part
from tff_jax.data.tasks.findings import Study
from tff_jax.data.tasks.sketches import Found

TEXT, EMPTY = "text", "empty"  # Any other kind of column is a dtype.
ONE_HOT, CONTINUOUS, UNLISTED = "one-hot", "continuous", "unlisted"  # What a label may be.


class Column(NamedTuple):
    """As a site describes it."""

    key: str  # Its name, without what may differ between two files.
    name: str
    kind: str
    shape: Sequence[int]
    role: str | None  # Why it is no input.
    doubt: str | None
    bits: int


class Pooled(Facts):
    def __init__(self, sites: Sequence[str], reading: Json) -> None:
        answer = questions.ask_for_lists(sites, {"kind": "columns", "reading": reading}, {}, False)
        self.sites, self._reading = answer.sites, reading
        # What the sites said under each heading, with how many said it.
        self.said = collections.defaultdict[str, list[tuple[Any, int]]](list)
        for (heading, item), found in answer.items:
            self.said[heading].append((item, found.holders))
        alike = collections.defaultdict[str, list[tuple[Column, int]]](list)
        for item, holders in self.said["column"]:
            alike[item[0]].append((Column(*item), holders))
        self._names = {key: _usual_name(own) for key, own in alike.items()}
        self._columns = {self._names[key]: [x for x, _ in own] for key, own in alike.items()}
        self.lacking = {
            self._names[key]: len(self.sites) - sum(holders for _, holders in own)
            for key, own in alike.items()
        }
        self._conflicts: dict[str, str] = {}
        features = {name: self._form(name) for name in self._columns}
        super().__init__(*[Remote(self.sites, features, {})] * 2)

    def _form(self, name: str) -> tuple[np.dtype, tuple[int, ...]]:
        forms = sorted({(x.kind, tuple(x.shape)) for x in self._columns[name] if x.kind != EMPTY})
        if len(forms) > 1:
            shown = [
                f"{kind}{list(shape) or ''}".replace("float64", "numbers") for kind, shape in forms
            ]
            self._conflicts[name] = (
                f"The column {name!r} is {shown[0]} at one site and {shown[1]} at another. Make "
                "them alike, or name it in --text-column or --ignore-column."
            )
        kind, shape = forms[-1] if forms else ("float64", ())
        return np.dtype(object if kind == TEXT else kind), shape

    def label(self) -> str | None:
        names = sorted({key and self._names[key] for (key, _), _ in self.said["label"]}, key=str)
        if len(names) > 1:
            raise ValueError(
                f"The sites' labels are in different columns: {' and '.join(map(repr, names))}. "
                "Give all the same one with --label-column."
            )
        return names[0]

    def measure(self, study: Study, inputs: Sequence[str], label: str | None) -> None:
        """Asks for all that the methods below may need."""
        names, features = [*inputs, *filter(None, [label])], self.train.features
        for name in names:
            if name in self._conflicts:
                raise ValueError(self._conflicts[name])
            if self.lacking[name] and features[name][1]:
                raise ValueError(f"{self.lacking[name]} of the sites have no array {name!r}.")
        self._declared = {
            n: list(map(str, study.categories[n])) for n in names if n in study.categories
        }
        is_regression = study.wishes.regression or label in study.ranges
        lists = [name for name in inputs if study.is_text(name)]
        if label and not is_regression and self._has_classes(study, label):
            lists.append(label)
        self._numbers = [
            name
            for name in names
            if not (study.is_text(name) or name in study.ranges)
            and (name == label or not features[name][1])
        ]
        about = {
            "kind": "values",
            "reading": self._reading,
            "is_text": {name: study.is_text(name) for name in [*self._numbers, *lists]},
            "numbers": self._numbers,
            "lists": [name for name in lists if name not in self._declared],
            "declared": {name: self._declared[name] for name in lists if name in self._declared},
        }
        count = sum(math.prod(features[name][1]) for name in self._numbers)
        types = {"moments": (np.int64, (count, 2, sketches.DIGITS)), "rows": (np.int64, [3])}
        types["filled_cells"] = np.int64, (len(self._numbers), 2)
        self._totals, items, _ = questions.ask_for_lists(self.sites, about, types, True)
        self._values = collections.defaultdict[str, dict[Any, Found]](dict)
        for (name, value), found in items:
            if value is None:
                raise ValueError(
                    f"At {found.holders} of the sites, the column {name!r} has a value that is "
                    "none of its categories. Add it to those."
                )
            self._values[name][value] = found
        study.report.sizes, study.report.unlabelled = self.sizes, int(self._totals["rows"][2])

    def _has_classes(self, study: Study, label: str) -> bool:
        if UNLISTED in self._natures and label not in self._declared:
            problem = f"A site has so many different labels in {label!r} that it won't list them"
            if study.is_text(label):
                raise ValueError(f"{problem}. List them in --categories, or choose another column.")
            if CONTINUOUS not in self._natures:
                study.note(
                    f"{problem}, so this is a regression. Say so with --regression; or for "
                    "classes, list them in --categories."
                )
        return not (self.is_one_hot(label) or self.is_continuous(label))

    @property
    def _natures(self) -> set[str]:
        return {nature for (_, nature), _ in self.said["label"]}

    @property
    def sizes(self) -> tuple[int, int]:
        return int(self._totals["rows"][0]), int(self._totals["rows"][1])

    def role(self, name: str) -> str | None:
        return min(filter(None, (x.role for x in self._columns[name])), default=None)

    def doubt(self, name: str) -> str | None:
        return min(filter(None, (x.doubt for x in self._columns[name])), default=None)

    def _filled(self, name: str) -> list[int]:
        """In both sets. A column with a range isn't asked about."""
        if name not in self._numbers:
            return list(self.sizes)
        return self._totals["filled_cells"][self._numbers.index(name)].tolist()

    def _exact(self, name: str) -> list[tuple[Fraction, Fraction]]:
        """The mean and the variance of each of its numbers."""
        widths = [math.prod(self.train.features[each][1]) for each in self._numbers]
        place, count = self._numbers.index(name), max(self._filled(name)[0], 1)
        own = self._totals["moments"][sum(widths[:place]) :][: widths[place]]
        means = [[sketches.number(digits) / count for digits in pair] for pair in own]
        return [(first, max(second - first**2, Fraction())) for first, second in means]

    def moments(self, names: Sequence[str], in_turn: bool) -> tuple[list[Moments], list[int]]:
        exact = (self._exact(name)[0] if name in self._numbers else (0, 0) for name in names)
        found = [Moments(float(mean), math.sqrt(variance)) for mean, variance in exact]
        return found, [self.sizes[0] - self._filled(name)[0] for name in names]

    def test_gaps(self, names: Sequence[str]) -> list[int]:
        return [self.sizes[1] - self._filled(name)[1] for name in names]

    def spread(self, name: str) -> tuple[np.ndarray, float]:
        means, variances = zip(*self._exact(name))
        mean = np.array(means, float).reshape(self.train.features[name][1])
        return mean, math.sqrt(sum(variances) / len(variances))

    def bits(self, name: str) -> int:
        return max(x.bits for x in self._columns[name])

    def counts(self, name: str, part: Part = "both", limit: float = math.inf) -> Counts:
        """Of an input's categories, they say only how many sites have each."""
        sets, found = {"train": [0], "test": [1], "both": [0, 1]}[part], self._values[name]
        return +Counts({x: sum(own.counts[each] for each in sets) for x, own in found.items()})

    def is_one_hot(self, name: str) -> bool:
        return self._natures == {ONE_HOT}

    def is_continuous(self, name: str) -> bool:
        return CONTINUOUS in self._natures or (
            UNLISTED in self._natures and name not in self._declared
        )


def _usual_name(columns: list[tuple[Column, int]]) -> str:
    counts = collections.Counter[str]()
    for column, holders in columns:
        counts[column.name] += holders
    return max(sorted(counts), key=counts.__getitem__)
