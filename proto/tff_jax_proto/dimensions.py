"""Solves and evaluates the symbolic shapes that a module is stored with.

A size is an `int`, or one of JAX's symbolic dimensions when the caller is being traced
symbolically itself.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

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


@functools.lru_cache(maxsize=4096)
def _parse(expression: str) -> tuple[ast.expr, frozenset[str]]:
    try:
        if len(expression) > _MAX_LENGTH:
            raise SyntaxError
        tree = ast.parse(expression.replace("^", "**").strip(), mode="eval").body
    except (SyntaxError, RecursionError, ValueError):
        raise ValueError(f"{expression[:80]!r} is not a dimension expression.") from None
    functions = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = (n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and id(n) not in functions)
    return tree, frozenset(names)


def _evaluate(node: ast.expr, sizes: dict[str, Size]) -> Size:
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
    return _evaluate(_parse(expression)[0], sizes)


def check_syntax(shapes: Sequence[SymbolicShape]) -> None:
    for shape in shapes:
        for expression in shape:
            _parse(expression)


def solve(specs: Sequence[SymbolicShape], shapes: Sequence[Shape]) -> dict[str, Size]:
    """Finds the dimension variables that turn `specs` into `shapes`, or says what fails."""

    def refuse(problem: str) -> ShapeError:
        pairs = [(spec, shape) for spec, shape in zip(specs, shapes) if _has_variables(spec)]
        expected = ", ".join(f"[{', '.join(spec)}]" for spec, _ in pairs)
        actual = ", ".join(f"[{', '.join(map(str, shape))}]" for _, shape in pairs)
        return ShapeError(f"{problem}. Expected shapes {expected}, got {actual}.")

    equations = [pair for spec, shape in zip(specs, shapes) for pair in zip(spec, shape)]
    sizes: dict[str, Size] = {}
    while True:
        known = len(sizes)
        for expression, size in equations:
            unknown = _parse(expression)[1] - sizes.keys()
            if len(unknown) != 1:
                continue
            (name,) = unknown
            line = _as_line(expression, name, sizes)
            if line is None:
                continue
            slope, offset = line
            value, remainder = divmod(size - offset, slope)
            if remainder != 0:
                raise refuse(f"The equation {expression} = {size} has no integer solution")
            if isinstance(value, int) and value < 1:
                raise refuse(
                    f"The equation {expression} = {size} gives {name} = {value}, but a symbolic "
                    "dimension can't have size zero or less; leave out empty batches"
                )
            sizes[name] = value
        if len(sizes) == known:
            break
    for expression, size in equations:
        if evaluate(expression, sizes) != size:
            given = ", ".join(f"{n} = {sizes[n]}" for n in sorted(_parse(expression)[1]))
            raise refuse(
                f"The equation {expression} = {size} fails" + f" for {given}" * bool(given)
            )
    return sizes


def _has_variables(spec: SymbolicShape) -> bool:
    return any(_parse(expression)[1] for expression in spec)


def _as_line(expression: str, name: str, sizes: dict[str, Size]) -> tuple[Size, Size] | None:
    """The slope and offset of `expression` in the variable `name`, if it is linear."""
    tree = _parse(expression)[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and name in _parse(ast.unparse(node))[1]:
            return None
    zero, one, two = (_evaluate(tree, {**sizes, name: value}) for value in range(3))
    return (one - zero, zero) if two - one == one - zero != 0 else None
