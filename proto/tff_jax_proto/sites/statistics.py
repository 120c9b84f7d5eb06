"""A metric's statistics, in a form whose sum shows the server no count of a few people.

A program marks such a tensor by the end of its name. Where the rules withhold it, it becomes NaN.

- `cells` are counts, such as a confusion matrix. Each must be 0, or have enough people and sites.
- `groups` are such counts too. Their last row counts all the examples, and the others may not.
- `ranks` are the histograms of scores behind an AUC, by class and by whether an example is of it.
  The server learns only the two sizes and the number of pairs that are in the right order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_jax_proto.schemas.sites_pb2 import Item
from tff_jax_proto.sites import circles
from tff_jax_proto.sites.circles import Circle, Rules

CELLS = "cells"
GROUPS = "groups"
RANKS = "ranks"
UNCHECKED = "unchecked"
MARKS = {CELLS: Item.CELLS, GROUPS: Item.GROUPS, RANKS: Item.RANKS, UNCHECKED: Item.UNCHECKED}
PROTECTED = Item.CELLS, Item.GROUPS, Item.RANKS
MOST_COUNTS = 2**14  # In a tensor. Each takes a gate.

_COUNT_UNIT = 2.0**-24  # Counts are sums of examples' weights, which need not be whole.
_RANK_UNIT = 2.0**-12  # Coarser, since ranks multiply two such sums.
_SUMS_OF_A_CLASS = 3  # Behind the gate of ranks: the pads' excess, the negatives and the positives.

Shape = Sequence[int]


class Standing(NamedTuple):
    """How a site's people weigh in its statistics."""

    weights: np.ndarray  # For each person, the weight of all their examples.
    is_weighted: bool  # Whether an example may weigh something else than 1, at any site.


def protection_of(name: str, shape: Shape) -> Item.Protection:
    """Returns how a tensor is protected, from a name such as `sums.f1.groups`.

    One that is too large, or whose shape doesn't suit its mark, is `UNCHECKED`.
    """
    marks = [MARKS[part] for part in name.split(".")[2:] if part in MARKS]
    if not marks:
        return Item.NONE
    mark = marks[0]
    has_its_shape = {
        Item.CELLS: len(shape) == 2,
        Item.GROUPS: len(shape) == 2 and shape[0] > 1,
        Item.RANKS: len(shape) == 3 and shape[1] == 2 and shape[2] > 1,
    }
    if has_its_shape.get(mark) and _checked_counts(mark, shape) <= MOST_COUNTS:
        return mark
    return Item.UNCHECKED


def size(protection: int, shape: Shape, rules: Rules) -> int:
    """Returns the number of integers that each site sends for a protected tensor."""
    people = np.zeros(_checked_counts(protection, shape))
    gate = circles.gate_size(_conditions(people, do_fit=True, rules=rules))
    content = math.prod(shape)
    if protection == Item.RANKS:
        content += _SUMS_OF_A_CLASS * shape[0]
    return gate + content


def _checked_counts(protection: int, shape: Shape) -> int:
    """Returns how many of a tensor's counts must each meet the rules."""
    if protection == Item.RANKS:
        return 2 * shape[0]  # Each class's negatives and its positives.
    return math.prod(shape)


def encoded(
    protection: int, values: np.ndarray, standing: Standing, circle: Circle, label: str
) -> np.ndarray:
    """Returns the integers that a site sends for a protected tensor."""
    # A negative count doesn't fit, so a value that isn't finite keeps the gate shut.
    values = np.where(np.isfinite(values), values, -1).astype(np.float64)
    if protection == Item.RANKS:
        return _encoded_ranks(values, standing, circle, label)
    counts = values.reshape(1, -1) if protection == Item.CELLS else values
    integers, do_fit = _as_integers(values, _COUNT_UNIT, limit=2**62 / len(circle.sites))
    conditions = _conditions(_fewest_people(counts, standing), do_fit, circle.rules)
    return circle.gated(label, integers, conditions)


def decoded(protection: int, total: np.ndarray, shape: Shape) -> np.ndarray | None:
    """Returns the tensor from the sum of the sites' parts, or `None` if the rules withhold it."""
    if protection == Item.RANKS:
        return _decoded_ranks(total, shape)
    integers = circles.opened(total, math.prod(shape))
    if integers is None:
        return None
    return integers.reshape(shape) * _COUNT_UNIT


