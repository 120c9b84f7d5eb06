"""All that the choice of an encoding asks about the examples. `pooled.py` answers it for sites."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from tff_jax.data._dataset import FederatedData
from tff_jax.data.tasks.columns import census, roles
from tff_jax.data.tasks.columns.census import Counts, Moments

Part = Literal["train", "test", "both"]


class ColumnStatistics:
    """Of the training set, unless it says otherwise."""

    def __init__(self, train: FederatedData, test: FederatedData) -> None:
        self.train, self.test = train, test

    @property
    def sizes(self) -> tuple[int, int]:
        """Of both sets."""
        return int(self.train.sizes.sum()), int(self.test.sizes.sum())

    def role(self, name: str) -> str | None:
        """Why a column is no input."""
        return roles.of(name, self.train)

    def doubt(self, name: str) -> str | None:
        return roles.doubt(name, self.train, self.test)

    def moments(self, names: Sequence[str], in_turn: bool) -> tuple[list[Moments], list[int]]:
        """With each column's number of gaps."""
        return census.moments(self.train, names, in_turn)

    def test_gaps(self, names: Sequence[str]) -> Sequence[int | None]:
        return census.moments(self.test, names)[1]

    def spread(self, name: str) -> tuple[np.ndarray, float]:
        """A target's mean, in its shape, and one deviation for all its numbers."""
        count = self.train.sizes.sum()
        mean = sum(y.sum(axis=0, dtype=float) for y in census.values(name, self.train)) / count
        squares = sum(np.square(y - mean).sum() for y in census.values(name, self.train))
        return np.asarray(mean), math.sqrt(squares / count / np.size(mean))

    def bits(self, name: str) -> int:
        """Those that the integers of an array need."""
        pieces = (piece for piece in census.values(name, self.train) if piece.size)
        return max((max(int(x.max()), -int(x.min())) for x in pieces), default=0).bit_length()

    def counts(self, name: str, part: Part = "both", limit: float = math.inf) -> Counts:
        sets = {"train": [self.train], "test": [self.test], "both": [self.train, self.test]}
        return census.counts(name, *sets[part], limit=limit)

    def is_one_hot(self, name: str) -> bool:
        """In both sets, as for the next one."""
        return all(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all() for y in self._all(name))

    def is_continuous(self, name: str) -> bool:
        floats = (y for y in self._all(name) if y.dtype.kind not in "biu")
        return any(not (np.isfinite(y) & (np.round(y) == y)).all() for y in floats)

    def _all(self, name: str) -> Iterator[np.ndarray]:
        return census.values(name, self.train, self.test)
