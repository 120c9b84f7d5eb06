"""Checks of users' settings, and imports of the optional dependencies."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class Unsuitable(ValueError):
    """A choice that doesn't fit the data or the files. To the command, it is a mistake of usage."""


def integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not least <= value <= most:
        wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {wanted}, got {value!r}.")
    return int(value)


def number(name: str, value: Any, interval: str = "(0, inf)") -> float:
    """`interval` is written as in mathematics, such as "[0, 1)"."""
    low, high = map(float, interval[1:-1].split(","))
    ends = [low] * (interval[0] == "[") + [high] * (interval[-1] == "]")
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not is_number or not (low < value < high or value in ends):
        raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")
    return float(value)


def seed(value: Any) -> int:
    return integer("seed", value, 0, 2**32 - 1)


def printable(text: object) -> str:
    """Users' text as text: a terminal would obey the control characters in it."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def choices(wanted: str, available: Iterable[object]) -> str:
    """Ends a message about a name that was not found."""
    names = [str(name) for name in available]
    listed = ", ".join(map(repr, names[:12]))
    if len(names) > 12:
        listed += f" and {len(names) - 12} more"
    close = difflib.get_close_matches(wanted, names[:10_000], 1)
    return f"It has {listed or 'none'}." + "".join(f" Did you mean {name!r}?" for name in close)


def extra(module: str, name: str, purpose: str) -> ModuleType:
    """Imports `module`, which comes with the extra `name`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {module.split('.')[0]}, which comes with the extra `{name}`. In a "
            f"clone of tff-jax, run: pip install '.[{name}]'"
        ) from error


def extras(modules: Iterable[str], name: str, purpose: str) -> None:
    for module in modules:
        extra(module, name, purpose)