def _as_integers(values: np.ndarray, unit: float, limit: float) -> tuple[np.ndarray, bool]:
    """Returns the values as multiples of `unit`, and whether they fit. If not, they are zeros.

    They fit if none is negative, and each row's total stays precise and below `limit`.
    """
    rounded = np.rint(values / unit)
    totals = rounded.sum(axis=-1)
    is_precise = np.allclose(totals * unit, values.sum(axis=-1), rtol=1e-3, atol=0)
    if is_precise and (values >= 0).all() and (totals < limit).all():
        return rounded.astype(np.int64), True
    return np.zeros(values.shape, np.int64), False


def _conditions(people: np.ndarray, do_fit: bool, rules: Rules) -> list[circles.Condition]:
    """Returns the conditions that each count meets the rules, and that all sites' values fit."""
    all_fit = circles.Condition(int(not do_fit), forbidden=range(1, circles.MOST_SITES + 1))
    return [*circles.enough(people, rules, may_be_none=True), all_fit]


def _fewest_people(counts: np.ndarray, standing: Standing) -> np.ndarray:
    """Returns, for each count, the fewest of the site's people who could be behind it.

    A program doesn't know whose an example is, so a count is taken to be of those who weigh most.
    Each row of `counts` divides examples among its cells, and the last row has all of the site's.
    """
    cumulative_weights = np.cumsum(np.sort(standing.weights)[::-1])
    total = counts[-1].sum()
    fractions = counts / total if total > 0 else np.zeros_like(counts)
    # A little less, so that the rounding of float32 can't count one person more.
    weights = fractions * cumulative_weights.max(initial=0) * (1 - 1e-5)
    return np.where(counts > 0, np.searchsorted(cumulative_weights, weights) + 1, 0)


def _encoded_ranks(
    histograms: np.ndarray, standing: Standing, circle: Circle, label: str
) -> np.ndarray:
    """Returns a site's part of an AUC. `histograms` has two rows of bins for each class.

    Twice the number of pairs in the right order is the inner product of two totals, `negatives` and
    `above`, which the server is not to see. So it gets each with a secret pad added, and takes the
    inner product of those. That is too large by an `excess` which is linear in the totals, so the
    sites can sum it, behind a gate. All of this wraps around at 2^64.
    """
    unit = _RANK_UNIT if standing.is_weighted else 1.0
    counts, do_fit = _as_integers(histograms, unit, limit=2**31 / len(circle.sites))
    negatives = counts[:, 0]
    positives = counts[:, 1]
    # For each bin, the positives that score higher count twice, and those that tie in it once.
    above = 2 * positives.cumsum(axis=1) - positives

    pads = circle.drawn(f"{label} pads", counts.size).view(np.int64).reshape(counts.shape)
    negatives_pad = pads[:, 0]
    above_pad = pads[:, 1]
    padded_negatives = negatives + circle.once(negatives_pad)
    padded_above = above + circle.once(above_pad)
    excess = (negatives * above_pad + negatives_pad * padded_above).sum(axis=1)

    people = _fewest_people(histograms.sum(axis=2), standing)
    conditions = _conditions(people, do_fit, circle.rules)
    sums = np.stack([excess, negatives.sum(axis=1), positives.sum(axis=1)])
    padded = np.stack([padded_negatives, padded_above], axis=1)
    return np.concatenate([padded.ravel(), circle.gated(label, sums, conditions)])


def _decoded_ranks(total: np.ndarray, shape: Shape) -> np.ndarray | None:
    """Returns histograms that use only two bins, and have the AUC of the true ones."""
    padded, gated = np.split(total, [math.prod(shape)])
    sums = circles.opened(gated, _SUMS_OF_A_CLASS * shape[0])
    if sums is None:
        return None
    excess, negatives, positives = sums.reshape(_SUMS_OF_A_CLASS, -1)
    padded = padded.reshape(shape)
    twice_ordered_pairs = (padded[:, 0] * padded[:, 1]).sum(axis=1) - excess
    pairs = negatives * positives
    auc = twice_ordered_pairs / np.maximum(2 * pairs, 1)

    histograms = np.zeros(shape)
    histograms[:, 0, :2] = np.stack([1 - auc, auc], axis=1)
    histograms[:, 1, :2] = np.stack([auc, 1 - auc], axis=1)
    histograms[pairs <= 0] = 0  # Such a class has no AUC.
    return histograms
