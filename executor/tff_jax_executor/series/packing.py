"""Packs a call's small results into one array of 32-bit words, so that one transfer fetches all."""

import math
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_jax_executor.values import tensors


def _carrier(dtype: np.dtype) -> np.dtype:
    """Returns a dtype of whole words that holds every value of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if tensors.kind(dtype) == "f" else np.int32)


def word_count(types: Sequence[fl.TensorType]) -> int:
    return sum(math.prod(each.shape) * _carrier(each.dtype).itemsize // 4 for each in types)


def pack(values: Sequence[Any]) -> Any:
    """Joins traced tensors, none of which is complex."""
    widened = (jnp.asarray(x).astype(_carrier(x.dtype)) for x in values)
    words = [lax.bitcast_convert_type(x, np.uint32).ravel() for x in widened]
    return jnp.concatenate([np.zeros(0, np.uint32), *words])


def unpack(words: np.ndarray, types: Sequence[fl.TensorType]) -> list[np.ndarray]:
    """Undoes `pack` for each row of `words`. Each tensor gets a leading axis of those rows."""
    unpacked = []
    start = 0
    for each in types:
        stop = start + word_count([each])
        own = np.ascontiguousarray(words[:, start:stop]).view(_carrier(each.dtype))
        unpacked.append(own.astype(each.dtype).reshape(len(words), *each.shape))
        start = stop
    return unpacked
