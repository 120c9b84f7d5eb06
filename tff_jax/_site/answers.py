"""A site's part of each sum by which the server learns of the data, in `tasks/questions.py`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tff_jax._site.holdings import Holdings, aligned, is_empty
from tff_jax.data._dataset import IGNORED, FederatedData, rows_of
from tff_jax.data._remote import Json
from tff_jax.data.readers import base
from tff_jax.data.tasks import inputs, labels, pooled, questions, sketches, spellings
from tff_jax.data.tasks.facts import Facts
from tff_jax.data.tasks.findings import Study
from tff_jax_proto.sites.wire import Refusal

Arrays = dict[str, Any]


def columns(holdings: Holdings, about: Json) -> Arrays:
    reading = about["reading"]
    (study, label, named, has_own_test), options = holdings.divided(reading)
    known, names = options.known, [x for x in study.train.features if x == label or x != named]
    are_distinct = len(set(map(base.key, names))) == len(names)
    keys = {name: base.key(name) if are_distinct else name for name in names}
    has_no_header = bool(known.order) and known.order == list(map(str, range(len(known.order))))
    said: dict[str, list[Any]] = {
        "column": [_column(study, name, keys[name], name == label) for name in names],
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
    items = {json.dumps([heading, x]): (0, 0) for heading, own in said.items() for x in own}
    return {"lists": _table(items, about)}


def _column(study: Study, name: str, key: str, is_label: bool) -> pooled.Column:
    facts, (dtype, shape) = study.facts, study.train.features[name]
    kind, is_text, is_plain = "float64", study.is_text(name), not (shape or is_label)
    if is_text or (is_empty(study.train, name) and is_empty(study.test, name)):
        kind = pooled.TEXT if is_text else pooled.EMPTY
    elif shape and dtype.kind in "iu" and not is_label:
        kind = "uint8" if dtype == np.uint8 else "int64"
    role = (_unlisted(study, name) if is_text else facts.role(name)) if is_plain else None
    doubt = facts.doubt(name) if is_plain and not is_text else None
    bits = facts.bits(name) if kind == "int64" else 0
    return pooled.Column(key, name, kind, shape, role, doubt, bits)


def _unlisted(study: Study, name: str, most: int = inputs.MAX_CATEGORIES) -> str | None:
    """Why a column's values must not leave: they would be its rows, and no categories."""
    rows = sum(study.facts.sizes)
    limit = min(most, max(rows // 2, min(rows - 1, 10), 3))
    is_many = len(study.facts.counts(name, limit=limit)) > limit
    role = (
        study.facts.role(name)
        if study.is_text(name) and not study.train.features[name][1]
        else None
    )
    return role or (inputs.TOO_MANY if is_many else None)


def _nature(study: Study, label: str) -> str | None:
    facts, shape = study.facts, study.train.features[label][1]
    if study.is_text(label):
        return _unlisted(study, label, labels.MAX_CLASSES) and pooled.UNLISTED
    if len(shape) == 1 and shape != (1,) and facts.is_one_hot(label):
        return pooled.ONE_HOT
    if facts.is_continuous(label):
        return pooled.CONTINUOUS
    is_many = _unlisted(study, label, labels.MAX_CLASSES)
    return (
        pooled.UNLISTED
        if is_many and labels.are_quantities(study, label, facts.counts(label))
        else None
    )


def values(holdings: Holdings, about: Json) -> Arrays:
    (study, label, _, _), _ = holdings.divided(about["reading"])
    facts = Facts(*(aligned(data, about["is_text"]) for data in (study.train, study.test)))
    items = {}
    for name in [*about["lists"], *about["declared"]]:
        own, declared = base.match(name, study.train.features), about["declared"].get(name)
        is_label = own is not None and own == label
        if own and declared is None and not _may_list(study, own, is_label):
            raise Refusal(f"It doesn't list the values of {name!r}, which are no categories.")
        for value, counts in _counted(facts, name, declared, is_label):
            items[json.dumps([name, value])] = counts
    numbers = about["numbers"]
    moments = [pair for name in numbers for pair in _moments(facts.train, name)]
    filled = [[_filled(data, name) for data in (facts.train, facts.test)] for name in numbers]
    return {
        "lists": _table(items, about),
        "moments": np.array(moments, np.int64).reshape(len(moments), 2, sketches.DIGITS),
        "filled_cells": np.array(filled, np.int64).reshape(len(numbers), 2),
        "rows": np.array([*study.facts.sizes, study.report.unlabelled], np.int64),
    }


def _may_list(study: Study, name: str, is_label: bool) -> bool:
    if is_label:
        return _nature(study, name) in (None, pooled.ONE_HOT)
    if study.is_text(name):
        return not _unlisted(study, name)
    return is_empty(study.train, name) and is_empty(study.test, name)


def _counted(
    facts: Facts, name: str, declared: Sequence[str] | None, is_label: bool
) -> Iterator[tuple[Any, list[int]]]:
    """Only labels and gaps are counted. `None` stands for any value that was not `declared`."""
    sets, places = (
        [facts.counts(name, "train"), facts.counts(name, "test")],
        spellings.Places(declared or ()),
    )
    for value in sets[0] + sets[1]:
        counts, is_gap = [own[value] for own in sets], value in spellings.GAPS and not is_label
        plain = value if isinstance(value, str) else int(value)
        if declared is None or is_gap:
            yield plain, counts if is_label or is_gap else [min(count, 1) for count in counts]
        elif places[str(plain)] < 0 and plain != IGNORED:
            yield None, [0, 0]


def _filled(data: FederatedData, name: str) -> int:
    values = rows_of(data).column(name)
    return int((~np.isnan(values).any(axis=tuple(range(1, values.ndim)))).sum())


def _moments(data: FederatedData, name: str) -> Iterator[list[list[int]]]:
    """For each of its numbers, the sum and that of the squares, with no digit lost to the mean."""
    table = rows_of(data).column(name).astype(np.float64)
    for column in table.reshape(len(table), math.prod(table.shape[1:])).T:
        given = column[~np.isnan(column)]
        if np.isinf(given).any():
            raise ValueError(f"The feature {name!r} has infinity. Correct those examples.")
        origin, count = Fraction(given[0] if len(given) else 0), len(given)
        rest = given - float(origin)
        first, second = Fraction(math.fsum(rest)), Fraction(math.fsum(rest * rest))
        sums = first + count * origin, second + 2 * origin * first + count * origin**2
        yield list(map(sketches.digits, sums))


def _table(items: Mapping[str, Sequence[int]], about: Json) -> np.ndarray:
    if about["size"] not in sketches.SIZES:
        raise Refusal("It makes no table of that size.")
    return sketches.table(items, about["size"])


def steepness(holdings: Holdings, about: Json) -> Arrays:
    data = holdings.part(about)
    count, width = int(data.sizes.sum()), math.prod(data.features["x"][1])
    products = np.zeros((width + 1, width + 1))
    for piece in rows_of(data).pieces("x"):
        x = np.column_stack([piece["x"].reshape(-1, width), np.ones(len(piece["x"]))])
        products += x.T @ x
    if width > questions.WIDEST_MOMENTS:
        products = np.linalg.eigvalsh(products)[-1:, None]
    batches = np.int64(count * math.ceil(count / about["size"]))
    return {"examples": np.int64(count), "batches": batches, "products": products}


def classes(holdings: Holdings, about: Json) -> Arrays:
    given = rows_of(holdings.part(about)).column("y").ravel()
    count = len(about["encoding"]["classes"])
    return {"examples": np.bincount(given[given != IGNORED], minlength=count).astype(np.int64)}
