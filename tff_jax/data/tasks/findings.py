"""What the caller of `load` asked for, and what was found on the way to an encoding."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tff_jax.data._splits import VERSION
from tff_jax.data.readers import base
from tff_jax.data.readers.base import Column, Known
from tff_jax.data.tasks.columns.facts import ColumnStatistics
from tff_jax.data.tasks.columns.spellings import Places
from tff_jax.data.tasks.processors import Processor

SOME = -1  # In a report, a count that isn't 0 and that the sites don't give.
STANDARDIZED = (
    "the exact means and deviations that standardized this data. Give public bounds with --range "
    "or ranges=, and pass --no-standardize or standardize=False"
)


class TaskOptions(NamedTuple):
    """Arguments of `load`, and of the command."""

    test_fraction: float = 0.2
    standardize: bool = True
    regression: bool = False
    seed: int = 0
    weight_column: Column | None = None
    categories: Mapping[Any, Sequence[str | int]] | None = None
    ranges: Mapping[Any, Sequence[float]] | None = None
    needs_label: bool = True
    version: int = VERSION
    processor: Processor | None = None  # A pretrained model's.
    max_length: int | None = None  # In its tokens.
    min_people: int | None = None  # With it, a simulation goes by the rules of sites.


class Holdout(NamedTuple):
    """How a test set was drawn from the examples of a source."""

    seed: int
    fraction: float
    source: str | None = None  # A digest of those examples, unless real sites have them.


@dataclasses.dataclass
class Report:
    """For the user to check. Its counts of the data are never stored."""

    client: str | None = None
    test: str = ""  # Where the test set came from.
    holdout: Holdout | None = None  # Unless the source has a test set of its own.
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # Why, by column.
    filled: dict[str, int] = dataclasses.field(default_factory=dict)  # Cells, by column.
    unlabelled: int = 0  # Rows.
    rare: int = 0  # Rows whose label the sites withhold.
    fewest: int = 0  # A smaller count is shown as "some", as `SOME` is.
    person: str | None = None  # The column that says whose each row is.
    sizes: tuple[int, int] | None = None  # Of the training and the test set, if sites have them.


class Study:
    """What the choice of the labels and that of the inputs both work with."""

    def __init__(
        self, facts: ColumnStatistics, wishes: TaskOptions, known: Known, report: Report
    ) -> None:
        self.facts, self.wishes, self.report = facts, wishes, report
        self.train, self.test = facts.train, facts.test
        self.note, self.leaks = known.note, list[str]()
        self.is_old, self.is_table = wishes.version == 1, bool(known.features)

        def by_column(given: Mapping[Any, Any] | None) -> dict[str, Any]:
            names = self.train.features
            return {base.find(known.named(n), names): x for n, x in (given or {}).items()}

        # Each is taken out when it is used.
        self.categories = by_column(wishes.categories)
        self.ranges = {name: _checked(name, x) for name, x in by_column(wishes.ranges).items()}

    def is_text(self, name: str) -> bool:
        return self.train.features[name][0] == object

    def listed(self, name: str) -> list[Any] | None:
        """The values that the caller listed for a column."""
        given = self.categories.get(name)
        if given is None:
            return None
        is_text = self.is_text(name)
        if isinstance(given, str) or not (
            is_text or all(str(x).lstrip("-").isdigit() for x in given)
        ):
            kind = "texts" if is_text else "whole numbers"
            raise ValueError(f"The categories of {name!r} must be a list of {kind}, got {given!r}.")
        return sorted({str(x) if is_text else int(x) for x in given})

    def declared(self, name: str, found: Iterable[Any]) -> list[Any] | None:
        """Takes a column's list, which must cover the values `found`. Without one, those count."""
        declared = self.listed(name)
        if declared is None:
            self.leaks.append(
                f"the values of {name!r}, which were found in the data. List them with "
                f"--categories '{name}=A,B' or categories="
            )
            return None
        del self.categories[name]
        places = Places(declared)
        if others := [value for value in found if places[value] < 0]:
            raise ValueError(
                f"The column {name!r} has {min(others)!r}. Add it to the column's categories."
            )
        return declared

    def check_all_used(self) -> None:
        for name in self.categories:
            raise ValueError(
                f"Categories are for text or for class labels, and {name!r} is neither."
            )
        for name in self.ranges:
            raise ValueError(
                f"A range is for an input or a target of numbers, and {name!r} is neither."
            )


def _checked(name: str, given: Any) -> list[float]:
    try:
        low, high = map(float, () if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = 0.0
    if not -1e38 <= low < high <= 1e38:
        raise ValueError(f"The range of {name!r} must be a low and a higher number, got {given!r}.")
    return [low, high]


def scaling(low: float, high: float) -> dict[str, float]:
    """What takes a range to that from -1 to 1."""
    return {"mean": (low + high) / 2, "scale": (high - low) / 2}
