"""How a batch's `x` becomes the arguments of a user's function."""

import contextlib
import inspect
from collections.abc import Callable, Mapping

from tff_jax._support.aliases import Tree

Function = Callable[..., Tree]


def call(function: Function, x: Tree, own: Function, before: int = 0) -> Tree:
    """`function` passes its arguments on to the user's `own`, behind `before` others.

    A dict becomes keywords, unless `own` has a parameter of another name for it, or refuses them.
    """
    if not isinstance(x, Mapping):
        return function(x)
    for first in list(inspect.signature(own).parameters.values())[before : before + 1]:
        is_needed = first.kind <= first.POSITIONAL_OR_KEYWORD and first.default is first.empty
        if is_needed and (first.name not in x or list(x) == ["x"]):
            return function(x)
    try:
        return function(**x)
    except TypeError:
        with contextlib.suppress(Exception):
            return function(x)
        raise
