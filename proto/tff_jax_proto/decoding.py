"""Decodes types and building blocks as `federated_language` does, but each distinct type only once.

A proto repeats a value's whole type at every mention of the value. Decoding all those copies would
take longer than tracing the computation did.
"""

import functools

import federated_language as fl
from federated_language import framework
from federated_language.proto import computation_pb2 as pb


def type_of(proto: pb.Type) -> fl.Type:
    """Returns what `fl.Type.from_proto` does."""
    return _type_of(proto.SerializeToString())


@functools.lru_cache(maxsize=4096)
def _type_of(serialized: bytes) -> fl.Type:
    proto = pb.Type.FromString(serialized)
    match proto.WhichOneof("type"):
        case "struct":
            fields = [(each.name or None, type_of(each.value)) for each in proto.struct.element]
            return fl.StructType(fields)
        case "function":
            return fl.FunctionType(_parameter_of(proto), type_of(proto.function.result))
        case "federated" if proto.federated.placement.HasField("value"):
            placed = proto.federated
            placement = framework.uri_to_placement_literal(placed.placement.value.uri)
            return fl.FederatedType(type_of(placed.member), placement, placed.all_equal)
    return fl.Type.from_proto(proto)


def _parameter_of(function: pb.Type) -> fl.Type | None:
    has_parameter = function.function.HasField("parameter")
    return type_of(function.function.parameter) if has_parameter else None


def block_of(proto: pb.Computation) -> framework.ComputationBuildingBlock:
    """Returns what `ComputationBuildingBlock.from_proto` does."""
    match proto.WhichOneof("computation"):
        case "reference":
            return framework.Reference(proto.reference.name, type_of(proto.type))
        case "intrinsic":
            return framework.Intrinsic(proto.intrinsic.uri, type_of(proto.type))
        case "xla":
            return framework.CompiledComputation(proto, type_signature=type_of(proto.type))
        case "selection":
            source = block_of(proto.selection.source)
            return framework.Selection(source, index=proto.selection.index)
        case "struct":
            fields = [(each.name or None, block_of(each.value)) for each in proto.struct.element]
            return framework.Struct(fields)
        case "call":
            has_argument = proto.call.argument.WhichOneof("computation") is not None
            argument = block_of(proto.call.argument) if has_argument else None
            return framework.Call(block_of(proto.call.function), argument)
        case "lambda":
            function = getattr(proto, "lambda")
            result = block_of(function.result)
            return framework.Lambda(function.parameter_name, _parameter_of(proto.type), result)
        case "block":
            symbols = [(each.name or None, block_of(each.value)) for each in proto.block.local]
            return framework.Block(symbols, block_of(proto.block.result))
    return framework.ComputationBuildingBlock.from_proto(proto)
