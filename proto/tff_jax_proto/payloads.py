"""Packs and unpacks the two payloads of `Xla.hlo_module`: ours, and TFF's HLO."""

from collections.abc import Sequence

import jax
import jax.extend.mlir
from google.protobuf import any_pb2, message
from jax.extend.mlir import ir

from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module
from tff_jax_proto.schemas import payload_pb2

HLO_URL = "type.googleapis.com/xla.HloModuleProto"
STABLEHLO_URL = "type.googleapis.com/tff_jax.StableHloPayload"
VERSION = 1

# Every supported JAX reads this version, which is not so for the one that each writes by default.
_STABLEHLO_VERSION = "1.15.0"


def pack_hlo(serialized_module: bytes) -> any_pb2.Any:
    """Packs an `HloModuleProto`, which is the payload that TFF takes."""
    return any_pb2.Any(type_url=HLO_URL, value=serialized_module)


def pack_exported(
    function: jax.export.Exported, vjp: jax.export.Exported | None = None
) -> any_pb2.Any:
    """Packs an exported function, and its vector-Jacobian product if that is given."""
    stored_vjp = None if vjp is None else _from_exported(vjp)
    return _pack(_from_exported(function), stored_vjp)


def pack_lowered(lowered: jax.stages.Lowered) -> any_pb2.Any:
    """Packs a function that was lowered for static shapes."""
    with mlir_tools.context():
        artifact = _to_artifact(ir.Module.parse(lowered.as_text("stablehlo")))
    return _pack(payload_pb2.StableHloModule(artifact=artifact), None)


def _pack(
    function: payload_pb2.StableHloModule, vjp: payload_pb2.StableHloModule | None
) -> any_pb2.Any:
    payload = payload_pb2.StableHloPayload(version=VERSION, function=function, vjp=vjp)
    return any_pb2.Any(type_url=STABLEHLO_URL, value=payload.SerializeToString(deterministic=True))


def _from_exported(exported: jax.export.Exported) -> payload_pb2.StableHloModule:
    with mlir_tools.context() as context:
        serialized = exported.mlir_module_serialized
        artifact = _to_artifact(jax.extend.mlir.deserialize_portable_artifact(serialized, context))
    stored = payload_pb2.StableHloModule(artifact=artifact, platforms=exported.platforms)
    if any(jax.export.is_symbolic_dim(size) for aval in exported.in_avals for size in aval.shape):
        stored.argument_shapes.extend(_symbolic_shapes(exported.in_avals))
        stored.result_shapes.extend(_symbolic_shapes(exported.out_avals))
    return stored


def _symbolic_shapes(avals: Sequence[jax.core.ShapedArray]) -> list[payload_pb2.SymbolicShape]:
    return [payload_pb2.SymbolicShape(dimensions=map(str, aval.shape)) for aval in avals]


def _to_artifact(module: ir.Module) -> bytes:
    """Serializes a module in StableHLO's portable format."""
    mlir_tools.run_passes(module, "strip-debuginfo")  # Locations hold the author's paths.
    return jax.extend.mlir.serialize_portable_artifact(module, _STABLEHLO_VERSION, True)


def unpack(payload: any_pb2.Any) -> Module:
    """Loads either payload, or raises `ValueError` with the cause."""
    try:
        with mlir_tools.context() as context:
            if payload.type_url == HLO_URL:
                parsed = ir.Module.parse(jax.extend.mlir.hlo_to_stablehlo(payload.value))
                return Module(_without_callbacks(parsed))
            if payload.type_url == STABLEHLO_URL:
                return _unpack_stablehlo(payload.value, context)
    except (message.DecodeError, ir.MLIRError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(f"The XLA module is damaged, or too new for this JAX: {cause}") from error
    raise ValueError(
        f"Unknown XLA payload {payload.type_url[:100]!r}; expected {STABLEHLO_URL} or {HLO_URL}."
    )


def _unpack_stablehlo(serialized: bytes, context: ir.Context) -> Module:
    payload = payload_pb2.StableHloPayload.FromString(serialized)
    if not 1 <= payload.version <= VERSION:
        raise ValueError(
            f"The XLA payload has version {payload.version}, and this tff-jax reads version "
            f"{VERSION}. Upgrade tff-jax."
        )

    def load(stored: payload_pb2.StableHloModule, vjp: Module | None) -> Module:
        parsed = jax.extend.mlir.deserialize_portable_artifact(stored.artifact, context)
        arguments = [tuple(shape.dimensions) for shape in stored.argument_shapes]
        results = [tuple(shape.dimensions) for shape in stored.result_shapes]
        return Module(_without_callbacks(parsed), stored.platforms, arguments, results, vjp)

    vjp = load(payload.vjp, vjp=None) if payload.HasField("vjp") else None
    return load(payload.function, vjp)


def _without_callbacks(module: ir.Module) -> ir.Module:
    """Refuses a call into the Python process that lowered the module, which would crash ours."""
    calls: list[str] = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "stablehlo.custom_call":
            calls.append(str(operation.attributes["call_target_name"]))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    if any("python" in target and "callback" in target for target in calls):
        raise ValueError(
            "The module has a host callback, which can't be serialized. Remove calls such as "
            "jax.debug.print and jax.pure_callback from the function."
        )
    return module
