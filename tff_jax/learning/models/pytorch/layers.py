"""PyTorch's convolutions, pooling, resizing, normalization and dropout in JAX."""

from collections.abc import Sequence
from typing import Any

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
_LARGE_MASK = 1 << 16


def _each(values: Sizes, count: int) -> list[int]:
    return list(values) * (count // len(values))


def _convolution(x: Array, w: Array, bias: Array | None, *options: Any) -> Result:
    stride, padding, dilation, extra = (_each(options[i], x.ndim - 2) for i in (0, 1, 2, 4))
    pairs, spacing, groups = [(p, p) for p in padding], None, options[5]
    if options[3]:  # A transposed one is a plain one, of the input spread out by the stride.
        w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
        w = jnp.flip(w.reshape(-1, *w.shape[2:]), range(2, x.ndim))
        ends = [d * (k - 1) - p for d, k, p in zip(dilation, w.shape[2:], padding)]
        pairs, spacing, stride = [(p, p + e) for p, e in zip(ends, extra)], stride, [1] * len(ends)
    y = lax.conv_general_dilated(x, w, stride, pairs, spacing, dilation, feature_group_count=groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _pool(
    context: Context, x: Array, op: Any, window: Sizes, stride: Sizes, padding: Sizes
) -> Result:
    """With `ceil_mode`, the last windows reach past the padding."""
    count = _pooled_axes(context)
    window, stride, padding = (_each(each, count) for each in (window, stride or window, padding))
    sizes = zip(x.shape[-count:], context.shape[-count:], window, stride, padding)
    pairs = [(p, max(p, (new - 1) * s + w - old - p)) for old, new, w, s, p in sizes]
    lead, start = [1] * (x.ndim - count), -jnp.inf if op is lax.max else 0.0
    return lax.reduce_window(
        x, start, op, lead + window, lead + stride, [(0, 0)] * len(lead) + pairs
    )


def _pooled_axes(context: Context) -> int:
    return 3 if "3d" in str(context.node.target) else 2


def _max_pool(
    context: Context,
    x: Array,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> Result:
    if max(dilation) == 1 and not any(u.args[1] and u.users for u in context.node.users):
        return (_pool(context, x, lax.max, window, stride, padding),)
    count, windows = _pooled_axes(context), []
    options = (_each(each, count) for each in (window, stride or window, padding, dilation))
    for old, new, w, s, p, d in zip(x.shape[-count:], context.shape[-count:], *options):
        spans = (range(start, start + w * d, d) for start in range(-p, new * s - p, s))
        windows.append([[place for place in span if 0 <= place < old] for span in spans])
    return _largest(x, windows)


def _adaptive_max_pool(x: Array, sizes: Sizes) -> Result:
    pairs = zip(x.shape[-len(sizes) :], sizes)
    return _largest(
        x, [[range(i * n // m, -(-(i + 1) * n // m)) for i in range(m)] for n, m in pairs]
    )


def _largest(x: Array, windows: Sequence[Sequence[Sizes]]) -> Result:
    """The first largest value of each window, and its index. The last axes each have windows."""
    places = np.zeros((1, 1), np.int32)  # For each window, its elements.
    for length, own in zip(x.shape[-len(windows) :], windows):
        even = np.array([np.resize(each, max(map(len, own))) for each in own], np.int32)
        places = places[:, None, :, None] * length + even[:, None]
        places = places.reshape(len(places) * len(even), -1)
    x = x.reshape(*x.shape[: -len(windows)], -1)
    found = jnp.asarray(places)[np.arange(len(places)), x[..., places].argmax(-1)]
    return jnp.take_along_axis(x, found, -1), found


def _average_pool(
    context: Context,
    x: Array,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Result:
    count, counts = _pooled_axes(context), np.ones((), np.float32)
    options = (_each(each, count) for each in (window, stride or window, padding))
    for old, new, w, s, p in zip(x.shape[-count:], context.shape[-count:], *options):
        starts, margin = np.arange(new, dtype=np.float32) * s - p, p * counts_padding
        inside = np.minimum(starts + w, old + margin) - np.maximum(starts, -margin)
        counts = counts[..., None] * inside
    divisors = counts if np.ptp(counts) else counts.item(0)
    return _pool(context, x, lax.add, window, stride, padding) / (divisor or divisors)


def _along_last_axes(x: Array, matrices: list[np.ndarray]) -> Array:
    for matrix in matrices:  # Each pass takes one axis, and moves it to the end.
        x = jnp.matmul(jnp.moveaxis(x, -len(matrices), -1), matrix, precision="highest")
    return x


def _adaptive_average_pool(x: Array, sizes: Sizes) -> Result:
    def matrix(length: int, size: int) -> np.ndarray:
        places, bins = np.arange(length)[:, None], np.arange(size)
        inside = (places >= bins * length // size) & (places < -(-(bins + 1) * length // size))
        return inside / inside.sum(0)

    return _along_last_axes(x, list(map(matrix, x.shape[-len(sizes) :], sizes)))


def _resize(context: Context, x: Array, *options: Any) -> Result:
    """Each axis is resized by itself, so PyTorch gives its weights by resizing an identity."""
    if any(isinstance(each, float) for each in options):
        raise NotImplementedError("a resizing that isn't called by interpolate")

    def matrix(axis: int, length: int) -> np.ndarray:
        def per_axis(own: Any, other: Any) -> list[Any]:
            return [own if i == axis else other for i in range(x.ndim - 2)]

        def for_this_axis(option: Any) -> Any:
            if not isinstance(option, list | tuple):
                return option
            is_scale = isinstance(option[axis], float)
            return per_axis(option[axis], 1.0 if is_scale else 2)

        # The other axes keep a length of 2, since PyTorch's antialiasing goes wrong at 1.
        identity = torch.eye(length).reshape(1, length, *per_axis(length, 1))
        resized = context.node.target(
            identity.repeat(1, 1, *per_axis(1, 2)), *map(for_this_axis, options)
        )
        return resized[0, :, *per_axis(slice(None), 0)].numpy()

    matrices = [matrix(*each) for each in enumerate(x.shape[2:])]
    if "nearest" not in str(context.node.target):
        return _along_last_axes(x, matrices)
    for axis, sources in enumerate((each.argmax(0) for each in matrices), 2):
        times = len(sources) // x.shape[axis]
        is_even = np.array_equal(sources, np.repeat(np.arange(x.shape[axis]), times))
        x = jnp.repeat(x, times, axis) if is_even else jnp.take(x, sources, axis)
    return x


def _scaled(
    x: Array,
    mean: Array | float,
    variance: Array | float,
    eps: float,
    weight: Array | None,
    bias: Array | None,
) -> Result:
    """Normalizes `x`, then scales and shifts it along its second axis."""
    y = ((x - mean) * lax.rsqrt(variance + eps)).swapaxes(1, -1)
    return (y * (1 if weight is None else weight) + (0 if bias is None else bias)).swapaxes(1, -1)


def _batch_norm(
    context: Context, x: Array, weight: Array | None, bias: Array | None, *rest: Any
) -> Result:
    """Serves the forms with and without running statistics, and with and without `training`."""
    *given, momentum, eps = rest
    running = given[:2] if len(given) > 1 else []
    shape, axes = (-1, *[1] * (x.ndim - 2)), (0, *range(2, x.ndim))
    if given[-1] is not True:
        mean, variance = (statistic.reshape(shape) for statistic in running)
        return _scaled(x, mean, variance, eps, weight, bias), None, None, *running
    x, real = trees.widen(x), context.real(axes)
    count = x[:, 0].size if real is None else real.sum() * (x[:, 0].size // real.size)
    if running and real is None and len(x) == 1 and context.real([1]) is not None:
        raise NotImplementedError("an instance norm with running statistics")
    mean, variance = x.mean(axes, where=real), x.var(axes, where=real)
    seen = mean, variance * count / jnp.maximum(count - 1, 1)
    updated = [old + momentum * (new - old) for old, new in zip(running, seen)]
    y = _scaled(x, mean.reshape(shape), variance.reshape(shape), eps, weight, bias)
    return y, None, None, *updated


def _standardize(x: Array, axes: int | Sizes, eps: float) -> Result:
    x = trees.widen(x)
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + eps)


def _group_norm(x: Array, weight: Array | None, bias: Array | None, *sizes: Any) -> Result:
    groups, eps = sizes[3:]
    y = _standardize(x.reshape(len(x), groups, -1), -1, eps)
    return (_scaled(y.reshape(x.shape), 0, 1.0, 0, weight, bias),)


def _layer_norm(
    x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float
) -> Result:
    y = _standardize(x, tuple(range(-len(shape), 0)), eps)
    return (y * (1 if weight is None else weight) + (0 if bias is None else bias),)


def _dropout(context: Context, x: Array, rate: float, training: bool | None) -> Result:
    if training is False:
        return x, None
    kept = jax.random.bernoulli(context.key(), 1 - rate, x.shape)
    if x.size >= _LARGE_MASK:  # Or XLA keeps eight bytes of each draw for the backward pass.
        kept = lax.optimization_barrier(kept)
    return jnp.where(kept, x / ((1 - rate) or 1), 0), kept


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
