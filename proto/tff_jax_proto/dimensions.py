"""Solves and evaluates the symbolic shapes that a module is stored with.

A size is an `int`, or one of JAX's symbolic dimensions when the caller is being traced
symbolically itself.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

Size = Any
Shape = tuple[Size, ...]
SymbolicShape = tuple[str, ...]

_MAX_LENGTH = 1000
_MAX_POWER = 16
_OPERATORS: dict[type, Callable[..., Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}


class ShapeError(TypeError, ValueError):
    """The shapes of a call's arguments are not ones that the computation was traced for."""


class _Parsed(NamedTuple):
    """A dimension expression, such as `2*n + 1`."""

    tree: ast.expr
    variables: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _parse(expression: str) -> _Parsed:
    refusal = ValueError(f"{expression[:80]!r} is not a dimension expression.")
    if len(expression) > _MAX_LENGTH:
        raise refusal
    try:
        tree = ast.parse(expression.replace("^", "**").strip(), mode="eval").body
    except (SyntaxError, RecursionError, ValueError):
        raise refusal from None
    functions = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return _Parsed(tree, frozenset(name.id for name in names if name not in functions))


def _evaluate(node: ast.expr, sizes: dict[str, Size]) -> Size:
    """Evaluates only the arithmetic of shapes, since the expression may be from any file."""
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name) if name in sizes:
            return sizes[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, sizes)
        case ast.BinOp(ast.Name() | ast.Call() as base, ast.Pow(), ast.Constant(int(power))):
            if power <= _MAX_POWER:
                return _evaluate(base, sizes) ** power
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.Call(ast.Name(name), [left, right]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate(left, sizes), _evaluate(right, sizes))
    raise ValueError(f"{ast.unparse(node)!r} is not a dimension expression that can be evaluated.")


def evaluate(expression: str, sizes: dict[str, Size]) -> Size:
    """Returns the size that an expression has for these values of its variables."""
    return _evaluate(_parse(expression).tree, sizes)


def check_syntax(shapes: Sequence[SymbolicShape]) -> None:
    """Refuses shapes that have a malformed expression."""
    for shape in shapes:
        for expression in shape:
            _parse(expression)


def solve(specs: Sequence[SymbolicShape], shapes: Sequence[Shape]) -> dict[str, Size]:
    """Finds the dimension variables that turn `specs` into `shapes`, or says what fails."""

    def refusal(problem: str) -> ShapeError:
        pairs = [(spec, shape) for spec, shape in zip(specs, shapes) if _has_variables(spec)]
        expected = ", ".join(f"[{', '.join(spec)}]" for spec, _ in pairs)
        actual = ", ".join(f"[{', '.join(map(str, shape))}]" for _, shape in pairs)
        return ShapeError(f"{problem}. Expected shapes {expected}, got {actual}.")

    equations = [pair for spec, shape in zip(specs, shapes) for pair in zip(spec, shape)]
    sizes: dict[str, Size] = {}

    # An equation that is linear in its one unknown gives that, which may help to solve others.
    has_progressed = True
    while has_progressed:
        has_progressed = False
        for expression, size in equations:
            unknown = _parse(expression).variables - sizes.keys()
            if len(unknown) != 1:
                continue
            (name,) = unknown
            line = _as_line(expression, name, sizes)
            if line is None:
                continue
            slope, offset = line
            value, remainder = divmod(size - offset, slope)
            if remainder != 0:
                raise refusal(f"The equation {expression} = {size} has no integer solution")
            if isinstance(value, int) and value < 1:
                raise refusal(
                    f"The equation {expression} = {size} gives {name} = {value}, but a symbolic "
                    "dimension can't have size zero or less; leave out empty batches"
                )
            sizes[name] = value
            has_progressed = True

    for expression, size in equations:
        if evaluate(expression, sizes) != size:
            problem = f"The equation {expression} = {size} fails"
            variables = sorted(_parse(expression).variables)
            if variables:
                problem += " for " + ", ".join(f"{name} = {sizes[name]}" for name in variables)
            raise refusal(problem)
    return sizes


def _has_variables(spec: SymbolicShape) -> bool:
    return any(_parse(expression).variables for expression in spec)


def _as_line(expression: str, name: str, sizes: dict[str, Size]) -> tuple[Size, Size] | None:
    """Returns the slope and offset of `expression` in the variable `name`, if it is linear."""
    tree = _parse(expression).tree
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and name in _parse(ast.unparse(node)).variables:
            return None
    at_zero, at_one, at_two = (_evaluate(tree, {**sizes, name: value}) for value in range(3))
    slope = at_one - at_zero
    if at_two - at_one == slope and slope != 0:
        return slope, at_zero
    return None
