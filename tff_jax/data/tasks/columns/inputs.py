"""Decides which columns are a task's inputs, and how each is encoded."""

import math
import re

import numpy as np

from tff_jax.data.tasks import findings, wording
from tff_jax.data.tasks.columns import scans, spellings
from tff_jax.data.tasks.columns.spellings import Places
from tff_jax.data.tasks.encoding import Entry
from tff_jax.data.tasks.findings import FitState, Report

MAX_CATEGORIES = 1000  # In a column of text that is an input.
TOO_MANY = "too many different texts"

_IMAGE_NAME = re.compile("image|img|pixel|picture", re.IGNORECASE)
_MEASUREMENT = re.compile(r"-?\d[\d.,]* ?[^\d\s]{1,12}")  # A number with a unit, such as "70 kg".
_FEW_CATEGORIES = 10
_SMALLEST_SIDE = 16  # Of an image that is stored flat, under a name that doesn't say so.


def names(fit_state: FitState, taken: list[str | None]) -> list[str]:
    """Returns the columns that are inputs. The report gets the reason for any that is left out.

    If there is just one array of numbers, such as an image, that is the input. Otherwise all the
    columns are, except those that are `taken`, ids and dates.
    """
    others = {name: form for name, form in fit_state.train.features.items() if name not in taken}
    if not others:
        raise ValueError(f"It has no column but its labels, {taken[0]!r}.")
    arrays = [name for name, (dtype, shape) in others.items() if dtype != object and shape]
    if len(arrays) == 1:
        return _only(fit_state, arrays[0], list(others))
    # A LEAF file's text is `x`. In a table, that name means nothing.
    if others.get("x") == (object, ()) and not fit_state.is_table:
        return _only(fit_state, "x", list(others))
    for name, (_, shape) in others.items():
        is_meant = name in fit_state.categories or name in fit_state.ranges or len(others) == 1
        if shape or is_meant:
            continue
        if role := fit_state.statistics.role(name):
            fit_state.report.left_out[name] = role
    kept = [name for name in others if name not in fit_state.report.left_out]
    return sorted(kept, key=lambda name: (name.lower(), name))


def _only(fit_state: FitState, chosen: str, candidates: list[str]) -> list[str]:
    """Makes one column the input, and reports the others as unused."""
    for name in candidates:
        is_an_images_path = name == "file" and not fit_state.is_table
        if name != chosen and not is_an_images_path:
            fit_state.report.left_out[name] = "unused"
    return [chosen]


def entries(fit_state: FitState, names: list[str]) -> list[Entry]:
    """Returns an entry for each of the columns, except those that turn out to be of no use."""
    scalars = [
        name
        for name in names
        if not fit_state.is_text(name) and not fit_state.train.features[name][1]
    ]
    all_moments, training_gaps = fit_state.statistics.moments(scalars)
    for name, in_training, in_test in zip(
        scalars, training_gaps, fit_state.statistics.test_gaps(scalars)
    ):
        if in_test is None:  # The sites withhold it.
            fit_state.report.filled[name] = findings.SOME
        elif in_training or in_test:
            fit_state.report.filled[name] = in_training + in_test

    found: dict[str, Entry | None] = {}
    for name, moments, gaps in zip(scalars, all_moments, training_gaps):
        found[name] = _number(fit_state, name, moments, gaps)
    for name in names:
        if fit_state.is_text(name):
            found[name] = _categories(fit_state, name)
        elif name not in found:
            found[name] = array_scale(fit_state, name)
    return [{"column": name, **entry} for name in names if (entry := found[name]) is not None]


def check_some_left(entries: list[Entry], report: Report) -> None:
    """Refuses data all of whose columns were left out."""
    if not entries:
        raise ValueError(
            f"No column is left to be an input: {with_reasons(report.left_out)}. To make one an "
            "input, give it a --range or --categories."
        )


def with_reasons(left_out: dict[str, str]) -> str:
    """Lists some columns that are left out, each with its reason."""
    return wording.some((f"{name!r} ({why})" for name, why in left_out.items()), 10)


