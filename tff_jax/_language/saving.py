"""Saving and loading computations."""

import os
from typing import Any

from tff_jax._language.computations import Computation, concrete
from tff_jax_executor import api
from tff_jax_proto import files


def save(computation: Any, path: str | os.PathLike[str]) -> None:
    """Writes `computation` to `path`, atomically. Python containers are not stored."""
    api.load_program(concrete(computation, "save"))  # Write only what will load.
    files.write(computation.to_proto(), path)


def load(path: str | os.PathLike[str]) -> Computation:
    """Reads a file from `save`, or a bare `Computation` proto from TFF.

    A computation is code, so load only what you trust.
    """
    try:
        computation = Computation(files.read(path))
        api.load_program(computation)
    except (TypeError, ValueError, NotImplementedError) as error:
        if not isinstance(path, str | os.PathLike):
            raise
        raise ValueError(f"Can't load {path}. {error}") from error
    return computation
