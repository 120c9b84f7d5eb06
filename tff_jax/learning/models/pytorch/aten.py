"""PyTorch's core ATen operators in JAX. An operator without a rule is refused.

A rule takes the operator's own arguments. It need only get the elements right, since `run` casts
and reshapes each result to what PyTorch's graph declares. That is why rules ignore `keepdim`.
"""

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
    """Applies an operator's rule, or raises `NotImplementedError` with what can't be run."""
    kwargs = {key: value for key, value in kwargs.items() if key not in _ABOUT_STORAGE}
    if name in IN_CONTEXT:
        result = IN_CONTEXT[name](context, *args, **kwargs)
    elif name in PLAIN:
        result = PLAIN[name](*args, **kwargs)
    else:
        raise NotImplementedError(f"PyTorch's {name}")
    declared = context.node.meta["val"]
    if isinstance(result, tuple | list):
        return [None if x is None else _as_declared(x, like) for x, like in zip(result, declared)]
    return _as_declared(result, declared)


def _as_declared(x: Result, declared: Any) -> Array:
    if declared.is_complex():
        raise NotImplementedError("complex numbers")
    return jnp.asarray(x).astype(jax_dtype(declared.dtype)).reshape(declared.shape)


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Result:
    if rounding_mode is None:
        return a / b
    dtype = jnp.result_type(a, b)
    a, b = lax.stop_gradient(jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype)))
    if not api.is_inexact(a):
        return a // b if rounding_mode == "floor" else lax.div(a, b)
    if rounding_mode == "trunc":
        # Without the barrier XLA would multiply by the reciprocal, which rounds differently.
        return jnp.trunc(a / lax.optimization_barrier(b))
    return jnp.where(b == 0, a / b, a // b)


def _power(x: Array, exponent: Any) -> Result:
    is_whole = isinstance(exponent, int | float) and float(exponent).is_integer()
    return x ** int(exponent) if is_whole else x**exponent


def _add_product(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Result:
    """If `beta` is 0, the bias is left out even where it is NaN."""
    scaled_bias = beta * bias if beta else 0
    return scaled_bias + alpha * (a @ b)


def _axes(x: Array, dim: Any) -> tuple[int, ...]:
    """The axes that a reduction's `dim` means. `None` and an empty list mean all of them."""
    chosen = [dim] if isinstance(dim, int) else dim
    if not chosen or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(axis % x.ndim for axis in chosen)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a rule from one of NumPy's reductions."""
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim))


def _any(x: Array, dim: Any = None, keepdim: bool = False) -> Result:
    """Unlike the other reductions, this one takes an empty list to mean no axis."""
    return x != 0 if dim == [] else x.any(_axes(x, dim))


def _mean(context: Context, x: Array, dim: Any = None, keepdim: bool = False) -> Result:
    axes = _axes(x, dim)
    return x.mean(axes, where=context.real(axes))


