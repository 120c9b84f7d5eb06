"""Saving and loading computations."""

import os

from tff_jax._language.computations import Computation, concrete
from tff_jax._support.aliases import Traced
from tff_jax_executor import api
from tff_jax_proto import files


def save(computation: Traced, path: str | os.PathLike[str]) -> None:
    """Writes a computation to a file, in one step. Python containers are not stored.

    Args:
        computation: One with types, such as an algorithm's `next`.
        path: The file, which usually ends in `.tffjax`.
    """
    api.load_program(concrete(computation, "save"))  # Write only what will load.
    files.write(computation.to_proto(), path)


def load(path: str | os.PathLike[str]) -> Computation:
    """Reads a computation from a file. A computation is code, so load only what you trust.

    Args:
        path: A file from `save`, or a bare `Computation` proto from TFF.

    Returns:
        The computation. It runs as fast as a fresh one, and returns plain dicts and tuples.
    """
    try:
        computation = Computation(files.read(path))
        api.load_program(computation)
    except (TypeError, ValueError, NotImplementedError) as error:
        if not isinstance(path, str | os.PathLike):
            raise
        raise ValueError(f"Can't load {path}. {error}") from error
    return computation
