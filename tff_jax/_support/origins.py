"""Remembers the call that made an algorithm or an aggregator, for a run's `config.json`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Made = TypeVar("_Made")


class Origin(NamedTuple):
    name: str
    arguments: dict[str, Any]  # With the defaults.


def recorded(make: Callable[_Arguments, _Made]) -> Callable[_Arguments, _Made]:
    """Where one such function ends in another, the outer one is remembered."""

    @functools.wraps(make)
    def recording(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Made:
        made, call = make(*args, **kwargs), inspect.signature(make).bind(*args, **kwargs)
        call.apply_defaults()
        arguments = dict(call.arguments)
        arguments |= arguments.pop("options", {})
        if not any(made is argument for argument in arguments.values()):
            # Not as a field, so that a copy with other functions doesn't claim it too.
            object.__setattr__(made, "_origin", Origin(make.__name__, arguments))
        return made

    return recording


def inherited(copy: _Made, original: object) -> _Made:
    object.__setattr__(copy, "_origin", of(original))
    return copy


def of(made: object) -> Origin | None:
    return getattr(made, "_origin", None)
