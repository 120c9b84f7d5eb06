"""LEAF's JSON. Each file is parsed whole."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_jax.data import _table
from tff_jax.data._dataset import Piece
from tff_jax.data._readers import text
from tff_jax.data._readers.base import Options, Source


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    with text.open_text(source.path, options.encoding) as file:
        shard = json.load(file)
    users = shard.get("user_data") if isinstance(shard, dict) else None
    if not isinstance(users, dict) or not all(isinstance(user, dict) for user in users.values()):
        raise ValueError(
            'Expected LEAF\'s {"users": [...], "user_data": {id: {"x": ..., "y": ...}}}.'
        )
    listed = {str(user): user for user in shard.get("users") or ()}
    for name in {**listed, **users}:
        try:
            features = {key: _column(key, values) for key, values in users.get(name, {}).items()}
        except ValueError as error:
            raise ValueError(f"At the user {name!r}: {error}") from None
        yield Piece(features, [listed.get(name, name)])


def _column(name: str, values: Any) -> np.ndarray:
    array = _table.as_column(name, values)
    if array.dtype != np.float64:
        return array
    if name == "y" and (np.abs(array) < 2**31).all() and (array == np.round(array)).all():
        return array.astype(np.int64)  # Labels are often written as 3.0.
    return array
