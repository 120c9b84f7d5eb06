"""PyTorch's convolutions, pooling, resizing, normalization and dropout in JAX."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from tff_jax._support import trees
from tff_jax.learning.models.pytorch.context import Context, Result, Rules, Sizes

RESIZINGS = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa""".split()
_LARGE_MASK = 1 << 16  # From so many elements on, a dropout's mask is stored as booleans.


class _Window(NamedTuple):
    """How a pooling window moves along one axis."""

    length: int  # Of the input.
    positions: int  # The number of windows, which is the length of the output.
    size: int
    stride: int
    padding: int
    dilation: int


def _per_axis(values: Sizes, axes: int) -> list[int]:
    """PyTorch takes either a value for each axis, or one for all."""
    return list(values) * (axes // len(values))


def _convolution(
    x: Array,
    kernel: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Result:
    axes = x.ndim - 2
    stride = _per_axis(stride, axes)
    padding = _per_axis(padding, axes)
    dilation = _per_axis(dilation, axes)
    margins = [(p, p) for p in padding]
    input_dilation = None
    if transposed:
        # That is a plain convolution of the input spread out by the stride. Its kernel is flipped,
        # and within each group has its input and output channels swapped.
        kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(kernel.reshape(-1, *kernel.shape[2:]), range(2, x.ndim))
        ends = [d * (size - 1) - p for d, size, p in zip(dilation, kernel.shape[2:], padding)]
        margins = [(end, end + extra) for end, extra in zip(ends, _per_axis(output_padding, axes))]
        input_dilation = stride
        stride = [1] * axes
    y = lax.conv_general_dilated(
        x, kernel, stride, margins, input_dilation, dilation, feature_group_count=groups
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * axes)


def _windows(
    context: Context, x: Array, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> list[_Window]:
    """A pooling operator's window along each of the last axes. The stride defaults to the size."""
    axes = 3 if "3d" in str(context.node.target) else 2
    options = [_per_axis(option, axes) for option in (size, stride or size, padding, dilation)]
    return [_Window(*each) for each in zip(x.shape[-axes:], context.shape[-axes:], *options)]


def _pool(x: Array, operation: Any, start: float, windows: list[_Window]) -> Result:
    """Reduces each window with `lax.max` or `lax.add`."""
    leading = x.ndim - len(windows)
    margins = [(0, 0)] * leading
    for window in windows:
        # With `ceil_mode`, the last window may reach past the padding.
        end = (window.positions - 1) * window.stride + window.size - window.padding
        margins.append((window.padding, max(window.padding, end - window.length)))
    sizes = [1] * leading + [window.size for window in windows]
    strides = [1] * leading + [window.stride for window in windows]
    return lax.reduce_window(x, start, operation, sizes, strides, margins)


def _max_pool(
    context: Context,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Result:
    """Max pooling takes the slower `_largest` only for a dilation, or if its indexes are used."""
    windows = _windows(context, x, size, stride, padding, dilation)
    needs_indexes = any(user.args[1] == 1 and user.users for user in context.node.users)
    if max(dilation) == 1 and not needs_indexes:
        return (_pool(x, lax.max, -jnp.inf, windows),)
    return _largest(x, [_places_in(window) for window in windows])


def _places_in(window: _Window) -> list[list[int]]:
    """For each position of a window, the places of the input that it covers."""
    places = []
    for number in range(window.positions):
        start = number * window.stride - window.padding
        span = range(start, start + window.size * window.dilation, window.dilation)
        places.append([place for place in span if 0 <= place < window.length])
    return places


def _adaptive_spans(length: int, count: int) -> list[range]:
    """The places that each of an adaptive pool's windows covers. Neighbours may overlap."""
    return [range(i * length // count, math.ceil((i + 1) * length / count)) for i in range(count)]


def _adaptive_max_pool(x: Array, sizes: Sizes) -> Result:
    return _largest(x, list(map(_adaptive_spans, x.shape[-len(sizes) :], sizes)))


def _largest(x: Array, spans_by_axis: Sequence[Sequence[Sizes]]) -> Result:
    """The first largest value in each window, and its index among the last axes, flattened.

    For each of those axes, `spans_by_axis` lists the places that each window covers.
    """
    axes = len(spans_by_axis)
    places = np.zeros((1, 1), np.int32)  # A row of flat indexes for each window, axis by axis.
    for length, spans in zip(x.shape[-axes:], spans_by_axis):
        longest = max(map(len, spans))
        # A short span repeats its places, which changes no maximum.
        even = np.array([np.resize(span, longest) for span in spans], np.int32)
        places = places[:, None, :, None] * length + even[:, None]
        places = places.reshape(len(places) * len(even), -1)
    x = x.reshape(*x.shape[:-axes], -1)
    indexes = jnp.asarray(places)[np.arange(len(places)), x[..., places].argmax(-1)]
    return jnp.take_along_axis(x, indexes, -1), indexes


def _average_pool(
    context: Context,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Result:
    windows = _windows(context, x, size, stride, padding)
    counts = np.ones((), np.float32)  # Of the elements in each window, axis by axis.
    for window in windows:
        starts = np.arange(window.positions, dtype=np.float32) * window.stride - window.padding
        margin = window.padding if count_include_pad else 0
        ends = np.minimum(starts + window.size, window.length + margin)
        counts = counts[..., None] * (ends - np.maximum(starts, -margin))
    divisor = counts if np.ptp(counts) else counts.item(0)
    return _pool(x, lax.add, 0.0, windows) / (divisor_override or divisor)


def _along_last_axes(x: Array, matrices: list[np.ndarray]) -> Array:
    """Multiplies each of the last axes by its matrix."""
    for matrix in matrices:  # Each pass takes the first of those axes, and leaves it at the end.
        x = jnp.matmul(jnp.moveaxis(x, -len(matrices), -1), matrix, precision="highest")
    return x


def _adaptive_average_pool(x: Array, sizes: Sizes) -> Result:
    def averaging_matrix(length: int, count: int) -> np.ndarray:
        matrix = np.zeros((length, count))
        for column, span in enumerate(_adaptive_spans(length, count)):
            matrix[span, column] = 1 / len(span)
        return matrix

    return _along_last_axes(x, list(map(averaging_matrix, x.shape[-len(sizes) :], sizes)))


def _resize(context: Context, x: Array, *options: Any) -> Result:
    """Resizes each axis by itself: with a matrix, or for "nearest" by picking elements."""
    if any(isinstance(option, float) for option in options):
        raise NotImplementedError("a resizing that isn't called by interpolate")
    operator = context.node.target
    lengths = x.shape[2:]
    matrices = [_resizing_matrix(operator, options, lengths, axis) for axis in range(len(lengths))]
    if "nearest" not in str(operator):
        return _along_last_axes(x, matrices)
    for axis, matrix in enumerate(matrices, start=2):
        sources = matrix.argmax(0)
        times = len(sources) // x.shape[axis]
        is_repetition = np.array_equal(sources, np.repeat(np.arange(x.shape[axis]), times))
        x = jnp.repeat(x, times, axis) if is_repetition else jnp.take(x, sources, axis)
    return x


def _resizing_matrix(operator: Any, options: Sequence[Any], lengths: Sizes, axis: int) -> Any:
    """The weights with which an operator resizes one axis, from PyTorch resizing an identity."""

    def on_this_axis(own: Any, elsewhere: Any) -> list[Any]:
        return [own if each == axis else elsewhere for each in range(len(lengths))]

    def only_this_axis(option: Any) -> Any:
        if not isinstance(option, list | tuple):
            return option
        is_scale = isinstance(option[axis], float)  # Otherwise it is the new length.
        return on_this_axis(option[axis], 1.0 if is_scale else 2)

    # Each row of the identity is a channel. The other axes get a length of 2, since PyTorch's
    # antialiasing goes wrong at 1.
    length = lengths[axis]
    identity = torch.eye(length).reshape(1, length, *on_this_axis(length, 1))
    resized = operator(identity.repeat(1, 1, *on_this_axis(1, 2)), *map(only_this_axis, options))
    return resized[0, :, *on_this_axis(slice(None), 0)].numpy()


def _affine(y: Array, weight: Array | None, bias: Array | None) -> Array:
    """Scales and shifts `y` along its last axes."""
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _normalized_channels(
    x: Array,
    mean: Array | float,
    variance: Array | float,
    eps: float,
    weight: Array | None,
    bias: Array | None,
) -> Result:
    """Normalizes `x`, then scales and shifts it along its second axis."""
    y = (x - mean) * lax.rsqrt(variance + eps)
    return _affine(y.swapaxes(1, -1), weight, bias).swapaxes(1, -1)


def _batch_norm(
    context: Context, x: Array, weight: Array | None, bias: Array | None, *rest: Any
) -> Result:
    """Returns the output, two saved statistics that are left out, and the new running ones.

    The operator has three forms. Before the momentum and the epsilon, they take the running mean
    and variance, or the flag `training`, or both.
    """
    *optional, momentum, eps = rest
    running = optional[:2] if len(optional) > 1 else []
    training = optional[-1] is True
    per_channel = (-1, *[1] * (x.ndim - 2))
    if not training:
        mean, variance = (statistic.reshape(per_channel) for statistic in running)
        return _normalized_channels(x, mean, variance, eps, weight, bias), None, None, *running

    x = trees.widen(x)
    axes = (0, *range(2, x.ndim))
    is_real = context.real(axes)
    count = x[:, 0].size if is_real is None else is_real.sum() * (x[:, 0].size // is_real.size)
    # An instance norm is exported as a batch norm of one example, with the batch in its channels.
    if running and is_real is None and len(x) == 1 and context.real([1]) is not None:
        raise NotImplementedError("an instance norm with running statistics")
    mean = x.mean(axes, where=is_real)
    variance = x.var(axes, where=is_real)
    unbiased_variance = variance * count / jnp.maximum(count - 1, 1)
    updated = [old + momentum * (new - old) for old, new in zip(running, (mean, unbiased_variance))]
    mean = mean.reshape(per_channel)
    variance = variance.reshape(per_channel)
    return _normalized_channels(x, mean, variance, eps, weight, bias), None, None, *updated


def _standardize(x: Array, axes: int | Sizes, eps: float) -> Result:
    x = trees.widen(x)
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + eps)


def _group_norm(x: Array, weight: Array | None, bias: Array | None, *rest: Any) -> Result:
    *_sizes, groups, eps = rest
    y = _standardize(x.reshape(len(x), groups, -1), -1, eps).reshape(x.shape)
    return (_normalized_channels(y, mean=0, variance=1.0, eps=0, weight=weight, bias=bias),)


def _layer_norm(
    x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float
) -> Result:
    last_axes = tuple(range(-len(shape), 0))
    return (_affine(_standardize(x, last_axes, eps), weight, bias),)


def _dropout(context: Context, x: Array, rate: float, training: bool | None) -> Result:
    """Returns the output and the mask. As in PyTorch, a `training` of `None` means true."""
    if training is False:
        return x, None
    keep_rate = 1 - rate
    kept = jax.random.bernoulli(context.key(), keep_rate, x.shape)
    if x.size >= _LARGE_MASK:  # Otherwise XLA keeps eight bytes of each draw for the backward pass.
        kept = lax.optimization_barrier(kept)
    return jnp.where(kept, x / (keep_rate or 1), 0), kept


PLAIN: Rules = {
    "_adaptive_avg_pool2d": _adaptive_average_pool,
    "_adaptive_avg_pool3d": _adaptive_average_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    "adaptive_max_pool3d": _adaptive_max_pool,
    "convolution": _convolution,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
}

IN_CONTEXT: Rules = {
    **dict.fromkeys(RESIZINGS, _resize),
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "avg_pool2d": _average_pool,
    "avg_pool3d": _average_pool,
    "max_pool2d_with_indices": _max_pool,
    "max_pool3d_with_indices": _max_pool,
    "native_dropout": _dropout,
}
