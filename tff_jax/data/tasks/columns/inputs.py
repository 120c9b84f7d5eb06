"""Decides which columns are a task's inputs, and how each is encoded."""

import math
import re

import numpy as np

from tff_jax.data.tasks import findings
from tff_jax.data.tasks.columns import census, spellings
from tff_jax.data.tasks.columns.spellings import Places
from tff_jax.data.tasks.encoding import Entry
from tff_jax.data.tasks.findings import Study

MAX_CATEGORIES = 1000  # In a column of text that is an input.
MAX_CHARACTERS = 4096  # In a text that is the input.
TOO_MANY = "too many different texts"

_IMAGE_NAME = re.compile("image|img|pixel|picture", re.IGNORECASE)
_MEASURE = re.compile(r"-?\d[\d.,]* ?[^\d\s]{1,12}")
_FEW = 10
_SMALLEST_SIDE = 16  # Of an image that is stored flat, under another name.


def names(study: Study, taken: list[str | None]) -> list[str]:
    """The one array of numbers, such as an image, if there is just one; else all other columns."""
    others = {name: form for name, form in study.train.features.items() if name not in taken}
    arrays = [name for name, (dtype, shape) in others.items() if dtype != object and shape]
    if not others:
        raise ValueError(f"It has no column but its labels, {taken[0]!r}.")
    # A LEAF file's text is `x`. In a table, that name means nothing.
    is_leaf = others.get("x") == (object, ()) and (study.is_old or not study.is_table)
    if len(arrays) == 1 or is_leaf:
        chosen = arrays if len(arrays) == 1 else ["x"]
        unused = (n for n in others if n not in chosen and (n != "file" or study.is_table))
        study.report.left_out |= dict.fromkeys(unused, "unused")
        return chosen
    if study.is_old:
        return sorted(others)
    for name, (_, shape) in others.items():
        is_meant = name in study.categories or name in study.ranges or len(others) == 1
        if not (shape or is_meant) and (role := study.facts.role(name)):
            study.report.left_out[name] = role
    kept = [name for name in others if name not in study.report.left_out]
    return sorted(kept, key=lambda name: (name.lower(), name))


def characters(study: Study, name: str, label: str | None) -> tuple[list[str], int, bool]:
    """The vocabulary of a lone text, its greatest length, and if each character has a label."""
    found, lengths = {""}, dict[str | None, set[int]]()  # The empty one pads short texts.
    for column in [name, label] if label and study.is_text(label) else [name]:
        for texts in map(spellings.texts, census.values(column, study.train, study.test)):
            lengths.setdefault(column, set()).update(map(len, texts))
            found.update("".join(texts))
    length = max(lengths[name])
    study.leaks.append(
        "the vocabulary and the longest text, which were found in the data. Encode the text by a "
        "public vocabulary yourself"
    )
    if length > MAX_CHARACTERS:
        raise ValueError(
            f"A text in {name!r} has {length:,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Cut it into several examples."
        )
    return sorted(found), length, lengths.get(label) == lengths[name] == {length} and length > 1


def entries(study: Study, names: list[str]) -> list[Entry]:
    scalars = [n for n in names if not study.is_text(n) and not study.train.features[n][1]]
    moments, gaps = study.facts.moments(scalars, study.is_old)
    for name, in_training, in_test in zip(scalars, gaps, study.facts.test_gaps(scalars)):
        if in_test is None:
            study.report.filled[name] = findings.SOME
        elif in_training or in_test:
            study.report.filled[name] = in_training + in_test
    found = {n: _number(study, n, own, count) for n, own, count in zip(scalars, moments, gaps)}
    for name in names:
        if name not in found:
            found[name] = _categories(study, name) if study.is_text(name) else _array(study, name)
    return [{"column": name, **own} for name in names if (own := found[name]) is not None]


def _number(study: Study, name: str, moments: census.Moments, gaps: int) -> Entry | None:
    if name in study.ranges:  # Even its indicator mustn't depend on the data.
        bounds = study.ranges.pop(name)
        return {**findings.scaling(*bounds), "range": bounds, "indicator": True}
    if gaps == study.facts.sizes[0]:
        study.report.left_out[name] = "empty"
        del study.report.filled[name]
        return None
    if not study.is_old and (doubt := study.facts.doubt(name)):
        study.note(
            f"The column {name!r} {doubt}, and is an input as a number. If that is wrong, name it "
            "in --ignore-column, or for categories in --text-column."
        )
    indicator = {"indicator": True} if gaps else {}
    if study.wishes.standardize:
        study.leaks.append(findings.STANDARDIZED)
        return {"mean": moments.mean, "scale": moments.scale, **indicator}
    if gaps:
        study.leaks.append(filling_leak(name))
    return {} if study.is_old else {"fill": moments.mean, **indicator}


def filling_leak(name: str) -> str:
    return (
        f"the mean that fills the empty cells of {name!r}. Give that column a public range in "
        "ranges=, or with --range"
    )


def _array(study: Study, name: str) -> Entry:
    """Pixels are scaled to 1 at most."""
    dtype, shape = study.train.features[name]
    if dtype == np.uint8:
        return {"scale": 255.0}
    if dtype.kind not in "iu" or study.is_old:
        return {}
    sides = (math.sqrt(shape[0] / channels) for channels in (1, 3))
    is_square = any(side.is_integer() and side >= _SMALLEST_SIDE for side in sides)
    is_image = _IMAGE_NAME.search(name) or len(shape) > 1
    if not (is_image or is_square):
        return {}
    bits = study.facts.bits(name)
    if bits <= 1 or (bits > 8 and not is_image):  # Black and white, or a sequence of tokens.
        return {}
    if bits > 8:
        study.leaks.append(f"the scale of {name!r}, from its largest value. Scale it yourself")
    return {"scale": 2.0 ** max(bits, 8) - 1}


def _categories(study: Study, name: str) -> Entry | None:
    count = sum(study.facts.sizes)
    limit = math.inf if name in study.categories else min(MAX_CATEGORIES, max(count // 2, 10))
    found = study.facts.counts(name, limit=limit)
    if len(found) > limit:
        study.report.left_out[name] = TOO_MANY
        return None
    if gaps := sum(found[gap] for gap in spellings.GAPS if not study.is_old):
        study.report.filled[name] = gaps
    if (declared := study.declared(name, found.keys() - spellings.GAPS)) is not None:
        return {"categories": declared}
    if study.is_old:
        return {"categories": sorted(found)}
    trained = {"" if x in spellings.GAPS else x for x in study.facts.counts(name, "train")}
    for first, second, *_ in spellings.alike(sorted(x for x in trained if len(x) > 1))[:1]:
        study.note(f"The column {name!r} has both {first!r} and {second!r}, which count as two.")
    measures = sorted(filter(_MEASURE.fullmatch, trained))
    if len(measures) > max(len(trained) / 2, _FEW):
        study.note(
            f"The column {name!r} has {len(trained):,} categories that look like measurements, "
            f"such as {measures[0]!r}. To read them as numbers, take the units out of the cells."
        )
    places = Places(sorted(trained))
    others = {x for x in found if places[x] < 0 and x not in spellings.GAPS}
    return {"categories": sorted(trained | others)}
