"""The facts about all sites' examples, from three sums: of their columns, texts and values."""

import collections
import json
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tff_jax.data._dataset import IGNORED
from tff_jax.data._remote import Json, Remote
from tff_jax.data.tasks.at_sites import questions, seals, sketches
from tff_jax.data.tasks.at_sites.questions import (
    CONTINUOUS,
    EMPTY,
    ONE_HOT,
    QUANTITY,
    TEXT,
    Column,
    Marks,
)
from tff_jax.data.tasks.columns import labels, spellings
from tff_jax.data.tasks.columns.census import Counts, Moments
from tff_jax.data.tasks.columns.facts import ColumnStatistics, Part
from tff_jax.data.tasks.findings import Study
from tff_jax_proto.sites import circles


class _Numbers(NamedTuple):
    """The totals of a column of numbers."""

    filled: int  # Cells of the training set.
    test_gaps: int | None  # `None` if there are some, and the sites withhold how many.
    sums: np.ndarray  # For each of a cell's numbers, the digits of their sum and their squares'.


class FederatedStatistics(ColumnStatistics):
    def __init__(self, panel: questions.Panel, reading: Json) -> None:
        self.panel = panel
        self._reading = reading
        items = panel.ask_for_lists({"kind": "columns", "reading": reading})
        # What the sites said under each heading, with how many said it.
        self.said = collections.defaultdict[str, list[tuple[Any, int]]](list)
        for text in sorted(items):
            heading, item = json.loads(text)
            self.said[heading].append((item, items[text]))
        alike = collections.defaultdict[str, list[tuple[Column, int]]](list)
        for item, holders in self.said["column"]:
            alike[item[0]].append((Column(*item), holders))
        self._names = {key: _usual_name(own) for key, own in alike.items()}
        self._columns = {self._names[key]: [x for x, _ in own] for key, own in alike.items()}
        self.lacking = {
            self._names[key]: len(panel.sites) - sum(holders for _, holders in own)
            for key, own in alike.items()
        }
        self._conflicts: dict[str, str] = {}
        self._found: dict[str, list[Any]] = {}  # The texts and the labels that are not rare.
        self._numbers: dict[str, _Numbers] = {}
        self._is_quantity = False
        self.marks: dict[str, Marks] = {}
        self.withheld: list[str] = []  # The columns of which the sites give no mean or no text.
        self.rows: dict[str, int | None] = {}  # `None` where the sites withhold the count.
        features = {name: self._form(name) for name in self._columns}
        super().__init__(*[Remote(panel.sites, features, {})] * 2)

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
        features = self.train.features
        for name in [*inputs, *filter(None, [label])]:
            if name in self._conflicts:
                raise ValueError(self._conflicts[name])
            if self.lacking[name] and features[name][1]:
                raise ValueError(f"{self.lacking[name]} of the sites have no array {name!r}.")
        lists = [name for name in inputs if study.is_text(name)]
        numbers = [name for name in inputs if not (study.is_text(name) or features[name][1])]
        self._is_quantity = QUANTITY in self._natures and label not in study.categories
        if label and self._may_have_classes(study, label):
            lists.append(label)
        self._ask_for_texts([name for name in lists if name not in study.categories], label)
        if label in lists and not study.is_text(str(label)):
            self._is_quantity = labels.are_quantities(study, str(label), self.counts(str(label)))
            lists = lists[:-1] if self._is_quantity else lists
        if label and label not in lists and not (study.is_text(label) or self.is_one_hot(label)):
            numbers.append(label)
        known = {name: study.listed(name) or self._found.get(name, []) for name in lists}
        numbers = [name for name in numbers if name not in study.ranges]
        self._ask_for_values(study, numbers, known, label)
        self.withheld += [name for name, own in known.items() if not own]

    def _may_have_classes(self, study: Study, label: str) -> bool:
        if study.wishes.regression or label in study.ranges:
            return False
        return not (self.is_one_hot(label) or self.is_continuous(label))

    def _ask_for_texts(self, names: list[str], label: str | None) -> None:
        if not names:
            return
        about = {"kind": "texts", "reading": self._reading, "lists": names}
        items = list(map(json.loads, seals.opened(self.panel.ask_for_lists(about))))
        for name in names:
            spelled = {value for own, value, is_folded in items if own == name and not is_folded}
            folded = {value for own, value, is_folded in items if own == name and is_folded}
            folded -= {
                spellings.folded(x) for x in [*spelled, *spellings.GAPS] if isinstance(x, str)
            }
            no_values = {IGNORED} if name == label else set(spellings.GAPS)
            self._found[name] = sorted((spelled | folded) - no_values)

    def _ask_for_values(
        self, study: Study, numbers: list[str], known: dict[str, list[Any]], label: str | None
    ) -> None:
        rules = self.panel.rules
        gate = circles.gate_size(questions.of_a_mean(0, 0, rules))
        widths = [math.prod(self.train.features[name][1]) for name in numbers]
        counts = [1 + width * 2 * sketches.DIGITS for width in widths]
        shapes = {
            name: [circles.gate_size(questions.of_rows(name, 0, rules)) + 1]
            for name in questions.ROWS
        }
        shapes["moments"] = [gate * len(counts) + sum(counts)]
        gaps_size = circles.gate_size(circles.enough(0, rules, may_be_none=True)) + 1
        shapes["test_gaps"] = [len(numbers) * gaps_size]
        shapes["marks"] = [len(known), len(Marks._fields)]
        about = {
            "kind": "values",
            "reading": self._reading,
            "is_text": {name: study.is_text(name) for name in [*numbers, *known]},
            "numbers": numbers,
            "known": list(known.items()),
            "classes": [label, known[label]] if label in known else None,
        }
        totals = self.panel.ask(about, shapes)
        self.marks = {name: Marks(*own) for name, own in zip(known, totals["marks"].tolist())}
        for name in questions.ROWS:
            rows = circles.opened(totals[name], 1)
            self.rows[name] = None if rows is None else int(rows[0])
        ends = np.cumsum([gate + count for count in counts], dtype=int)
        moments = np.split(totals["moments"], ends)
        gated_gaps = totals["test_gaps"].reshape(len(numbers), gaps_size)
        for name, count, total, gated in zip(numbers, counts, moments, gated_gaps):
            own = circles.opened(total, count)
            if own is None:
                self.withheld.append(name)
                continue
            gaps = circles.opened(gated, 1)
            self._numbers[name] = _Numbers(
                filled=int(own[0]),
                test_gaps=None if gaps is None else int(gaps[0]),
                sums=own[1:].reshape(-1, 2, sketches.DIGITS),
            )

    @property
    def _natures(self) -> set[str]:
        return {nature for (_, nature), _ in self.said["label"]}

    @property
    def is_quantity(self) -> bool:
        """Whether the labels are whole numbers that look like no classes."""
        return self._is_quantity and CONTINUOUS not in self._natures

    @property
    def sizes(self) -> tuple[int, int]:
        return self.rows["training_rows"] or 0, self.rows["test_rows"] or 0

    def role(self, name: str) -> str | None:
        return max(filter(None, (x.role for x in self._columns[name])), default=None)

    def doubt(self, name: str) -> str | None:
        return min(filter(None, (x.doubt for x in self._columns[name])), default=None)

    def _exact(self, name: str) -> list[tuple[Fraction, Fraction]]:
        """The mean and the variance of each of its numbers."""
        filled, _, sums = self._numbers[name]
        means = [[sketches.number(digits) / filled for digits in pair] for pair in sums]
        return [(first, max(second - first**2, Fraction())) for first, second in means]

    def moments(self, names: Sequence[str], in_turn: bool) -> tuple[list[Moments], list[int]]:
        """A column with a range isn't asked about."""
        exact = (self._exact(name)[0] if name in self._numbers else (0, 0) for name in names)
        found = [Moments(float(mean), math.sqrt(variance)) for mean, variance in exact]
        gaps = {name: self.sizes[0] - own.filled for name, own in self._numbers.items()}
        return found, [gaps.get(name, 0) for name in names]

    def test_gaps(self, names: Sequence[str]) -> Sequence[int | None]:
        return [self._numbers[name].test_gaps if name in self._numbers else 0 for name in names]

    def spread(self, name: str) -> tuple[np.ndarray, float]:
        means, variances = zip(*self._exact(name))
        mean = np.array(means, float).reshape(self.train.features[name][1])
        return mean, math.sqrt(sum(variances) / len(variances))

    def bits(self, name: str) -> int:
        return max(x.bits for x in self._columns[name])

    def counts(self, name: str, part: Part = "both", limit: float = math.inf) -> Counts:
        """The sites count no value, so these are the fewest rows that each can have."""
        counts = Counts(dict.fromkeys(self._found.get(name, ()), self.panel.rules.people))
        if name in self.marks and self.marks[name].gaps and name != self.label():
            counts[""] = 1
        return counts

    def is_one_hot(self, name: str) -> bool:
        return self._natures == {ONE_HOT}

    def is_continuous(self, name: str) -> bool:
        return CONTINUOUS in self._natures or self._is_quantity


def _usual_name(columns: list[tuple[Column, int]]) -> str:
    counts = collections.Counter[str]()
    for column, holders in columns:
        counts[column.name] += holders
    return max(sorted(counts), key=counts.__getitem__)
