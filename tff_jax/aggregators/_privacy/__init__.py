"""Differential privacy: the mechanisms, the mean that adds their noise, and the accounting.

A new mechanism is one file with a subclass of `mechanism.Mechanism`, and a line in `registry`.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "expecting":
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.noisy_mean").expecting


def private_mean_after(*args: Any, tree: bool, **options: Any) -> Any:
    module = importlib.import_module(f"{__name__}.private_mean")
    return module.private_mean_after(*args, mechanism=module.registry.chosen(None, tree), **options)
