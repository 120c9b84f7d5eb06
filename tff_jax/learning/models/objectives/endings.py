"""Tells from a model's operations whether it ends in a sigmoid or a softmax."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_jax._support.aliases import Tree


class _Kind(enum.Enum):
    ONE = enum.auto()
    POWER = enum.auto()  # exp(x)
    TOTAL = enum.auto()  # Of powers, or of a power and 1.
    LOG_TOTAL = enum.auto()
    LOG_PROBABILITY = enum.auto()
    PROBABILITY = enum.auto()


_Known = _Kind | None

# These leave a value what it was. The last ones are how a probability is kept off 0 and 1.
_KEEPING = """broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather reshape
    slice split squeeze stack stop_gradient transpose unstack clamp max min""".split()


def are_probabilities(outputs: Callable[[], Tree]) -> bool:
    return _results(jax.make_jaxpr(outputs)().jaxpr, []) == [_Kind.PROBABILITY]


def _results(jaxpr: core.Jaxpr, arguments: Sequence[_Known]) -> list[_Known]:
    known = dict(zip(jaxpr.invars, arguments))

    def kind(var: core.Var | core.Literal) -> _Known:
        if isinstance(var, core.Literal):
            return _Kind.ONE if np.array_equal(var.val, 1) else None
        return known.get(var)

    for equation in jaxpr.eqns:
        operands = list(map(kind, equation.invars))
        called = list(core.jaxprs_in_params(equation.params))
        if len(called) == 1 and len(called[0].invars) == len(operands):
            known.update(zip(equation.outvars, _results(called[0], operands)))
        else:
            known.update(dict.fromkeys(equation.outvars, _result(equation, operands)))
    return list(map(kind, jaxpr.outvars))


def _result(equation: core.JaxprEqn, operands: list[_Known]) -> _Known:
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
    return _kept(equation, operands) if equation.primitive.name in _KEEPING else None


def _kept(equation: core.JaxprEqn, operands: list[_Known]) -> _Known:
    """What all the operands are, apart from indexes and bounds."""
    types: list[Any] = [var.aval for var in equation.invars]
    found = {
        kind
        for kind, each in zip(operands, types)
        if len(operands) == 1 or (each.shape and jnp.issubdtype(each.dtype, jnp.floating))
    }
    return found.pop() if len(found) == 1 else None
