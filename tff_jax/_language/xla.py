"""TFF's low-level functions between XLA modules and `Computation` protos."""

from collections.abc import Sequence

import federated_language as fl
import jax
from federated_language.proto import computation_pb2 as pb
from google.protobuf import any_pb2

from tff_jax_executor import api
from tff_jax_proto import bindings, hlo, local, payloads, structs
from tff_jax_proto.module import Module
from tff_jax_proto.xla_client import XlaComputation


def pack_xla_computation(xla_computation: XlaComputation | jax.stages.Lowered) -> any_pb2.Any:
    """Packs a module as the payload of a local computation.

    Args:
        xla_computation: An `XlaComputation`, or what `jax.jit(f).lower(...)` gives.

    Returns:
        The value for `Xla.hlo_module`: TFF's payload for an `XlaComputation`, else ours.
    """
    if isinstance(xla_computation, jax.stages.Lowered):
        return payloads.pack_lowered(xla_computation)
    if not isinstance(xla_computation, XlaComputation):
        raise TypeError(
            "Expected an XlaComputation or a jax.stages.Lowered, as from jax.jit(f).lower(...), "
            f"got a {type(xla_computation).__name__}."
        )
    return payloads.pack_hlo(hlo.renumber(xla_computation.as_serialized_hlo_module_proto()))


def unpack_xla_computation(any_pb: any_pb2.Any) -> XlaComputation:
    """Takes the module out of a local computation's payload.

    Args:
        any_pb: The value of `Xla.hlo_module`, in either payload. Its shapes must be static.

    Returns:
        The module as HLO, lowered for the CPU.
    """
    if any_pb.type_url == payloads.HLO_URL:
        return XlaComputation(any_pb.value)
    return for_tff(payloads.unpack(any_pb))


def for_tff(module: Module) -> XlaComputation:
    """`module` as HLO that TFF's XLA reads, with an argument for each tensor."""
    if not module.is_static:
        taken = ", ".join(map(str, module.arguments))
        raise ValueError(
            f"HLO needs static shapes, but this module takes {taken}. "
            "Trace the function with a size in place of each None."
        )
    module = hlo.in_older_operations(module)
    specs = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in module.arguments]

    def computation(*arguments: jax.Array) -> list[jax.Array]:
        return api.call_module(module, arguments)

    with jax.enable_x64(True):
        traced = jax.jit(computation, keep_unused=True).trace(*specs)
        return traced.lower(lowering_platforms=("cpu",)).compiler_ir("hlo")  # type: ignore[return-value]


def create_xla_tff_computation(
    xla_computation: XlaComputation | jax.stages.Lowered,
    tensor_indexes: Sequence[int] | fl.FunctionType | None = None,
    type_spec: fl.FunctionType | None = None,
) -> pb.Computation:
    """Wraps a module in a `Computation` proto, after checking that it has the type `type_spec`.

    Args:
        xla_computation: The module.
        tensor_indexes: For each tensor of the parameter, depth first, its index among the
            module's arguments. Left out, as in `(xla_computation, type_spec)`, they are in order.
        type_spec: The function type. Results are taken in order, except that the dicts which a
            `Lowered` returns are matched by name.

    Returns:
        The proto, which an `XlaExecutor` can run.
    """
    if type_spec is None and isinstance(tensor_indexes, fl.Type):
        type_spec = tensor_indexes
        tensor_indexes = None
    if not isinstance(type_spec, fl.FunctionType):
        raise TypeError(f"type_spec must be a FunctionType, got {type_spec!r}.")
    payload = pack_xla_computation(xla_computation)
    count = len(bindings.tensor_types(type_spec.parameter, "parameter"))
    if tensor_indexes is None or type_spec.parameter is None:
        tensor_indexes = range(count)
    if len(tensor_indexes) != count:
        raise ValueError(
            f"The parameter {type_spec.parameter} has {count} tensors, but there are "
            f"{len(tensor_indexes)} tensor_indexes."
        )
    result_indexes: Sequence[int] | None = None
    if isinstance(xla_computation, jax.stages.Lowered):
        returned = jax.tree.map(lambda _: bool, xla_computation.out_info)
        result_indexes = structs.leaf_order(api.to_type(returned), type_spec.result)
    if result_indexes is None:
        result_indexes = range(len(bindings.tensor_types(type_spec.result, "result")))
    return local.create(payload, type_spec, [int(i) for i in tensor_indexes], result_indexes)
