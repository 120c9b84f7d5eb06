"""Decides what a task's labels are: classes, or a quantity."""

import math
from typing import Any

import numpy as np

from tff_jax.data import _quantities
from tff_jax.data._dataset import IGNORED, FederatedData, only
from tff_jax.data.readers import base
from tff_jax.data.tasks import findings
from tff_jax.data.tasks.columns import census, spellings
from tff_jax.data.tasks.columns.facts import ColumnStatistics
from tff_jax.data.tasks.encoding import Encoding, Entry
from tff_jax.data.tasks.findings import Study

MAX_CLASSES = 100_000

_CLASS_NAMES = ["label", "labels", "class", "character", "category"]
_FEW_LETTERS = 12  # More are an alphabet, whose capitals are classes of their own.


def gaps(data: FederatedData, name: str, declared: Any = ()) -> list[str]:
    """The texts that are no label. A question mark may be the character that comes next."""
    is_text = data.features[name][0] == object
    kept = [
        *map(str, declared),
        *["?"] * (is_text and _are_characters(ColumnStatistics(data, data), name)),
    ]
    return [gap for gap in spellings.GAPS if gap not in kept]


def labelled(data: FederatedData, name: str, gaps: list[str]) -> FederatedData:
    """Without the examples that have no label."""

    def has_none(values: np.ndarray) -> np.ndarray:
        is_gap = np.isin(values, gaps) if values.dtype == object else np.isnan(values)
        return is_gap.any(axis=tuple(range(1, values.ndim)))

    return only(data, ~np.concatenate(list(map(has_none, census.values(name, data)))))


def are_known(data: FederatedData, name: str, classes: list[Any]) -> np.ndarray:
    """For each example, whether all its labels are among the classes, or don't count."""
    places = spellings.Places([*classes, IGNORED])
    found = np.concatenate([places.of(values) for values in census.values(name, data)])
    return np.asarray((found >= 0).all(axis=tuple(range(1, found.ndim))))


def without_rare(data: FederatedData, encoding: Encoding) -> FederatedData:
    """Without the examples whose label the sites have withheld, so that it is no class."""
    if not (encoding.label and encoding.classes) or encoding.label.get("one_hot"):
        return data
    return only(data, are_known(data, encoding.label["column"], encoding.classes))


def are_withheld(train: FederatedData, test: FederatedData, name: str) -> bool:
    """Hugging Face writes -1 for each label of a test set that is kept secret."""
    if name not in test.features or not test.sizes.any():
        return True
    is_all = all((values == -1).all() for values in census.values(name, test))
    return is_all and not any((values == -1).any() for values in census.values(name, train))


def learn(study: Study, name: str, is_apart: bool) -> tuple[Entry, list[Any] | None]:
    """The label's entry, and the classes if it has any."""
    (dtype, shape), facts = study.train.features[name], study.facts
    is_text, regression = dtype == object, study.wishes.regression or name in study.ranges
    if is_text and regression:
        raise ValueError(f"Regression needs numbers, but the column {name!r} is text.")
    may_be_one_hot = len(shape) == 1 and shape != (1,) and not (is_text or regression)
    if may_be_one_hot and facts.is_one_hot(name):
        return {"column": name, "one_hot": True}, list(range(shape[0]))
    if regression or (not is_text and facts.is_continuous(name)):
        return _target(study, name), None
    counts = facts.counts(name, limit=MAX_CLASSES)
    if not study.is_old and [x for x in counts if not is_text and x < 0] == [IGNORED]:
        del counts[IGNORED]
    if not is_text and are_quantities(study, name, counts):
        note_quantity(study, name)
        return _target(study, name), None
    classes = _classes(study, name, counts, is_apart)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(
            f"A classifier needs from 2 to {MAX_CLASSES:,} different labels in {name!r}. Choose "
            "another label column, or ask for regression."
        )
    return {"column": name}, classes if is_text else list(map(int, classes))


def note_quantity(study: Study, name: str) -> None:
    study.note(
        f"The label {name!r} is whole numbers that look like a quantity, so this is a regression. "
        "Say so with --regression; or for classes, name it in --text-column."
    )


def are_quantities(study: Study, name: str, counts: census.Counts) -> bool:
    if study.is_old or name in study.categories or math.prod(study.train.features[name][1]) > 1:
        return False
    values = np.array(sorted(counts), float)
    often = np.array([counts[value] for value in sorted(counts)])
    # Images and texts have many classes, of which some are rare.
    has_arrays = any(shape for own, (_, shape) in study.train.features.items() if own != name)
    if base.guess(_CLASS_NAMES, [name]):
        return (
            _quantities.are_quantities(values, often) and bool(often.mean() < 2) and not has_arrays
        )
    is_numbered = len(values) > 0 and values[0] in (0, 1) and len(values) >= 0.9 * values[-1]
    return _quantities.are_quantities(values, often) and not (has_arrays and is_numbered)


def _target(study: Study, name: str) -> Entry:
    """Labels keep their units. The built-in models work in those of this mean and scale."""
    entry = {"column": name}
    if name in study.ranges:
        return entry | findings.scaling(*study.ranges.pop(name))
    if study.is_old or not study.wishes.standardize:
        return entry
    study.leaks.append(findings.STANDARDIZED)
    # Several targets share one scale, so that the loss weighs them as their own units do.
    mean, deviation = study.facts.spread(name)
    moments = census.Moments(np.abs(mean).max(), deviation)
    mean = mean.item() if np.size(mean) == 1 else mean.tolist()
    return entry | {"mean": mean, "scale": moments.scale}


def _are_characters(facts: ColumnStatistics, name: str) -> bool:
    found, features = facts.counts(name, "train", _FEW_LETTERS), facts.train.features
    is_of_text = [form for own, form in features.items() if own != name] == [(object, ())]
    return all(len(x) <= 1 for x in found) and (is_of_text or len(found) > _FEW_LETTERS)


def _classes(study: Study, name: str, counts: census.Counts, is_apart: bool) -> list[Any]:
    if (declared := study.declared(name, counts)) is not None:
        return declared
    if study.is_old or len(counts) > MAX_CLASSES:
        return sorted(counts)
    trained, classes = study.facts.counts(name, "train"), set(counts)
    groups = spellings.alike(sorted(counts))
    for group in groups if groups and not _are_characters(study.facts, name) else ():
        usual = max(group, key=lambda value: trained[value])
        classes -= set(group) - {usual}
        study.note(
            f"In {name!r}, {' and '.join(map(repr, group))} count as the one label {usual!r}. To "
            "keep them apart, list the labels in --categories."
        )
    if is_apart:
        _check_test_labels(study, name, trained)
    return sorted(classes)


def _check_test_labels(study: Study, name: str, trained: census.Counts) -> None:
    """Many new labels in place of some of the old ones are the old ones, spelled another way."""
    tested = study.facts.counts(name, "test")
    forms = [
        {spellings.folded(str(x)): x for x in each if x != IGNORED} for each in (trained, tested)
    ]
    new = [value for form, value in forms[1].items() if form not in forms[0]]
    absent = [value for form, value in forms[0].items() if form not in forms[1]]
    if not new:
        return
    shown = [", ".join(repr(_plain(x)) for x in sorted(each)[:5]) for each in (new, absent)]
    problem = f"The test set has labels in {name!r} that the training set doesn't: {shown[0]}"
    if absent and sum(tested[value] for value in new) >= max(tested.total() / 10, 2):
        raise ValueError(
            f"{problem}; and it lacks {shown[1]}. Spell them alike in both, or if they are "
            "different classes, list them all in --categories."
        )
    study.note(f"{problem}.")


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) else value
