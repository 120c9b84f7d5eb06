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
_BYTES_PER_ACTIVATION = 4
# About how many activations a large model holds at once, for each value of its input.
_ACTIVATIONS_PER_TOKEN = 8192
_ACTIVATIONS_PER_NUMBER = 16


def largest(network: Network, data: FederatedData, most: int) -> int:
    """Returns `most`, or for a large model the largest smaller power of two that fits in memory.

    It estimates the memory from shapes alone, since a large model is slow to trace.
    """
    weights = jax.tree.leaves((network.shared, network.local))
    if trees.size_in_bytes(weights) < _LARGE_MODEL_BYTES:
        return most
    activations = 1  # Of one example.
    for name, (dtype, shape) in data.features.items():
        are_tokens = dtype.kind in "iu" and dtype != np.uint8 and len(shape) == 1
        if path_of(name)[0] == "x":
            per_value = _ACTIVATIONS_PER_TOKEN if are_tokens else _ACTIVATIONS_PER_NUMBER
            activations = max(activations, math.prod(shape) * per_value)
        elif name == "y" and are_tokens:
            # Each token has a logit for every word, and no axis of a weight is longer than that.
            vocabulary = max(max(weight.shape, default=1) for weight in weights)
            activations = max(activations, shape[0] * vocabulary)
    fitting = max(_BATCH_BYTES // (_BYTES_PER_ACTIVATION * activations), 1)
    return min(most, 1 << (fitting.bit_length() - 1))