def _variance(
    context: Context, x: Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Result:
    axes = _axes(x, dim)
    return x.var(axes, ddof=1 if correction is None else correction, where=context.real(axes))


def _deviation(context: Context, *args: Any, **kwargs: Any) -> Result:
    """The standard deviation. As in PyTorch, its gradient is 0 where all numbers are equal."""
    variance = _variance(context, *args, **kwargs)
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def _with_mean(spread: Callable[..., Result]) -> Callable[..., Result]:
    """Makes the rule that returns a variance or a deviation, and then the mean."""

    def rule(context: Context, x: Array, *dim: Any, **options: Any) -> Result:
        return spread(context, x, *dim, **options), _mean(context, x, *dim)

    return rule


def _softmax(x: Array, dim: int) -> Result:
    """A row that is all masked gives NaN, but no NaN gradient, since attention then replaces it."""
    is_masked = x.max(dim, keepdims=True) == -jnp.inf
    return jnp.where(is_masked, jnp.nan, jax.nn.softmax(jnp.where(is_masked, 0, x), dim))


def _in_float32(softmax: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a rule from a softmax or its logarithm, which computes in at least float32."""
    return lambda x, dim, half_to_float: softmax(trees.widen(jnp.atleast_1d(x)), dim)


def _position(find: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a rule from `argmax` or `argmin`."""
    return lambda x, dim=None, keepdim=False: find(jnp.atleast_1d(x), dim)


def _extreme(find: Callable[..., Any], of_whole: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the rule for `max` or `min`. Along an axis, it also returns the indexes."""

    def rule(x: Array, dim: int | None = None, keepdim: bool = False) -> Result:
        if dim is None:
            return of_whole(x)
        x = jnp.atleast_1d(x)
        index = find(x, dim, keepdims=True)
        return jnp.take_along_axis(x, index, dim), index

    return rule


def _same(x: Array, *_: Any) -> Result:
    """The rule for an operator that only casts, copies or reshapes, which `run` does anyway."""
    return x


def _view(context: Context, x: Array, shape_or_dtype: Any) -> Result:
    if isinstance(shape_or_dtype, list | tuple):
        return x
    dtype = shape_or_dtype
    old_size = context.node.args[0].meta["val"].dtype.itemsize
    if dtype.itemsize != old_size or old_size > 4:  # JAX has narrowed a 64-bit tensor.
        raise NotImplementedError(f"a view of a tensor's bits as {dtype}")
    return lax.stop_gradient(x).view(jax_dtype(dtype))


def _filled(context: Context, _: Any, value: Any) -> Result:
    return jnp.full(context.shape, value)


def _empty(context: Context, *_: Any) -> Result:
    return jnp.zeros(context.shape)


def _uniform(context: Context, *_: Any) -> Result:
    return jax.random.uniform(context.key(), context.shape)


def _normal(context: Context, *_: Any) -> Result:
    return jax.random.normal(context.key(), context.shape)


def _bernoulli(context: Context, x: Array, p: Any = None) -> Result:
    return jax.random.bernoulli(context.key(), x if p is None else p, x.shape)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Result:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


_ABOUT_STORAGE = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_AS_IN_NUMPY = """abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil cos cosh exp exp2 expm1 floor fmod isinf isnan log log10 log1p log2 logical_and
    logical_not logical_or logical_xor maximum minimum remainder round sign sin sinh sqrt tan tanh
    trunc where""".split()
_RESHAPES = "_to_copy _unsafe_view alias clone lift_fresh_copy reshape squeeze unsqueeze".split()

# The rules that take only the operator's arguments.
PLAIN: Rules = {
    **indexing.PLAIN,
    **layers.PLAIN,
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY},
    **{name: getattr(operator, name) for name in "eq ge gt le lt mul ne neg".split()},
    **{name: _reduction(getattr(jnp, name)) for name in ["amax", "amin", "prod", "sum"]},
    **dict.fromkeys(_RESHAPES, _same),
    "_log_softmax": _in_float32(jax.nn.log_softmax),
    "_softmax": _in_float32(_softmax),
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "addmm": _add_product,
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

# The rules that take a `Context` first.
IN_CONTEXT: Rules = {
    **indexing.IN_CONTEXT,
    **layers.IN_CONTEXT,
    "bernoulli": _bernoulli,
    "copy": lambda context, _, source, *rest: jnp.broadcast_to(source, context.shape),
    "empty": _empty,
    "empty_permuted": _empty,
    "empty_strided": _empty,
    "expand": lambda context, x, _, implicit=False: jnp.broadcast_to(x, context.shape),
    "full": _filled,
    "full_like": _filled,
    "mean": _mean,
    "rand": _uniform,
    "rand_like": _uniform,
    "randn": _normal,
    "randn_like": _normal,
    "std": _deviation,
    "std_mean": _with_mean(_deviation),
    "var": _variance,
    "var_mean": _with_mean(_variance),
    "view": _view,
}
