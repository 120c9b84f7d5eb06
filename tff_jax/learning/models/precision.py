"""Mixed precision: a forward pass that computes in bfloat16, around float32 weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import DTypeLike

from tff_jax._support.aliases import Tree

_PRODUCTS = lax.dot_general_p, lax.conv_general_dilated_p


def checked(compute_dtype: DTypeLike | None) -> np.dtype | None:
    """bfloat16, or `None` for a model that computes as it was written."""
    name = getattr(compute_dtype, "__name__", str(compute_dtype)).removeprefix("torch.")
    if name in ("None", "float32"):
        return None
    if name != "bfloat16":
        reason = " In float16, small gradients would vanish unnoticed." * (name == "float16")
        raise ValueError(f"compute_dtype must be bfloat16 or float32, got {name}.{reason}")
    return np.dtype(jnp.bfloat16)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Only what is floating point changes."""
    return jax.tree.map(lambda x: x.astype(dtype) if _is_float(x) else x, tree)


def _is_float(x: object) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def computed_in(
    dtype: np.dtype | None, forward: Callable[[Tree, Tree], Tree], params: Tree, x: Tree
) -> tuple[Tree, Tree]:
    """The outputs, in float32, and the state of `forward` on `params` and `x` in `dtype`.

    A float32 constant in a model would widen all that follows it, so the model's products and
    convolutions are narrowed too. If such a constant keeps it from being traced in `dtype`, only
    those are.
    """
    if dtype is None:
        return forward(params, x)

    def run(params: Tree, x: Tree) -> tuple[Tree, Tree]:
        return _with_narrow_products(lambda params: forward(params, x), params, dtype)

    try:
        outputs, state = run(*cast((params, x), dtype))
    except (TypeError, ValueError):
        outputs, state = run(*cast((params, x), np.float32))
    return cast(outputs, np.float32), state


def _with_narrow_products(function: Callable[[Tree], Tree], params: Tree, dtype: np.dtype) -> Tree:
    """Products that don't depend on `params`, such as a table of positions, stay as they are."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(params)
    learned, equations = set(traced.jaxpr.invars), []
    for equation in traced.jaxpr.eqns:
        if any(isinstance(var, core.Var) and var in learned for var in equation.invars):
            learned.update(equation.outvars)
            equation = _narrow_equation(equation, dtype)
        equations.append(equation)
    narrow = core.ClosedJaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)
    results = core.jaxpr_as_fun(narrow)(*jax.tree.leaves(params))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _narrow_equation(equation: core.JaxprEqn, dtype: np.dtype) -> core.JaxprEqn:
    """The same types go in and come out, so XLA fuses the casts into their neighbours."""
    if equation.primitive not in _PRODUCTS:
        params = {name: _narrow_inside(value, dtype) for name, value in equation.params.items()}
        return equation.replace(params=params)
    avals: list[Any] = [var.aval for var in (*equation.invars, *equation.outvars)]
    if not all(map(_is_float, avals)) or avals[0].dtype == avals[1].dtype == dtype:
        return equation

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        options = equation.params | {"precision": None, "preferred_element_type": dtype}
        result = equation.primitive.bind(a.astype(dtype), b.astype(dtype), **options)
        return result.astype(avals[2].dtype)

    (call,) = jax.make_jaxpr(jax.jit(product))(*avals[:2]).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _narrow_inside(value: Any, dtype: np.dtype) -> Any:
    """A parameter of an equation, which may be the body of a loop, a branch or a call."""
    if type(value) is tuple:
        return tuple(_narrow_inside(each, dtype) for each in value)
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_narrow_equation(each, dtype) for each in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_narrow_inside(value.jaxpr, dtype))
    return value
