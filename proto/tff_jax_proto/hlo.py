"""Adapts modules from today's XLA to the older one that TFF uses."""

from jax.extend.mlir import ir

from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module
from tff_jax_proto.schemas import hlo_outline_pb2

# Opcodes that XLA gained after jaxlib 0.4.13, the newest that TFF's XLA runtime works with.
_NEW_OPCODES = frozenset(
    {"acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh"}
    | {"mulhi", "ragged-dot", "scaled-dot", "scan", "topk"}
)


def in_older_operations(module: Module) -> Module:
    """Returns a static `module` for the CPU, in operations that an older XLA has.

    Those spell out functions such as `erf`, and batched gathers and scatters.
    """
    with mlir_tools.context():
        shapes = [argument.shape for argument in module.arguments]
        parsed = ir.Module.parse(module.specialize(shapes, "cpu"))
        mlir_tools.run_passes(
            parsed,
            "func.func(stablehlo-legalize-composite-to-call, chlo-legalize-to-stablehlo),"
            "stablehlo-compatibility-expander{target=1.0.0}",
        )
        return Module(parsed)


def renumber(serialized: bytes) -> bytes:
    """Gives instructions 32-bit ids, and drops the metadata, which holds the author's paths."""
    module = hlo_outline_pb2.HloOutline.FromString(serialized)
    module.ClearField("id")
    module.ClearField("stack_frame_index")
    count = 0
    for computation in module.computations:
        ids = {old.id: new for new, old in enumerate(computation.instructions, count + 1)}
        count += len(ids)
        computation.root_id = ids[computation.root_id]
        for instruction in computation.instructions:
            instruction.id = ids[instruction.id]
            instruction.ClearField("metadata")
            for references in (instruction.operand_ids, instruction.control_predecessor_ids):
                references[:] = [ids[old] for old in references]
    return module.SerializeToString(deterministic=True)


def unsupported_by_tff(serialized: bytes) -> list[str]:
    """Names the operations in a module that TFF's XLA can't run."""
    found = set()
    for computation in hlo_outline_pb2.HloOutline.FromString(serialized).computations:
        for instruction in computation.instructions:
            if instruction.opcode == "custom-call":
                found.add(f"the custom call {instruction.custom_call_target}")
            elif instruction.opcode in _NEW_OPCODES:
                found.add(f"the operation {instruction.opcode}")
    return sorted(found)
