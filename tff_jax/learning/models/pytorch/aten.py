"""PyTorch's core ATen operators in JAX. An operator without a rule is refused."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tff_jax._support import trees
from tff_jax.learning.models.pytorch import indexing, layers
from tff_jax.learning.models.pytorch.context import Context, Result, Rules
from tff_jax.learning.models.pytorch.tensors import jax_dtype
from tff_jax_executor import api


def run(name: str, context: Context, args: Any, kwargs: dict[str, Any]) -> Result:
    kwargs = {k: v for k, v in kwargs.items() if k not in _ABOUT_STORAGE}
    if name in IN_CONTEXT:
        result = IN_CONTEXT[name](context, *args, **kwargs)
    elif name in PLAIN:
        result = PLAIN[name](*args, **kwargs)
    else:
        raise NotImplementedError(f"PyTorch's {name}")
    declared = context.node.meta["val"]
    if isinstance(result, tuple | list):
        return [None if x is None else _as(like, x) for x, like in zip(result, declared)]
    return _as(declared, result)


def _as(declared: Any, x: Result) -> Array:
    if declared.is_complex():
        raise NotImplementedError("complex numbers")
    return jnp.asarray(x).astype(jax_dtype(declared.dtype)).reshape(declared.shape)


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Result:
    if rounding_mode is None:
        return a / b
    a, b = lax.stop_gradient(
        jnp.broadcast_arrays(*(jnp.asarray(x, jnp.result_type(a, b)) for x in (a, b)))
    )
    if not api.is_inexact(a):
        return a // b if rounding_mode == "floor" else lax.div(a, b)
    if rounding_mode == "trunc":
        return jnp.trunc(a / lax.optimization_barrier(b))  # Not by the reciprocal, which rounds.
    return jnp.where(b == 0, a / b, a // b)


def _power(x: Array, exponent: Any) -> Result:
    is_whole = isinstance(exponent, int | float) and float(exponent).is_integer()
    return x ** int(exponent) if is_whole else x**exponent


def _axes(x: Array, dim: Any) -> tuple[int, ...]:
    chosen = [dim] if isinstance(dim, int) else dim
    return tuple(axis % x.ndim for axis in chosen) if chosen and x.ndim else tuple(range(x.ndim))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim))


def _any(x: Array, dim: Any = None, keepdim: bool = False) -> Result:
    return x != 0 if dim == [] else x.any(_axes(x, dim))


def _mean(context: Context, x: Array, dim: Any = None, keepdim: bool = False) -> Result:
    return x.mean(_axes(x, dim), where=context.real(_axes(x, dim)))


def _variance(
    context: Context, x: Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Result:
    axes = _axes(x, dim)
    return x.var(axes, ddof=1 if correction is None else correction, where=context.real(axes))


def _deviation(context: Context, *args: Any, **kwargs: Any) -> Result:
    """Of equal numbers, its gradient is 0."""
    variance = _variance(context, *args, **kwargs)
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def _with_mean(spread: Callable[..., Result]) -> Callable[..., Result]:
    return lambda *args, **kwargs: (spread(*args, **kwargs), _mean(*args[:3]))


def _softmax(x: Array, dim: int) -> Result:
    """Attention replaces a row that is all masked, whose NaN must then reach no gradient."""
    is_empty = x.max(dim, keepdims=True) == -jnp.inf
    return jnp.where(is_empty, jnp.nan, jax.nn.softmax(jnp.where(is_empty, 0, x), dim))


def _position(find: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: find(jnp.atleast_1d(x), dim)


def _extreme(find: Callable[..., Any], whole: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, dim: int | None = None, keepdim: bool = False) -> Result:
        if dim is None:
            return whole(x)
        index = find(x := jnp.atleast_1d(x), dim, keepdims=True)
        return jnp.take_along_axis(x, index, dim), index

    return reduce


def _normalizing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim, _: function(trees.widen(jnp.atleast_1d(x)), dim)


def _same(x: Array, *_: Any) -> Result:
    """`run` casts and reshapes each result as PyTorch says."""
    return x


def _view(context: Context, x: Array, form: Any) -> Result:
    if isinstance(form, list | tuple):
        return x
    if not form.itemsize == context.node.args[0].meta["val"].dtype.itemsize <= 4:
        raise NotImplementedError(f"a view of a tensor's bits as {form}")
    return lax.stop_gradient(x).view(jax_dtype(form))


def _filled(context: Context, _: Any, value: Any) -> Result:
    return jnp.full(context.shape, value)


def _elu(x: Array, alpha: float = 1, scale: float = 1, k: float = 1) -> Result:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(k * jnp.where(x > 0, 0, x)))


_ABOUT_STORAGE = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_AS_IN_NUMPY = """abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil cos cosh exp exp2 expm1 floor fmod isinf isnan log log10 log1p log2 logical_and
    logical_not logical_or logical_xor maximum minimum remainder round sign sin sinh sqrt tan tanh
    trunc where""".split()
_RESHAPES = "_to_copy _unsafe_view alias clone lift_fresh_copy reshape squeeze unsqueeze".split()

PLAIN: Rules = {
    **indexing.PLAIN,
    **layers.PLAIN,
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY},
    **{name: getattr(operator, name) for name in "eq ge gt le lt mul ne neg".split()},
    **{name: _reduction(getattr(jnp, name)) for name in ["amax", "amin", "prod", "sum"]},
    **dict.fromkeys(_RESHAPES, _same),
    "_log_softmax": _normalizing(jax.nn.log_softmax),
    "_softmax": _normalizing(_softmax),
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "addmm": lambda bias, a, b, beta=1, alpha=1: (beta * bias if beta else 0) + alpha * (a @ b),
    "any": _any,
    "arange": np.arange,
    "argmax": _position(jnp.argmax),
    "argmin": _position(jnp.argmin),
    "bmm": jnp.matmul,
    "clamp": jnp.clip,
    "cumprod": lambda x, dim: jnp.cumprod(jnp.atleast_1d(x), dim),
    "cumsum": lambda x, dim: jnp.cumsum(jnp.atleast_1d(x), dim),
    "detach": lax.stop_gradient,
    "div": _divide,
    "elu": _elu,
    "erf": jax.scipy.special.erf,
    "erfc": jax.scipy.special.erfc,
    "gelu": lambda x, approximate="none": jax.nn.gelu(trees.widen(x), approximate == "tanh"),
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "max": _extreme(jnp.argmax, jnp.max),
    "min": _extreme(jnp.argmin, jnp.min),
    "mm": jnp.matmul,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "relu": jax.nn.relu,
    "rsqrt": lambda x: lax.rsqrt(trees.widen(x)),
    "scalar_tensor": _same,
    "sigmoid": lambda x: jax.nn.sigmoid(trees.widen(x)),
    "sub": lambda a, b, alpha=1: a - alpha * b,
}

IN_CONTEXT: Rules = {
    **indexing.IN_CONTEXT,
    **layers.IN_CONTEXT,
    "bernoulli": lambda context, x, p=None: jax.random.bernoulli(
        context.key(), x if p is None else p, x.shape
    ),
    "copy": lambda context, _, source, *rest: jnp.broadcast_to(source, context.shape),
    "empty": lambda context, *_: jnp.zeros(context.shape),
    "empty_permuted": lambda context, *_: jnp.zeros(context.shape),
    "empty_strided": lambda context, *_: jnp.zeros(context.shape),
    "expand": lambda context, x, _, implicit=False: jnp.broadcast_to(x, context.shape),
    "full": _filled,
    "full_like": _filled,
    "mean": _mean,
    "rand": lambda context, *_: jax.random.uniform(context.key(), context.shape),
    "rand_like": lambda context, *_: jax.random.uniform(context.key(), context.shape),
    "randn": lambda context, *_: jax.random.normal(context.key(), context.shape),
    "randn_like": lambda context, *_: jax.random.normal(context.key(), context.shape),
    "std": _deviation,
    "std_mean": _with_mean(_deviation),
    "var": _variance,
    "var_mean": _with_mean(_variance),
    "view": _view,
}
