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
    """Returns bfloat16, or `None` for a model that computes as it was written.

    The dtype may be given by its name, or as JAX's, NumPy's or PyTorch's.
    """
    name = getattr(compute_dtype, "__name__", str(compute_dtype)).removeprefix("torch.")
    if name in ("None", "float32"):
        return None
    if name == "bfloat16":
        return np.dtype(jnp.bfloat16)
    message = f"compute_dtype must be bfloat16 or float32, got {name}."
    if name == "float16":
        message += " In float16, small gradients would vanish unnoticed."
    raise ValueError(message)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Casts the floating-point leaves of a tree, and leaves the others alone."""
    return jax.tree.map(lambda x: x.astype(dtype) if _is_float(x) else x, tree)


def computed_in(
    dtype: np.dtype | None, forward: Callable[[Tree, Tree], Tree], params: Tree, x: Tree
) -> tuple[Tree, Tree]:
    """Runs `forward(params, x)` in `dtype`. Returns its outputs, in float32, and its state.

    Casting the arguments is not enough, because a float32 constant in the model would widen all
    that follows it. So the model's matrix products and convolutions are narrowed too.
    """
    if dtype is None:
        return forward(params, x)

    def run(params: Tree, x: Tree) -> tuple[Tree, Tree]:
        return _with_narrow_products(lambda params: forward(params, x), params, dtype)

    try:
        outputs, state = run(*cast((params, x), dtype))
    except (TypeError, ValueError):
        # Some operations refuse to mix such a constant with narrow values. The arguments then
        # stay wide, and only the products are narrowed.
        outputs, state = run(*cast((params, x), np.float32))
    return cast(outputs, np.float32), state


def _is_float(x: object) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def _with_narrow_products(function: Callable[[Tree], Tree], params: Tree, dtype: np.dtype) -> Tree:
    """Calls `function(params)`, with each product that depends on `params` computed in `dtype`.

    Other products, such as those that make a table of positions, keep their precision.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(params)
    from_params = set(traced.jaxpr.invars)
    equations = []
    for equation in traced.jaxpr.eqns:
        if any(isinstance(var, core.Var) and var in from_params for var in equation.invars):
            from_params.update(equation.outvars)
            equation = _narrow_equation(equation, dtype)
        equations.append(equation)
    narrow = core.ClosedJaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)
    results = core.jaxpr_as_fun(narrow)(*jax.tree.leaves(params))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _narrow_equation(equation: core.JaxprEqn, dtype: np.dtype) -> core.JaxprEqn:
    """Rewrites a product, or the products inside an equation, to compute in `dtype`.

    The same types go in and come out as before. XLA fuses the casts into their neighbours.
    """
    if equation.primitive not in _PRODUCTS:
        params = {name: _narrow_inside(value, dtype) for name, value in equation.params.items()}
        return equation.replace(params=params)

    types: list[Any] = [var.aval for var in (*equation.invars, *equation.outvars)]
    left, right, result = types
    if not all(map(_is_float, types)) or left.dtype == right.dtype == dtype:
        return equation

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        options = equation.params | {"precision": None, "preferred_element_type": dtype}
        narrow = equation.primitive.bind(a.astype(dtype), b.astype(dtype), **options)
        return narrow.astype(result.dtype)

    # Under `jit`, the casts and the product are one equation, which can take the old one's place.
    (call,) = jax.make_jaxpr(jax.jit(product))(left, right).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _narrow_inside(value: Any, dtype: np.dtype) -> Any:
    """Narrows an equation's parameter if it is the body of a loop, a branch or a call."""
    if type(value) is tuple:
        return tuple(_narrow_inside(each, dtype) for each in value)
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_narrow_equation(each, dtype) for each in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_narrow_inside(value.jaxpr, dtype))
    return value
