"""TFF's low-level functions between XLA modules and `Computation` protos."""

from tff_jax._language.xla import (
    create_xla_tff_computation,
    pack_xla_computation,
    unpack_xla_computation,
)

__all__ = ["create_xla_tff_computation", "pack_xla_computation", "unpack_xla_computation"]
