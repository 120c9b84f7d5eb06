"""A site's part of each sum by which the server learns of the data, in `questions.py`.

The rules for what a site discloses are kept here, whatever program the answer then goes into.
"""

import collections
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tff_jax.data._dataset import IGNORED, FederatedData, only, rows_of
from tff_jax.data._remote import Json
from tff_jax.data.readers import base
from tff_jax.data.tasks.at_sites import questions, seals, sketches
from tff_jax.data.tasks.at_sites.holdings import SiteDataset, aligned, is_empty, people_in, persons
from tff_jax.data.tasks.at_sites.questions import Column, Marks
from tff_jax.data.tasks.columns import inputs, labels, people, roles, spellings
from tff_jax.data.tasks.findings import Study
from tff_jax_proto.sites import circles
from tff_jax_proto.sites.circles import Circle, Rules

Arrays = dict[str, np.ndarray]

MOST_CATEGORIES = 40  # Of an input whose categories nobody has declared.


def answer(holdings: SiteDataset, about: Json, circle: Circle) -> Arrays:
    """Integers that mean something only in the plain sum of all the sites' answers."""
    found = KINDS[about["kind"]](holdings, about, circle)
    return {name: circle.blinded(name, np.asarray(found[name], np.int64)) for name in sorted(found)}


def _columns(holdings: SiteDataset, about: Json, circle: Circle) -> Arrays:
    reading = about["reading"]
    (study, label, named, has_own_test), options, _ = holdings.divided(reading)
    known = options.known
    names = [name for name in study.train.features if name == label or name != named]
    are_distinct = len(set(map(base.key, names))) == len(names)
    keys = {name: base.key(name) if are_distinct else name for name in names}
    has_no_header = bool(known.order) and known.order == list(map(str, range(len(known.order))))
    said: dict[str, list[Any]] = {
        "column": [_column(study, name, keys[name], name == label, circle.rules) for name in names],
        "label": [[keys[label], _nature(study, label)] if label else [None, None]],
        "named": [x for x in [*reading["ignore"], *reading["text"]] if holdings.named([x])],
        "missing": list(map(str, options.missing)),
        # That would also name the columns which the site leaves unread.
        "order": [known.order] * (has_no_header or set(known.order) <= set(names)),
        "header": [False] * has_no_header,
        "colours": [known.has_colours] * (known.has_colours is not None),
        "table": [True] * study.is_table,
        "own_test": [True] * has_own_test,
    }
    items = {json.dumps([heading, x]).encode() for heading, own in said.items() for x in own}
    return {"lists": sketches.table(items, about["size"])}


def _column(study: Study, name: str, key: str, is_label: bool, rules: Rules) -> Column:
    facts = study.facts
    dtype, shape = study.train.features[name]
    is_text = study.is_text(name)
    is_plain = not (shape or is_label)
    kind = "float64"
    if is_empty(study.train, name) and is_empty(study.test, name):
        kind = questions.EMPTY
    elif is_text:
        kind = questions.TEXT
    elif shape and dtype.kind in "iu" and not is_label:
        kind = "uint8" if dtype == np.uint8 else "int64"
    role = _role(study, name, rules) if is_plain else None
    doubt = facts.doubt(name) if is_plain and not is_text else None
    bits = facts.bits(name) if kind == "int64" else 0
    return Column(key, name, kind, shape, role, doubt, bits)


def _role(study: Study, name: str, rules: Rules) -> str | None:
    """Why a column is no input, and its values don't leave."""
    if name == people.column_of(study.train):
        return roles.THE_PERSON
    if role := study.facts.role(name):
        return role
    if study.is_text(name):
        common = _common([study.train, study.test], name, rules)
        return inputs.TOO_MANY if len(common) > MOST_CATEGORIES else None
    return None


def _nature(study: Study, label: str) -> str | None:
    facts = study.facts
    shape = study.train.features[label][1]
    if study.is_text(label):
        return None
    if len(shape) == 1 and shape != (1,) and facts.is_one_hot(label):
        return questions.ONE_HOT
    if facts.is_continuous(label):
        return questions.CONTINUOUS
    return questions.QUANTITY if labels.are_quantities(study, label, facts.counts(label)) else None


