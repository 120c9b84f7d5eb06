"""Reads a whole `Computation` proto into building blocks, and checks it."""

from collections import ChainMap
from collections.abc import Iterator

import federated_language as fl
from federated_language import framework
from federated_language.proto import computation_pb2 as pb

from tff_jax_proto import decoding, local


def subcomputations(proto: pb.Computation) -> Iterator[pb.Computation]:
    """Yields `proto` and every computation nested in it."""
    pending = [proto]
    while pending:
        node = pending.pop()
        yield node
        match node.WhichOneof("computation"):
            case "lambda":
                pending.append(getattr(node, "lambda").result)
            case "block":
                pending += [symbol.value for symbol in node.block.local] + [node.block.result]
            case "call":
                pending.append(node.call.function)
                if node.call.HasField("argument"):
                    pending.append(node.call.argument)
            case "struct":
                pending += [element.value for element in node.struct.element]
            case "selection":
                pending.append(node.selection.source)


def read(proto: pb.Computation) -> framework.ComputationBuildingBlock:
    """Returns the building block, once its types, references, modules and bindings are checked."""
    try:
        block = decoding.block_of(proto)
        declared = decoding.type_of(proto.type)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(f"The computation is malformed: {str(error)[:500]}") from error
    if not declared.is_assignable_from(block.type_signature):
        raise ValueError(
            f"The computation is declared as {declared}, but has type {block.type_signature}."
        )
    _check(block, ChainMap())
    return block


def _check(block: framework.ComputationBuildingBlock, scope: ChainMap[str, fl.Type]) -> None:
    """Checks a block's modules, and its references against the types of the names in `scope`."""
    if isinstance(block, framework.Reference):
        if block.name not in scope:
            raise ValueError(
                f"The computation refers to {block.name!r}, which it does not define. One that "
                "captures a value of an enclosing federated_computation can be used only there."
            )
        if not block.type_signature.is_assignable_from(scope[block.name]):
            raise ValueError(
                f"{block.name!r} has type {scope[block.name]}, but is used as "
                f"{block.type_signature}."
            )
    elif isinstance(block, framework.Lambda):
        _check(block.result, scope.new_child({block.parameter_name: block.parameter_type}))
    elif isinstance(block, framework.Block):
        scope = scope.new_child()
        for name, value in block.locals:
            _check(value, scope)
            scope[name] = value.type_signature
        _check(block.result, scope)
    elif isinstance(block, framework.CompiledComputation):
        local.read(block.to_proto())
    else:
        for child in block.children():
            _check(child, scope)
