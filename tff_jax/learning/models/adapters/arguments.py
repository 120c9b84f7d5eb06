"""Passes a user's function a batch's `x`, and those other arguments that it takes."""

import contextlib
import inspect
from collections.abc import Callable, Mapping

from tff_jax._support.aliases import Tree

Function = Callable[..., Tree]


def call(function: Function, x: Tree, original: Function, bound: int = 0) -> Tree:
    """Calls `function` on `x`. A dict is passed as keywords, unless the user's code wants it whole.

    Args:
        function: A wrapper that passes its arguments on to `original`.
        x: A batch's inputs.
        original: The user's own function, whose signature decides.
        bound: How many positional arguments the wrapper puts before `x`.
    """
    if not isinstance(x, Mapping) or _takes_it_whole(original, bound, x):
        return function(x)
    try:
        return function(**x)
    except TypeError:  # If the whole dict fails too, the first error is the one to show.
        with contextlib.suppress(Exception):
            return function(x)
        raise


def accepted(function: Function, **offered: object) -> dict[str, object]:
    """Those of the `offered` keyword arguments for which `function` has a parameter."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in names}


def modes(training: bool) -> dict[str, bool]:
    """The usual keyword arguments by which a model is told whether it is training."""
    return {"train": training, "training": training, "deterministic": not training}


def _takes_it_whole(function: Function, position: int, x: Mapping[str, Tree]) -> bool:
    """Whether the parameter at `position` is required, and is for the dict and not for one key."""
    parameters = list(inspect.signature(function).parameters.values())
    if position >= len(parameters):
        return False
    parameter = parameters[position]
    is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    is_required = is_positional and parameter.default is parameter.empty
    return is_required and (parameter.name not in x or list(x) == ["x"])
