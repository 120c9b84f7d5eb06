"""Imports a function that the user names as `module:function`, or as `path/file.py:function`."""

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tff_jax import data, learning
from tff_jax._support.checks import Unsuitable


def is_function(name: str) -> bool:
    """Whether the name has both a module and a function."""
    module, _, function = name.rpartition(":")
    return bool(module and function)


def function_named(name: str) -> Callable[..., Any]:
    """Imports the module, from the current folder or from its file's, and returns the function."""
    location, _, attribute = name.rpartition(":")
    if location.endswith(".py"):
        folder = Path(location).parent
        module_name = Path(location).stem
    else:
        folder = Path()
        module_name = location
    sys.path.insert(0, str(folder.absolute()))
    function = getattr(importlib.import_module(module_name), attribute, None)
    if not callable(function):
        raise Unsuitable(f"{location} has no function {attribute!r}.")
    return function


def make_model(name: str, task: data.Task, seed: int = 0) -> learning.Model:
    """Calls the user's function, with the task if it takes one and the seed if it requires one."""
    if not is_function(name):
        raise Unsuitable(f"--model must be module:function; got {name!r}.")
    function = function_named(name)
    parameters = dict(inspect.signature(function).parameters)
    keywords = {}
    # A seed that has a default keeps it, as it did in runs that are stored.
    if "seed" in parameters and parameters["seed"].default is inspect.Parameter.empty:
        keywords["seed"] = seed
    takes_task = len(parameters) > len(keywords)
    model = function(task, **keywords) if takes_task else function(**keywords)
    if not isinstance(model, learning.Model):
        raise Unsuitable(
            f"{name} returned a {type(model).__name__}. Wrap it with tff_jax.learning.from_jax, "
            "from_flax, from_equinox or from_torch."
        )
    return model
