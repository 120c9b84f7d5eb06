"""Saving and loading computations."""

import os
from collections.abc import Mapping

from tff_jax._language.bound import Bound, Deferred
from tff_jax._language.computations import Computation, concrete
from tff_jax._language.tracing import tracer
from tff_jax._support.aliases import Traced
from tff_jax_executor import api
from tff_jax_executor.api import held
from tff_jax_proto import files, structs
from tff_jax_proto.attachments import Attachment, Place


def save(computation: Traced, path: str | os.PathLike[str]) -> None:
    """Writes a computation to a file, in one step. Python containers are not stored.

    Args:
        computation: One with types, such as an algorithm's `next`.
        path: The file, which usually ends in `.tffjax`.
    """
    write(computation, path, {})


def write(computation: Traced, path: str | os.PathLike[str], places: Mapping[int, Place]) -> None:
    """Saves a computation. If it has large frozen weights, its arrays go beside its proto.

    `places` says, by an array's `id`, where another file stores it. Such an array is only
    referred to.
    """
    attached = []
    arrays = computation.arrays if isinstance(computation, Bound) else []
    if any(map(held.of, arrays)):
        attached = [Attachment(held.bytes_of(x), held.digest(x), places.get(id(x))) for x in arrays]
        computation = computation.function
    checked = computation.function if isinstance(computation, Deferred) else computation
    api.load_program(concrete(checked, "save"))  # Write only what will load.
    files.write(computation.to_proto(), path, attached)


def load(path: str | os.PathLike[str]) -> Computation:
    """Reads a computation from a file. A computation is code, so load only what you trust.

    Args:
        path: A file from `save`, or a bare `Computation` proto from TFF.

    Returns:
        The computation. It runs as fast as a fresh one, and returns plain dicts and tuples.
    """
    try:
        proto, arrays = files.read(path, held.hold)
        computation = Computation(proto)
        api.load_program(computation)
    except (TypeError, ValueError, NotImplementedError) as error:
        if not isinstance(path, str | os.PathLike):
            raise
        raise ValueError(f"Can't load {path}. {error}") from error
    if arrays is None:
        return computation
    parameter = structs.member(computation.type_signature.parameter)
    return Bound(computation, tracer.build(parameter, arrays))