def _number(fit_state: FitState, name: str, moments: scans.Moments, gaps: int) -> Entry | None:
    """Returns how a column of single numbers is scaled and filled, or `None` if it is empty."""
    if name in fit_state.ranges:
        # It always has an indicator, so that not even its width depends on the data.
        bounds = fit_state.ranges.pop(name)
        return {**findings.scaling(*bounds), "range": bounds, "indicator": True}
    if gaps == fit_state.statistics.sizes[0]:
        fit_state.report.left_out[name] = "empty"
        del fit_state.report.filled[name]
        return None
    if doubt := fit_state.statistics.doubt(name):
        fit_state.note(
            f"The column {name!r} {doubt}, and is an input as a number. If that is wrong, name it "
            "in --ignore-column, or for categories in --text-column."
        )
    indicator = {"indicator": True} if gaps else {}
    if fit_state.task_options.standardize:
        fit_state.leaks.append(findings.STANDARDIZED)
        return {"mean": moments.mean, "scale": moments.scale, **indicator}
    if gaps:
        fit_state.leaks.append(filling_leak(name))
    return {"fill": moments.mean, **indicator}


def filling_leak(name: str) -> str:
    """Says what filling a column's gaps takes from the data, and how to avoid that."""
    return (
        f"the mean that fills the empty cells of {name!r}. Give that column a public range in "
        "ranges=, or with --range"
    )


def array_scale(fit_state: FitState, name: str) -> Entry:
    """Returns the `scale` that takes an array's pixels to 1 at most, or nothing if it has none."""
    dtype, shape = fit_state.train.features[name]
    if dtype == np.uint8:
        return {"scale": 255.0}
    if dtype.kind not in "iu":
        return {}
    sides = (math.sqrt(shape[0] / channels) for channels in (1, 3))
    may_be_flat_image = any(side.is_integer() and side >= _SMALLEST_SIDE for side in sides)
    is_image = _IMAGE_NAME.search(name) or len(shape) > 1
    if not (is_image or may_be_flat_image):
        return {}
    bits = fit_state.statistics.bits(name)
    if bits <= 1:  # It is black and white.
        return {}
    if bits <= 8:
        return {"scale": 255.0}
    if not is_image:  # It is more likely a sequence of tokens.
        return {}
    fit_state.leaks.append(f"the scale of {name!r}, from its largest value. Scale it yourself")
    return {"scale": 2.0**bits - 1}


def _categories(fit_state: FitState, name: str) -> Entry | None:
    """Returns the categories of a column of text, or `None` if it has too many different texts."""
    limit = math.inf
    if name not in fit_state.categories:
        limit = min(MAX_CATEGORIES, max(sum(fit_state.statistics.sizes) // 2, _FEW_CATEGORIES))
    found = fit_state.statistics.counts(name, limit=limit)
    if len(found) > limit:
        fit_state.report.left_out[name] = TOO_MANY
        return None
    if gaps := sum(found[gap] for gap in spellings.GAPS):
        fit_state.report.filled[name] = gaps
    declared = fit_state.declared(name, found.keys() - spellings.GAPS)
    if declared is not None:
        return {"categories": declared}

    trained = {
        "" if text in spellings.GAPS else text
        for text in fit_state.statistics.counts(name, "train")
    }
    _note_doubts(fit_state, name, trained)
    # A text of the test set is a new category only if it is no spelling of one in training.
    places = Places(sorted(trained))
    new = {text for text in found if places[text] < 0 and text not in spellings.GAPS}
    return {"categories": sorted(trained | new)}


def _note_doubts(fit_state: FitState, name: str, categories: set[str]) -> None:
    """Warns of categories that may be one, and of those that may be numbers."""
    if groups := spellings.alike(sorted(text for text in categories if len(text) > 1)):
        first, second = groups[0][:2]
        fit_state.note(
            f"The column {name!r} has both {first!r} and {second!r}, which count as two."
        )
    measurements = sorted(filter(_MEASUREMENT.fullmatch, categories))
    if len(measurements) > max(len(categories) / 2, _FEW_CATEGORIES):
        fit_state.note(
            f"The column {name!r} has {len(categories):,} categories that look like measurements, "
            f"such as {measurements[0]!r}. To read them as numbers, take the units out of the "
            "cells."
        )
