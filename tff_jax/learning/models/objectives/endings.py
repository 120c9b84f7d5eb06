"""Tells from a model's operations whether it ends in a sigmoid or a softmax.

Such a model gives probabilities, where the default loss and the metrics expect logits. The values
can't show that, so this follows the model's jaxpr and notes what kind of value each step makes.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_jax._support.aliases import Tree


class _Kind(enum.Enum):
    """The values on the way to a probability."""

    ONE = enum.auto()  # The constant 1.
    POWER = enum.auto()  # exp(x)
    TOTAL = enum.auto()  # sum(exp(x)), or 1 + exp(x)
    LOG_TOTAL = enum.auto()
    LOG_PROBABILITY = enum.auto()
    PROBABILITY = enum.auto()


_Known = _Kind | None  # `None` is any other value.

# These primitives keep a value's kind. The last three are how a probability is kept off 0 and 1.
_KEEPING = """broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather reshape
    slice split squeeze stack stop_gradient transpose unstack clamp max min""".split()


def are_probabilities(outputs: Callable[[], Tree]) -> bool:
    """Whether `outputs()`, which is only traced, gives one array of probabilities."""
    return _kinds_of_results(jax.make_jaxpr(outputs)().jaxpr, []) == [_Kind.PROBABILITY]


def _kinds_of_results(jaxpr: core.Jaxpr, arguments: Sequence[_Known]) -> list[_Known]:
    known = dict(zip(jaxpr.invars, arguments))

    def kind(var: core.Var | core.Literal) -> _Known:
        if isinstance(var, core.Literal):
            return _Kind.ONE if np.array_equal(var.val, 1) else None
        return known.get(var)

    for equation in jaxpr.eqns:
        operands = list(map(kind, equation.invars))
        bodies = list(core.jaxprs_in_params(equation.params))
        is_call = len(bodies) == 1 and len(bodies[0].invars) == len(operands)
        if is_call:
            known.update(zip(equation.outvars, _kinds_of_results(bodies[0], operands)))
        else:
            known.update(dict.fromkeys(equation.outvars, _kind_of_result(equation, operands)))
    return list(map(kind, jaxpr.outvars))


def _kind_of_result(equation: core.JaxprEqn, operands: list[_Known]) -> _Known:
    match equation.primitive.name, *operands:
        case ("logistic", _) | ("exp", _Kind.LOG_PROBABILITY):
            return _Kind.PROBABILITY
        case ("div", _Kind.POWER | _Kind.ONE, _Kind.TOTAL) | ("sub", _Kind.ONE, _Kind.PROBABILITY):
            return _Kind.PROBABILITY
        case "exp", _:
            return _Kind.POWER
        case ("add", _Kind.POWER, _Kind.ONE) | ("add", _Kind.ONE, _Kind.POWER):
            return _Kind.TOTAL
        case "reduce_sum", _Kind.POWER:
            return _Kind.TOTAL
        case "log", _Kind.TOTAL:
            return _Kind.LOG_TOTAL
        case "sub", _, _Kind.LOG_TOTAL:
            return _Kind.LOG_PROBABILITY
    return _common_kind(equation, operands) if equation.primitive.name in _KEEPING else None


def _common_kind(equation: core.JaxprEqn, operands: list[_Known]) -> _Known:
    """The kind that all the operands have, not counting integer indexes and scalar bounds."""
    if len(operands) == 1:
        return operands[0]
    types: list[Any] = [var.aval for var in equation.invars]
    kinds = {
        kind
        for kind, array in zip(operands, types)
        if array.shape and jnp.issubdtype(array.dtype, jnp.floating)
    }
    return kinds.pop() if len(kinds) == 1 else None
