"""Checks of users' settings, and imports of the optional dependencies."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any

_MOST_LISTED = 12  # The names that a message shows.
_MOST_COMPARED = 10_000  # The names that are searched for a close match, which is slow.


class Unsuitable(ValueError):
    """A choice that doesn't fit the data or the files. The command reports it as a usage error."""


def integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Returns `value` as an int if it is from `least` to `most`. The error calls it `name`."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not least <= value <= most:
        wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {wanted}, got {value!r}.")
    return int(value)


def number(name: str, value: Any, interval: str = "(0, inf)") -> float:
    """Returns `value` as a float if it is in `interval`, which is written such as "[0, 1)"."""
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not is_number or not _is_within(value, interval):
        raise ValueError(f"{name} must be a number in {interval}, got {value!r}.")
    return float(value)


def _is_within(value: Any, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    if value == low:
        return interval.startswith("[")
    if value == high:
        return interval.endswith("]")
    return bool(low < value < high)


def seed(value: Any) -> int:
    """Returns `value` if it is a seed that both NumPy and JAX take."""
    return integer("seed", value, 0, 2**32 - 1)


def printable(text: object) -> str:
    """Escapes the control characters in users' text, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def choices(wanted: str, available: Iterable[object]) -> str:
    """Lists the names that there are, to end a message about a name that was not found."""
    names = [str(name) for name in available]
    listed = ", ".join(map(repr, names[:_MOST_LISTED]))
    if len(names) > _MOST_LISTED:
        listed += f" and {len(names) - _MOST_LISTED} more"
    text = f"It has {listed or 'none'}."
    if close := difflib.get_close_matches(wanted, names[:_MOST_COMPARED], n=1):
        text += f" Did you mean {close[0]!r}?"
    return text


def extra(module: str, name: str, purpose: str) -> ModuleType:
    """Imports `module`, or says that `purpose` needs the extra `name`, and how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {module.split('.')[0]}, which comes with the extra `{name}`. In a "
            f"clone of tff-jax, run: pip install '.[{name}]'"
        ) from error


def extras(modules: Iterable[str], name: str, purpose: str) -> None:
    """Checks several modules of one extra, as `extra` does."""
    for module in modules:
        extra(module, name, purpose)
