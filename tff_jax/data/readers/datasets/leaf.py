"""Reads LEAF's JSON. Each file is parsed whole."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_jax.data import _table
from tff_jax.data._dataset import Piece
from tff_jax.data.readers import text
from tff_jax.data.readers.base import Options, Source


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    with text.open_text(source.path, options.encoding) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            raise ValueError(f"It is damaged, or is not plain JSON: {error}.") from None
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict) or not all(isinstance(user, dict) for user in users.values()):
        raise ValueError(
            'Expected LEAF\'s {"users": [...], "user_data": {id: {"x": ..., "y": ...}}}.'
        )
    # The list `users` gives their order, and ids that may be numbers, where a key is always text.
    ids = {str(user): user for user in content.get("users") or ()}
    names = [name for name in ids if name in users] + [name for name in users if name not in ids]
    for name in names:
        try:
            features = {key: _column(key, values) for key, values in users[name].items()}
        except ValueError as error:
            raise ValueError(f"At the user {name!r}: {error}") from None
        yield Piece(features, [ids.get(name, name)])


def _column(name: str, values: Any) -> np.ndarray:
    """Returns one user's values of a feature as an array."""
    array = _table.as_column(name, values)
    if array.dtype == object and array.ndim > 1:
        with contextlib.suppress(ValueError):  # Vectors of numbers that were written in quotes.
            array = array.astype(np.float64)
    if array.dtype != np.float64:
        return array
    if name == "y" and (np.abs(array) < 2**31).all() and (array == np.round(array)).all():
        return array.astype(np.int64)  # Labels are often written as 3.0.
    return array
