"""PyTorch's core ATen operators in JAX. An operator without a rule is refused."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array
Sizes = Sequence[int]
Result = Any  # An array, or a tuple of them, as the operator gives.


class Context(NamedTuple):
    result: Any  # PyTorch's own account of the result's shape and dtype.
    mask: jax.Array
    key: Callable[[], jax.Array]


def run(target: Any, context: Context, args: Any, kwargs: dict[str, Any]) -> Result:
    if target is operator.getitem:
        return args[0][args[1]]
    name = getattr(target, "__name__", str(target)).partition(".")[0]
    kwargs = {k: v for k, v in kwargs.items() if k not in _ABOUT_STORAGE}
    if name.startswith("_assert"):
        return None
    if name in _IN_CONTEXT:
        result = _IN_CONTEXT[name](context, *args, **kwargs)
    elif name in _PLAIN:
        result = _PLAIN[name](*args, **kwargs)
    else:
        raise NotImplementedError(f"PyTorch's {name}")
    if isinstance(result, tuple | list):
        return result
    declared = jnp.dtype(str(context.result.dtype).removeprefix("torch."))
    dtype = jax.dtypes.canonicalize_dtype(declared)
    return jnp.asarray(result).astype(dtype).reshape(context.result.shape)


def _each(values: Sizes, count: int) -> list[int]:
    return list(values) * (count // len(values))


def _convolution(x: Array, w: Array, bias: Array | None, *options: Any) -> Result:
    stride, padding, dilation = (_each(option, x.ndim - 2) for option in options[:3])
    transposed, _, groups = options[3:]
    if transposed:
        raise NotImplementedError("a transposed convolution")
    pairs = [(p, p) for p in padding]
    y = lax.conv_general_dilated(x, w, stride, pairs, None, dilation, feature_group_count=groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _pool(
    x: Array, start: Any, op: Any, window: Sizes, stride: Sizes, padding: Sizes, ceil: bool
) -> Result:
    if ceil:
        raise NotImplementedError("pooling with ceil_mode")
    lead = [1] * (x.ndim - 2)
    pairs = [(0, 0)] * len(lead) + [(p, p) for p in _each(padding, 2)]
    window, stride = lead + _each(window, 2), lead + _each(stride or window, 2)
    return lax.reduce_window(x, start, op, window, stride, pairs)


def _max_pool(
    x: Array,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> Result:
    if max(dilation) > 1:
        raise NotImplementedError("dilated pooling")
    return (_pool(x, -jnp.inf, lax.max, window, stride, padding, ceil),)


def _average_pool(
    x: Array,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Result:
    def total(x: Array) -> Result:
        return _pool(x, 0.0, lax.add, window, stride, padding, ceil)

    count = math.prod(_each(window, 2)) if counts_padding else total(jnp.ones_like(x))
    return total(x) / (divisor or count)


def _adaptive_average_pool(x: Array, sizes: Sizes) -> Result:
    for size in sizes:  # Each pass pools one axis, and moves it to the end.
        length, places = x.shape[-2], np.arange(x.shape[-2])[:, None]
        bins = np.arange(size)
        inside = (places >= bins * length // size) & (places < -(-(bins + 1) * length // size))
        x = jnp.matmul(x.swapaxes(-1, -2), inside / inside.sum(0), precision="highest")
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
    real = jnp.ones(len(x), bool)  # Instance norm comes here with all examples as one.
    if len(x) % len(context.mask) == 0:
        real = jnp.repeat(context.mask, len(x) // len(context.mask))
    elif running:
        raise NotImplementedError("running statistics without the examples on the first axis")
    where, count = real.reshape(-1, *[1] * (x.ndim - 1)), real.sum() * math.prod(x.shape[2:])
    mean, variance = x.mean(axes, where=where), x.var(axes, where=where)
    seen = mean, variance * count / jnp.maximum(count - 1, 1)
    updated = [old + momentum * (new - old) for old, new in zip(running, seen)]
    y = _scaled(x, mean.reshape(shape), variance.reshape(shape), eps, weight, bias)
    return y, None, None, *updated


def _standardize(x: Array, axes: int | Sizes, eps: float) -> Result:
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
    return jnp.where(kept, x / ((1 - rate) or 1), 0), kept


def _embedding(
    table: Array, indexes: Array, padding: int = -1, scaled: bool = False, *_: Any
) -> Result:
    if scaled:
        raise NotImplementedError("an embedding with scale_grad_by_freq")
    rows = table.at[indexes].get(mode="fill")
    return jnp.where((indexes == padding)[..., None], lax.stop_gradient(rows), rows)


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Result:
    return lax.slice_in_dim(x, *slice(start, end, step).indices(x.shape[dim]), axis=dim % x.ndim)


def _pad(x: Array, widths: Sizes, value: Any = 0) -> Result:
    pairs = [(widths[i], widths[i + 1], 0) for i in range(0, len(widths), 2)][::-1]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs)


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Result:
    return a / b if rounding_mode is None else getattr(jnp, rounding_mode)(a / b)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False, **options: Any) -> Result:
        axis = dim if isinstance(dim, int | None) else tuple(dim) or None
        return function(x, axis=axis, **options)

    return reduce


def _extreme(find: Callable[..., Any], whole: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, dim: int | None = None, keepdim: bool = False) -> Result:
        if dim is None:
            return whole(x)
        index = find(x, dim, keepdims=True)
        pair = jnp.take_along_axis(x, index, dim), index
        return pair if keepdim else tuple(y.squeeze(dim) for y in pair)

    return reduce


def _same(x: Array, *_: Any) -> Result:
    """`run` casts and reshapes each result as PyTorch says."""
    return x


_ABOUT_STORAGE = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_AS_IN_NUMPY = (
    "abs cos exp expm1 log log1p logical_and logical_not logical_or maximum minimum reciprocal "
    "sign sin sqrt tanh where"
)
_AS_OPERATORS = "eq ge gt le lt mul ne neg pow"
_RESHAPES = "_to_copy _unsafe_view alias clone reshape squeeze unsqueeze view"

_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(operator, name) for name in _AS_OPERATORS.split()},
    **dict.fromkeys(_RESHAPES.split(), _same),
    **{
        name: _reduction(getattr(jnp, name))
        for name in ["amax", "amin", "any", "argmax", "mean", "sum"]
    },
    "_adaptive_avg_pool2d": _adaptive_average_pool,
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "add": lambda a, b, alpha=1: a + alpha * b,
    "addmm": lambda bias, a, b, beta=1, alpha=1: beta * bias + alpha * (a @ b),
    "arange": jnp.arange,
    "avg_pool2d": _average_pool,
    "bmm": jnp.matmul,
    "cat": lambda parts, dim=0: jnp.concatenate([p for p in parts if p.shape != (0,)], dim),
    "clamp": jnp.clip,
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "detach": lax.stop_gradient,
    "div": _divide,
    "elu": lambda x, alpha=1, scale=1, k=1: (
        scale * jnp.where(x > 0, x, alpha * jnp.expm1(k * jnp.minimum(x, 0)))
    ),
    "embedding": _embedding,
    "erf": jax.scipy.special.erf,
    "flip": jnp.flip,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "index": lambda x, indexes: x[tuple(slice(None) if i is None else i for i in indexes)],
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "max": _extreme(jnp.argmax, jnp.max),
    "max_pool2d_with_indices": _max_pool,
    "min": _extreme(jnp.argmin, jnp.min),
    "mm": jnp.matmul,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "permute": jnp.transpose,
    "relu": jax.nn.relu,
    "repeat": jnp.tile,
    "rsqrt": lax.rsqrt,
    "scalar_tensor": _same,
    "select": lambda x, dim, index: lax.index_in_dim(x, index, dim % x.ndim),
    "sigmoid": jax.nn.sigmoid,
    "slice": _slice,
    "split_with_sizes": lambda x, sizes, dim=0: jnp.split(x, np.cumsum(sizes)[:-1], dim),
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "var": _reduction(
        lambda x, axis, correction=1: x.var(axis, ddof=1 if correction is None else correction)
    ),
}

_IN_CONTEXT: dict[str, Callable[..., Any]] = {
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "bernoulli": lambda context, x, p=None: jax.random.bernoulli(
        context.key(), x if p is None else p, x.shape
    ),
    "copy": lambda context, _, source: jnp.broadcast_to(source, context.result.shape),
    "empty": lambda context, *_: jnp.zeros(context.result.shape),
    "expand": lambda context, x, _: jnp.broadcast_to(x, context.result.shape),
    "full": lambda context, _, value: jnp.full(context.result.shape, value),
    "full_like": lambda context, _, value: jnp.full(context.result.shape, value),
    "native_dropout": _dropout,
    "rand": lambda context, *_: jax.random.uniform(context.key(), context.result.shape),
}
