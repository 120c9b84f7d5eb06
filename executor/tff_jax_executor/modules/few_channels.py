"""Convolutions with few channels on the CPU, as products with the batch as the last axis.

With channels last, six of them leave most of a vector register empty. In the order [channel,
*space, batch], a whole row of positions and examples fills it. Pooling takes the same order, and
XLA cancels the transpositions in between.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tff_jax_executor.modules import convolutions, operations
from tff_jax_executor.modules.convolutions import Axis
from tff_jax_executor.modules.operations import Operation

FEW = 8  # A layer has few channels if it has fewer than this on one side,
_MOST = 16  # and at most this many on the other.
_MOST_TAPS = 7  # Along one axis.
_MOST_PATCH_ELEMENTS = 1 << 22  # Larger patches would leave the cache.


def convolution(op: Operation, x: Array, kernel: Array) -> Array:
    """Computes a layer or one of its gradients. For others it raises `NotImplementedError`."""
    options = operations.convolution_options(op)
    is_plain = options["feature_group_count"] == options["batch_group_count"] == 1
    is_float32 = x.dtype == kernel.dtype == op.dtype == np.float32
    if not (is_plain and is_float32) or x.ndim < 3 or 0 in (*x.shape, *kernel.shape, *op.shape):
        raise NotImplementedError
    numbers = options["dimension_numbers"]
    axes = convolutions.axes_of(op, kernel, options)
    x, kernel = convolutions.channels_last(x, kernel, numbers)

    # In a kernel's gradient the inputs' channels stand as the batch, and the outputs as the taps.
    is_kernel_gradient = convolutions.has_few_outputs(axes)
    if is_kernel_gradient:
        axes = [axis.swapped() for axis in axes]
    else:
        x = x.swapaxes(0, -1)
    channels = sorted([len(x), kernel.shape[-1]])
    patches = len(x) * x.shape[-1] * math.prod(axis.taps * axis.outputs for axis in axes)
    is_small = patches <= _MOST_PATCH_ELEMENTS and all(a.taps <= _MOST_TAPS for a in axes)
    if not (channels[0] < FEW and channels[1] <= _MOST and is_small) or channels == [1, _MOST]:
        raise NotImplementedError

    x = lax.optimization_barrier(x)
    if is_kernel_gradient:
        result = _kernel_gradient(x, kernel, axes)
    elif convolutions.is_input_gradient(op, axes) and kernel.shape[-1] < len(x):
        result = _multiplied_first(x, kernel, axes).swapaxes(0, -1)
    else:
        result = _with_patches(x, kernel, axes).swapaxes(0, -1)
    return convolutions.from_channels_last(result, numbers)


def _shifted(x: Array, place: int, axis: Axis, tap: int) -> Array:
    """Returns what one tap reads along the spatial axis at `place`."""
    sides = [(0, 0, 0)] * x.ndim
    sides[place] = axis.padding(x.shape[place])
    window = axis.window(tap)
    padded = lax.pad(x, np.float32(0), sides)
    return lax.slice_in_dim(padded, window.start, window.stop, window.step, place)


def _patches(x: Array, axes: Sequence[Axis]) -> Array:
    """Makes a matrix with a row for each tap and channel. It goes by axes, to have few slices."""
    for place, axis in reversed(list(enumerate(axes, 1))):
        shifted = [_shifted(x, place, axis, tap) for tap in range(axis.taps)]
        x = lax.optimization_barrier(jnp.concatenate(shifted))
    return x.reshape(len(x), -1)


def _product(a: Array, b: Array, of_a: int, of_b: int) -> Array:
    return lax.optimization_barrier(lax.dot_general(a, b, (([of_a], [of_b]), ((), ()))))


def _with_patches(x: Array, kernel: Array, axes: Sequence[Axis]) -> Array:
    matrix = lax.optimization_barrier(kernel.reshape(-1, kernel.shape[-1]).T)
    flat = _product(matrix, _patches(x, axes), 1, 0)
    return lax.optimization_barrier(
        flat.reshape(len(flat), *(axis.outputs for axis in axes), x.shape[-1])
    )


def _kernel_gradient(x: Array, gradient: Array, axes: Sequence[Axis]) -> Array:
    """Its patches are those of the forward pass, so XLA computes them once."""
    by_channel = lax.optimization_barrier(jnp.moveaxis(gradient, -1, 0))
    flat = _product(_patches(x, axes), by_channel.reshape(len(by_channel), -1), 1, 1)
    return jnp.moveaxis(flat.reshape(*(axis.taps for axis in axes), len(x), -1), -2, 0)


def _multiplied_first(x: Array, kernel: Array, axes: Sequence[Axis]) -> Array:
    """Multiplies by every tap, and then shifts and adds, so that it multiplies no padding."""
    matrix = lax.optimization_barrier(kernel.swapaxes(-1, -2).reshape(-1, len(x)))
    total: Any = _product(matrix, x.reshape(len(x), -1), 1, 0).reshape(-1, *x.shape[1:])
    for place, axis in enumerate(axes, 1):
        parts = jnp.split(total, axis.taps)
        shifted = (_shifted(part, place, axis, tap) for tap, part in enumerate(parts))
        total = lax.optimization_barrier(functools.reduce(lax.add, shifted))
    return total
