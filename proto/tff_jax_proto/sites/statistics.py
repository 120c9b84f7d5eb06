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
_RANK_UNIT = 2.0**-12  # Of such weights in ranks, where two of them are multiplied.

Shape = Sequence[int]


class Standing(NamedTuple):
    """How a site's people weigh in its statistics."""

    weights: np.ndarray  # Of each person's examples together.
    is_weighted: bool  # Whether an example may weigh something else than 1, at any site.


def protection_of(name: str, shape: Shape) -> Item.Protection:
    """That of a tally's tensor. One that is too large, or whose shape belies its mark, has none."""
    marks = [MARKS[part] for part in name.split(".")[2:] if part in MARKS]
    if not marks:
        return Item.NONE
    fits = {
        Item.CELLS: len(shape) == 2,
        Item.GROUPS: len(shape) == 2 and shape[0] > 1,
        Item.RANKS: len(shape) == 3 and shape[1] == 2 and shape[2] > 1,
    }
    if fits.get(marks[0]) and _counted(marks[0], shape) <= MOST_COUNTS:
        return marks[0]
    return Item.UNCHECKED


def size(protection: int, shape: Shape, rules: Rules) -> int:
    """The integers that each site sends for it."""
    conditions = _conditions(np.zeros(_counted(protection, shape)), True, rules)
    content = math.prod(shape) + 3 * shape[0] * (protection == Item.RANKS)
    return circles.gate_size(conditions) + content


def _counted(protection: int, shape: Shape) -> int:
    if protection == Item.RANKS:
        return 2 * shape[0]
    return math.prod(shape)


def encoded(
    protection: int, values: np.ndarray, standing: Standing, circle: Circle, label: str
) -> np.ndarray:
    """A site's part."""
    values = np.where(np.isfinite(values), values, -1).astype(np.float64)  # Which doesn't fit.
    if protection == Item.RANKS:
        return _ranks(values, standing, circle, label)
    counts = values.reshape(1, -1) if protection == Item.CELLS else values
    numbers, do_fit = _whole(values, _COUNT_UNIT, 2**62 / len(circle.sites))
    conditions = _conditions(_fewest_people(counts, standing), do_fit, circle.rules)
    return circle.gated(label, numbers, conditions)


def decoded(protection: int, total: np.ndarray, shape: Shape) -> np.ndarray | None:
    """From the sum of the sites' parts. Returns `None` if the rules withhold it."""
    count = math.prod(shape)
    if protection == Item.RANKS:
        sums = circles.opened(total[count:], 3 * shape[0])
        return None if sums is None else _with_the_auc(total[:count].reshape(shape), sums)
    numbers = circles.opened(total, count)
    return None if numbers is None else numbers.reshape(shape) * _COUNT_UNIT


def _whole(values: np.ndarray, unit: float, limit: float) -> tuple[np.ndarray, bool]:
    """The values in that unit, and whether each row's total is then right and below the limit."""
    rounded = np.rint(values / unit)
    totals = rounded.sum(axis=-1)
    is_precise = np.allclose(totals * unit, values.sum(axis=-1), rtol=1e-3, atol=0)
    do_fit = bool(is_precise and (values >= 0).all() and (totals < limit).all())
    return (rounded * do_fit).astype(np.int64), do_fit


def _conditions(people: np.ndarray, do_fit: bool, rules: Rules) -> list[circles.Condition]:
    all_fit = circles.Condition(int(not do_fit), range(1, circles.MOST_SITES + 1))
    return [*circles.enough(people, rules, may_be_none=True), all_fit]


def _fewest_people(counts: np.ndarray, standing: Standing) -> np.ndarray:
    """Each row of `counts` divides examples among its cells. The last row has all the site's.

    A program doesn't know whose an example is. So a cell is taken to have the fewest people who
    could make it up: those who weigh most.
    """
    reached = np.cumsum(np.sort(standing.weights)[::-1])
    total = counts[-1].sum()
    parts = counts / total if total > 0 else np.zeros_like(counts)
    needed = parts * reached.max(initial=0) * (1 - 1e-5)  # Less the error of float32.
    return np.where(counts > 0, np.searchsorted(reached, needed) + 1, 0)


def _ranks(histograms: np.ndarray, standing: Standing, circle: Circle, label: str) -> np.ndarray:
    """The ordered pairs are the inner product of two totals, which the server is not to see.

    So it gets each total with a random vector added, and the sites' parts of what those vectors add
    to the product. All of this wraps around at 2^64.
    """
    unit = _RANK_UNIT if standing.is_weighted else 1.0
    counts, do_fit = _whole(histograms, unit, 2**31 / len(circle.sites))
    outside = counts[:, 0]
    # Twice the examples of the class above each bin, and those that tie in it.
    above = 2 * counts[:, 1].cumsum(axis=1) - counts[:, 1]
    pads = circle.drawn(f"{label} pads", counts.size).view(np.int64).reshape(counts.shape)
    own_pads = pads * (circle.place == 0)
    excess = (outside * pads[:, 1] + pads[:, 0] * (above + own_pads[:, 1])).sum(axis=1)
    people = _fewest_people(histograms.sum(axis=2), standing)
    conditions = _conditions(people, do_fit, circle.rules)
    sums = circle.gated(label, np.vstack([excess, counts.sum(axis=2).T]), conditions)
    return np.concatenate([(np.stack([outside, above], axis=1) + own_pads).ravel(), sums])


def _with_the_auc(padded: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Histograms that use only two bins, and have the AUC of the true ones."""
    excess, outside, inside = sums.reshape(3, -1)
    ordered = (padded[:, 0] * padded[:, 1]).sum(axis=1) - excess
    pairs = outside * inside
    auc = ordered / np.maximum(2 * pairs, 1)
    histograms = np.zeros(padded.shape)
    histograms[:, 0, :2] = np.stack([1 - auc, auc], axis=1)
    histograms[:, 1, :2] = np.stack([auc, 1 - auc], axis=1)
    return histograms * (pairs > 0)[:, None, None]
