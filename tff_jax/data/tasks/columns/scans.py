"""Scans a dataset's columns, a piece at a time, to count and measure their values."""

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
    """The mean and the standard deviation of a column's numbers."""

    mean: float
    deviation: float

    @property
    def scale(self) -> float:
        """What standardizing divides by: the deviation, or 1 if the column is constant."""
        return self.deviation if self.deviation > 1e-12 * abs(self.mean) else 1.0


def sample(data: FederatedData, *names: str) -> Features:
    """Reads some columns of about a thousand examples, evenly spaced."""
    step = max(int(data.sizes.sum()) // 1000, 1)
    return rows_of(data).at(slice(None, None, step)).read(*names)


def values(name: str, *sets: FederatedData) -> Iterator[np.ndarray]:
    """Yields a column of each set, a few megabytes at a time."""
    for data in sets:
        yield from (piece[name] for piece in rows_of(data).pieces(name))


def counts(name: str, *sets: FederatedData, limit: float = math.inf) -> Counts:
    """Counts each value of a column. It stops once there are more than `limit` values."""
    found = Counts()
    for piece in values(name, *sets):
        if piece.dtype == object:
            found.update(spellings.texts(piece))
        else:
            distinct, frequencies = np.unique(piece, return_counts=True)
            found.update(dict(zip(distinct.tolist(), frequencies.tolist())))
        if len(found) > limit:
            break
    return found


def moments(data: FederatedData, names: Sequence[str]) -> tuple[list[Moments], list[int]]:
    """Returns each column's mean and deviation, and each column's number of NaNs."""
    # The sums are of differences from each column's first number, for precision.
    origin = np.full(len(names), np.nan)
    sums = np.zeros(len(names))
    squares = np.zeros(len(names))
    gaps = np.zeros(len(names))
    has_cells = bool(names) and data.sizes.any()
    pieces = rows_of(data).as_stored().pieces(*names) if has_cells else []
    for piece in pieces:
        rows = np.stack([piece[name] for name in names], dtype=np.float64).T
        has_infinity = np.isinf(rows).any(axis=0)
        if has_infinity.any():
            name = names[int(has_infinity.argmax())]
            raise ValueError(f"The feature {name!r} has infinity. Correct those examples.")
        is_gap = np.isnan(rows)
        if np.isnan(origin).any():
            first = rows[is_gap.argmin(axis=0), np.arange(len(names))]
            origin = np.where(np.isnan(origin), first, origin)
        rows -= origin
        if is_gap.any():
            rows[is_gap] = 0
            gaps += is_gap.sum(axis=0)
        sums += rows.sum(axis=0)
        squares += np.square(rows, out=rows).sum(axis=0)
    count = np.maximum(data.sizes.sum() - gaps, 1)
    means = origin + sums / count
    deviations = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
    return list(map(Moments, means.tolist(), deviations.tolist())), gaps.astype(int).tolist()
