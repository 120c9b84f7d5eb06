"""How many examples a model is applied to at a time, when it doesn't train."""

import math

import jax
import numpy as np

from tff_jax._support import trees
from tff_jax.data._dataset import FederatedData
from tff_jax.data._table import path_of
from tff_jax.learning.models.model import Network

_LARGE_MODEL_BYTES = 16 << 20
_BATCH_BYTES = 256 << 20
_PER_TOKEN, _PER_NUMBER = 8192, 16  # About how many values a large model holds at once for each.


def largest(network: Network, data: FederatedData, most: int) -> int:
    """A power of two, up to `most`. It goes by shapes, since a large model is slow to trace."""
    weights = jax.tree.leaves((network.shared, network.local))
    if trees.size_in_bytes(weights) < _LARGE_MODEL_BYTES:
        return most
    values = 1
    for name, (dtype, shape) in data.features.items():
        are_tokens = dtype.kind in "iu" and dtype != np.uint8 and len(shape) == 1
        if path_of(name)[0] == "x":
            values = max(values, math.prod(shape) * (_PER_TOKEN if are_tokens else _PER_NUMBER))
        elif name == "y" and are_tokens:  # Each has a logit for all of a vocabulary.
            values = max(values, shape[0] * max(max(x.shape, default=1) for x in weights))
    return min(most, 1 << max((_BATCH_BYTES // (4 * values)).bit_length() - 1, 0))