def _people_by_value(
    sets: Sequence[FederatedData], name: str, form: Callable[[Any], Any] = lambda value: value
) -> collections.Counter[Any]:
    """How many people have each value of a column, or each `form` of one."""
    values = np.concatenate([rows_of(data).column(name) for data in sets])
    distinct, codes = spellings.coded(values, form)
    owners = np.repeat(persons(*sets), math.prod(values.shape[1:]))
    pairs = np.unique(owners * len(distinct) + codes)
    counts = np.bincount(pairs % max(len(distinct), 1), minlength=len(distinct))
    return collections.Counter(dict(zip(distinct, counts.tolist())))


def _common(sets: Sequence[FederatedData], name: str, rules: Rules, *form: Any) -> list[Any]:
    counts = _people_by_value(sets, name, *form)
    return [value for value, count in counts.items() if count >= rules.people]


def _texts(holdings: SiteDataset, about: Json, circle: Circle) -> Arrays:
    """Each value that enough people have here, sealed so that it takes a second site to open."""
    (study, label, _, _), _, _ = holdings.divided(about["reading"])
    sets = [study.train, study.test]
    items = []
    for name in about["lists"]:
        own = base.match(name, study.train.features)
        if own is None or (own != label and _role(study, own, circle.rules)):
            continue
        if study.is_text(own):
            # Sites may spell a text in different ways, and then it is found by its folded form.
            spelled = _common(sets, own, circle.rules)
            folded = _common(sets, own, circle.rules, spellings.folded)
            items += [[name, text, False] for text in spelled]
            items += [[name, text, True] for text in folded]
        elif own == label and _nature(study, own) is None:
            items += [[name, int(value), False] for value in _common(sets, own, circle.rules)]
    sealed = (part for item in items for part in seals.sealed(json.dumps(item), circle))
    return {"lists": sketches.table(sealed, about["size"])}


def _values(holdings: SiteDataset, about: Json, circle: Circle) -> Arrays:
    (study, *_), _, splits = holdings.divided(about["reading"])
    labelled = [aligned(data, about["is_text"]) for data in (study.train, study.test)]
    marks = [_marks(labelled, name, known, circle.rules) for name, known in about["known"]]
    train, test = labelled
    if about["classes"]:
        train, test = (only(data, labels.are_known(data, *about["classes"])) for data in labelled)
    everything = [data for data in (splits.train, splits.test) if data is not None]
    counts = {
        "training_rows": _rows([train]),
        "test_rows": _rows([test]),
        "rows_without_a_label": _rows(everything, without=labelled),
        "rows_with_a_rare_label": _rows(labelled, without=[train, test]),
    }
    found = {}
    for name, (rows, owners) in counts.items():
        conditions = questions.of_rows(name, owners, circle.rules)
        found[name] = circle.gated(name, np.array([rows]), conditions)
    moments = [_moments(train, name, circle) for name in about["numbers"]]
    found["moments"] = np.concatenate([np.zeros(0, np.int64), *moments])
    gaps = [_gaps(test, name, circle) for name in about["numbers"]]
    found["test_gaps"] = np.concatenate([np.zeros(0, np.int64), *gaps])
    found["marks"] = np.array(marks).reshape(len(marks), len(Marks._fields))
    return found


def _rows(sets: Sequence[FederatedData], without: Sequence[FederatedData] = ()) -> tuple[int, int]:
    """The rows of some sets, less those of their subsets; and the people who have those rows."""
    rows = sum(int(x.sizes.sum()) for x in sets) - sum(int(x.sizes.sum()) for x in without)
    if rows_of(sets[0]).people is None:
        return rows, rows
    owners = persons(*sets, *without)
    signs = np.where(np.arange(len(owners)) < sum(x.sizes.sum() for x in sets), 1, -1)
    return rows, int(np.count_nonzero(np.bincount(owners, signs)))


def _marks(sets: Sequence[FederatedData], name: str, known: list[Any], rules: Rules) -> Marks:
    places = spellings.Places(known)
    counts = _people_by_value(sets, name)
    usual = {*spellings.GAPS, IGNORED}
    others = [count for value, count in counts.items() if value not in usual and places[value] < 0]

    def is_mostly_others(data: FederatedData) -> bool:
        is_other = ~labels.are_known(data, name, [*known, *spellings.GAPS[:1]])
        return bool(
            2 * is_other.sum() > len(is_other) and people_in(only(data, is_other)) >= rules.people
        )

    return Marks(
        gaps=any(gap in counts for gap in spellings.GAPS),
        others=bool(others),
        common_others=max(others, default=0) >= rules.people,
        mostly_others=any(map(is_mostly_others, sets)),
    )


