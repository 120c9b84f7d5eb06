"""Describes an experiment once, as an `ExperimentSpec`, and runs it as the command does.

`spec` declares the options, and `rules` refuses those that don't go together. Start reading at
`runner`, which has `datasets`, `models`, `federations` and `algorithms` build the arguments of
`learning.train`.

The spec imports no JAX. The functions do, so each is imported on its first use.
"""

import importlib as _importlib
import typing as _typing

from tff_jax.experiment.spec import (
    AlgorithmSpec,
    DataSpec,
    ExperimentSpec,
    FederationSpec,
    ModelSpec,
    OutputSpec,
    PrivacySpec,
)

if _typing.TYPE_CHECKING:
    from tff_jax.experiment.files import read_spec
    from tff_jax.experiment.runner import run
    from tff_jax.experiment.sweeps import sweep

__all__ = [
    "AlgorithmSpec", "DataSpec", "ExperimentSpec", "FederationSpec", "ModelSpec", "OutputSpec",
    "PrivacySpec", "read_spec", "run", "sweep",
]  # fmt: skip

_MODULES = {"read_spec": "files", "run": "runner", "sweep": "sweeps"}


def __getattr__(name: str) -> _typing.Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__  # The modules inside are not public.
