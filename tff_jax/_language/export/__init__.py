"""Rewrites a computation for TFF 0.52, the last release that runs XLA."""

from google.protobuf import any_pb2, message

from tff_jax._language import xla
from tff_jax._language.computations import Computation, concrete
from tff_jax._language.export import lowering
from tff_jax._support.aliases import Traced
from tff_jax_proto import files, hlo, payloads
from tff_jax_proto.programs import subcomputations
from tff_jax_proto.xla_client import XlaComputation


def to_hlo(computation: Traced) -> Computation:
    """Rewrites a computation so that TFF 0.52's XLA runtime can run it, or says what prevents that.

    Args:
        computation: One with types and static shapes. Its stored derivatives are dropped.

    Returns:
        One whose modules are TFF's own payload, `xla.HloModuleProto`, lowered for the CPU. Give TFF
        the bytes of its `.to_proto().SerializeToString()`.
    """
    try:
        proto = lowering.lower(concrete(computation, "convert").to_building_block()).to_proto()
    except message.Error as error:
        raise ValueError(f"Can't convert the computation: {files.TOO_DEEP}") from error
    for node in subcomputations(proto):
        if node.HasField("xla") and not _runs_in_tff(node.xla.hlo_module):
            module = xla.for_tff(payloads.unpack(node.xla.hlo_module))
            payload = xla.pack_xla_computation(module)
            if unsupported := hlo.unsupported_by_tff(payload.value):
                raise lowering.refusal(" or ".join(unsupported), "Rewrite the function without it")
            node.xla.hlo_module.CopyFrom(payload)
    return Computation(proto, computation.type_signature)


def _runs_in_tff(payload: any_pb2.Any) -> bool:
    """Whether TFF runs the payload as it is. It crashes if a module takes a tuple of tensors."""
    if payload.type_url != payloads.HLO_URL or hlo.unsupported_by_tff(payload.value):
        return False
    parameters = XlaComputation(payload.value).program_shape().parameter_shapes()
    return not any(shape.is_tuple() for shape in parameters)
