"""Saving and loading computations, and rewriting them for TFF."""

import copy
import os
from typing import Any

from tff_jax import xla_serialization
from tff_jax._computation import Computation, concrete
from tff_jax_executor import programs
from tff_jax_proto import files, hlo, payloads
from tff_jax_proto.programs import subcomputations


def save(computation: Any, path: str | os.PathLike[str]) -> None:
    """Writes `computation` to `path`, atomically. Python containers are not stored."""
    programs.from_computation(concrete(computation, "save"))  # Write only what will load.
    files.write(computation.to_proto(), path)


def load(path: str | os.PathLike[str]) -> Computation:
    """Reads a file from `save`, or a bare `Computation` proto from TFF.

    A computation is code, so load only what you trust.
    """
    try:
        computation = Computation(files.read(path))
        programs.from_computation(computation)
    except (TypeError, ValueError, NotImplementedError) as error:
        if not isinstance(path, str | os.PathLike):
            raise
        raise ValueError(f"Can't load {path}. {error}") from error
    return computation


def to_hlo(computation: Any) -> Computation:
    """Rewrites `computation` with TFF's own payload, `xla.HloModuleProto`, lowered for the CPU.

    Stored derivatives are dropped. Give TFF the bytes of `.to_proto().SerializeToString()`.
    """
    proto = copy.deepcopy(concrete(computation, "convert").to_proto())
    for node in subcomputations(proto):
        if node.HasField("xla") and node.xla.hlo_module.type_url != payloads.HLO_URL:
            module = xla_serialization.unpack_xla_computation(node.xla.hlo_module)
            payload = xla_serialization.pack_xla_computation(module)
            if unsupported := hlo.unsupported_by_tff(payload.value):
                raise ValueError(
                    f"TFF's XLA can't run {' or '.join(unsupported)}. Rewrite the function "
                    "without it, or keep tff-jax's own format with save()."
                )
            node.xla.hlo_module.CopyFrom(payload)
    return Computation(proto, computation.type_signature)
