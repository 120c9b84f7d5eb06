"""Passes over a dataset's columns that count and measure them."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data._table import Features
from tff_jax.data.tasks.columns import spellings

Counts = collections.Counter[Any]


class Moments(NamedTuple):
    """Of the numbers that a column has."""

    mean: float
    deviation: float

    @property
    def scale(self) -> float:
        return self.deviation if self.deviation > 1e-12 * abs(self.mean) else 1.0


def sample(data: FederatedData, *names: str) -> Features:
    """About a thousand examples, evenly spaced."""
    step = max(int(data.sizes.sum()) // 1000, 1)
    return rows_of(data).at(slice(None, None, step)).read(*names)


def values(name: str, *sets: FederatedData) -> Iterator[np.ndarray]:
    for data in sets:
        yield from (piece[name] for piece in rows_of(data).pieces(name))


def counts(name: str, *sets: FederatedData, limit: float = math.inf) -> Counts:
    """Of each value. It stops once they are more than `limit`."""
    found = Counts()
    for piece in values(name, *sets):
        if piece.dtype == object:
            found.update(spellings.texts(piece))
        else:
            found.update(dict(zip(*(x.tolist() for x in np.unique(piece, return_counts=True)))))
        if len(found) > limit:
            break
    return found


def moments(
    data: FederatedData, names: Sequence[str], in_turn: bool = False
) -> tuple[list[Moments], list[int]]:
    """With each column's number of NaNs. Sums are about a column's first number, for precision.

    Version 1 added the examples `in_turn`, which is slower and rounds differently.
    """
    origin = np.full(len(names), np.nan)
    sums, squares, gaps = np.zeros((3, len(names)))
    examples = rows_of(data) if in_turn else rows_of(data).as_stored()
    for piece in examples.pieces(*names) if names and data.sizes.any() else ():
        rows = np.stack([piece[name] for name in names], dtype=np.float64).T
        rows = np.ascontiguousarray(rows) if in_turn else rows
        if (are_infinite := np.isinf(rows).any(axis=0)).any():
            name = names[int(are_infinite.argmax())]
            raise ValueError(f"The feature {name!r} has infinity. Correct those examples.")
        are_gaps = np.isnan(rows)
        if np.isnan(origin).any():
            first = rows[are_gaps.argmin(axis=0), np.arange(len(names))]
            origin = np.where(np.isnan(origin), first, origin)
        rows -= origin
        if are_gaps.any():
            rows[are_gaps], gaps = 0, gaps + are_gaps.sum(axis=0)
        sums, squares = sums + rows.sum(axis=0), squares + np.square(rows, out=rows).sum(axis=0)
    count = np.maximum(data.sizes.sum() - gaps, 1)
    deviations = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
    found = list(map(Moments, (origin + sums / count).tolist(), deviations.tolist()))
    return found, gaps.astype(int).tolist()
