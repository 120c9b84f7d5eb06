"""Remembers the call that made an algorithm or an aggregator, for a run's `config.json`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Made = TypeVar("_Made")


class Origin(NamedTuple):
    """A call: the function's name, and all its arguments, with the defaults."""

    name: str
    arguments: dict[str, Any]


def recorded(make: Callable[_Arguments, _Made]) -> Callable[_Arguments, _Made]:
    """Decorates a function, so that its result remembers the call.

    Where one such function returns the result of another, the outer call is the one remembered.
    """

    @functools.wraps(make)
    def recording(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Made:
        made = make(*args, **kwargs)
        call = inspect.signature(make).bind(*args, **kwargs)
        call.apply_defaults()
        arguments = dict(call.arguments)
        arguments |= arguments.pop("options", {})
        if any(made is argument for argument in arguments.values()):
            return made  # The function made nothing, so the argument keeps its own origin.
        return remember(made, make.__name__, arguments)

    return recording


def remember(made: _Made, name: str, arguments: dict[str, Any]) -> _Made:
    """Notes that `made` came from this call, and returns it."""
    # This is no field of the dataclass, so that a copy with other functions doesn't claim it too.
    object.__setattr__(made, "_origin", Origin(name, arguments))
    return made


def inherited(copy: _Made, original: object) -> _Made:
    """Gives `copy` the origin of `original`, and returns it."""
    object.__setattr__(copy, "_origin", of(original))
    return copy


def of(made: object) -> Origin | None:
    """The call that made it, or `None` if it was put together by hand."""
    return getattr(made, "_origin", None)
