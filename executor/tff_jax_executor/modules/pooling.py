"""Max and min pooling and their gradients, as elementwise operations on slices.

Each rule raises `NotImplementedError` for what it does not recognize, which is left unchanged.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tff_jax_executor.modules import operations
from tff_jax_executor.modules.few_channels import FEW
from tff_jax_executor.modules.operations import Operation

MAX_WINDOW = 27  # The most elements in a window, since each becomes a few operations.


def window_elements(
    x: Array, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int] | None = None
) -> list[Any]:
    """Returns that element of every window, for each place in a window in row-major order."""
    places = [range(0, size * gap, gap) for size, gap in zip(window, dilations or [1] * x.ndim)]
    if not 0 < math.prod(window) <= MAX_WINDOW:
        raise NotImplementedError
    spans = [
        (n - 1 - p[-1]) // stride * stride + 1 for n, p, stride in zip(x.shape, places, strides)
    ]
    if min(spans) < 1:
        raise NotImplementedError
    return [
        lax.slice(x, start, np.add(start, spans).tolist(), strides)
        for start in itertools.product(*places)
    ]


def pool(op: Operation, *operands: Array) -> Array:
    combiner = op.combiner()
    ones = (1,) * operands[0].ndim
    dilations = op.integers("base_dilations", ones), op.integers("window_dilations", ones)
    if combiner not in (lax.max, lax.min) or dilations != (ones, ones):
        raise NotImplementedError
    x, initial = operands
    padded = lax.pad(x, initial, [(low, high, 0) for low, high in op.padding(x.ndim)])
    window = op.integers("window_dimensions")
    strides = op.integers("window_strides", ones)
    order = _order(op, x, window)
    elements = window_elements(padded.transpose(order), _in(order, window), _in(order, strides))
    # Fused with a reshape, it would not be vectorized.
    pooled = lax.optimization_barrier(functools.reduce(combiner, elements, initial))
    return pooled.transpose(np.argsort(order).tolist())


def _order(op: Operation, x: Array, window: Sequence[int]) -> list[int]:
    """Returns the order of axes to pool in. For few channels it is that of `few_channels`."""
    others = [axis for axis, size in enumerate(window) if size == 1]
    if op.active is not None or len(others) != 2 or others[0] != 0 or x.shape[others[1]] >= FEW:
        return list(range(x.ndim))
    batch, channel = others
    return [channel, *(axis for axis in range(x.ndim) if axis not in others), batch]


def _in(order: Sequence[int], values: Sequence[int]) -> tuple[int, ...]:
    return tuple(values[axis] for axis in order)


def gradient(op: Operation, x: Array, source: Array, initial: Array) -> Array:
    """Repeats `select_and_scatter`'s comparisons in its order, so ties and NaNs go the same way."""
    options = operations.pool_gradient_options(op, initial)
    if any(map(any, options["padding"])):
        raise NotImplementedError
    order = _order(op, x, options["window_dimensions"])
    window = _in(order, options["window_dimensions"])
    strides = _in(order, options["window_strides"])
    result = _gradient(
        x.transpose(order), source.transpose(order), window, strides, options["select_prim"]
    )
    return result.transpose(np.argsort(order).tolist())


def _gradient(
    x: Array, source: Array, window: Sequence[int], strides: Sequence[int], compare: Any
) -> Array:
    best, *others = window_elements(x, window, strides)
    winner = jnp.zeros(source.shape, np.int32)
    for place, element in enumerate(others, 1):
        keep = compare.bind(best, element)
        best = lax.select(keep, best, element)
        winner = jnp.where(keep, winner, np.int32(place))

    zero = np.zeros((), source.dtype)
    if window == strides:  # The windows tile the input, so one pass writes every element.
        winner, source = lax.optimization_barrier((winner, source))
        tiles = [size for pair in zip(source.shape, window) for size in pair]
        outer = range(0, len(tiles), 2)
        inner = range(1, len(tiles), 2)
        places = np.arange(math.prod(window), dtype=np.int32).reshape(window)
        winners = lax.broadcast_in_dim(winner, tiles, outer)
        won = winners == lax.broadcast_in_dim(places, tiles, inner)
        tiled = jnp.where(won, lax.broadcast_in_dim(source, tiles, outer), zero)
        joined = tiled.reshape([n * w for n, w in zip(source.shape, window)])
        return lax.pad(joined, zero, [(0, a - b, 0) for a, b in zip(x.shape, joined.shape)])

    def spread(place: int, start: tuple[int, ...]) -> Any:
        axes = zip(start, x.shape, source.shape, strides)
        padding = [(a, size - a - (n - 1) * s - 1, s - 1) for a, size, n, s in axes]
        return lax.pad(jnp.where(winner == place, source, zero), zero, padding)

    starts = itertools.product(*map(range, window))
    return functools.reduce(lax.add, itertools.starmap(spread, enumerate(starts)))