def _gaps(data: FederatedData, name: str, circle: Circle) -> np.ndarray:
    """Counts the empty cells of a column of numbers."""
    is_gap = np.isnan(_numbers(data, name)).any(axis=1)
    owners = np.unique(persons(data)[is_gap])
    conditions = circles.enough(len(owners), circle.rules, may_be_none=True)
    return circle.gated(f"gaps {name}", np.array([is_gap.sum()]), conditions)


def _moments(train: FederatedData, name: str, circle: Circle) -> np.ndarray:
    """Counts the filled cells, and sums the numbers and their squares."""
    table = _numbers(train, name)
    is_filled = ~np.isnan(table).any(axis=1)
    table = table[is_filled]
    if np.isinf(table).any():
        raise ValueError(f"The feature {name!r} has infinity. Correct those examples.")
    owners = persons(train)[is_filled]
    unusual = _unusual_people(table, owners, circle.rules)
    conditions = questions.of_a_mean(len(np.unique(owners)), unusual, circle.rules)
    digits = [digit for column in table.T for digit in _sums(column)]
    numbers = [len(table), *digits]
    return circle.gated(f"moments {name}", np.array(numbers, np.int64), conditions)


def _numbers(data: FederatedData, name: str) -> np.ndarray:
    """A row for each example."""
    values = rows_of(data).column(name).astype(np.float64)
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _unusual_people(table: np.ndarray, owners: np.ndarray, rules: Rules) -> int:
    """Those whose value is neither zero nor the one that most of the site has.

    Where everyone else has such a value, the mean would give theirs.
    """
    is_unusual = table.any(axis=1)
    if table.shape[1] == 1 and len(table):
        values, counts = np.unique(table, return_counts=True)
        is_usual = table[:, 0] == values[counts.argmax()]
        if len(np.unique(owners[is_usual])) >= rules.people:
            return len(np.unique(owners[~is_usual]))
    return len(np.unique(owners[is_unusual]))


def _sums(column: np.ndarray) -> Iterator[int]:
    """The digits of the sum and of that of the squares, with none lost to the mean."""
    origin = Fraction(column[0] if len(column) else 0)
    rest = column - float(origin)
    first = Fraction(math.fsum(rest))
    second = Fraction(math.fsum(rest * rest))
    yield from sketches.digits(first + len(column) * origin)
    yield from sketches.digits(second + 2 * origin * first + len(column) * origin**2)


def _steepness(holdings: SiteDataset, about: Json, circle: Circle) -> Arrays:
    data = holdings.part(about)
    examples, batches, curvature = questions.own_steepness(data, about["size"])
    numbers = np.array([examples, batches, *sketches.digits(Fraction(curvature))])
    conditions = circles.enough(people_in(data), circle.rules)
    return {"steepness": circle.gated("steepness", numbers, conditions)}


def _classes(holdings: SiteDataset, about: Json, circle: Circle) -> Arrays:
    data = holdings.part(about)
    count = len(about["encoding"]["classes"])
    given = rows_of(data).column("y").ravel()
    owners = _people_by_value([data], "y")
    conditions = circles.enough(np.array([owners[n] for n in range(count)]), circle.rules, True)
    examples = np.bincount(given[given != IGNORED], minlength=count)
    return {"examples": circle.gated("classes", examples, conditions)}


KINDS: dict[str, Callable[[SiteDataset, Json, Circle], Arrays]] = {
    "columns": _columns,
    "texts": _texts,
    "values": _values,
    "steepness": _steepness,
    "classes": _classes,
}


def described(about: Json) -> str:
    """What the answer to a question about the columns holds, for a site's operator."""
    if about["kind"] == "columns":
        return "the names and kinds of the columns, and what marks a missing value"
    if about["kind"] == "texts":
        return (
            f"the values in {listed(about['lists'])} that enough people have here, sealed so that "
            "the server can read one only if another site sends it too"
        )
    parts = ["the number of rows"]
    if about["numbers"]:
        parts.append(f"the sum, the sum of squares and the gaps in {listed(about['numbers'])}")
    if about["known"]:
        names = listed(name for name, _ in about["known"])
        parts.append(f"whether {names} have gaps, or values that the server doesn't list")
    return "; ".join(parts)


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "no column"
