"""Bindings: which argument or result of a module each tensor of a TFF type is."""

from collections.abc import Iterable, Iterator, Sequence

import federated_language as fl
from federated_language.proto import computation_pb2 as pb

from tff_jax_proto import structs
from tff_jax_proto.module import Tensor


def make(type_spec: fl.Type, indexes: Iterable[int]) -> pb.Xla.Binding:
    """Binds the tensors of `type_spec`, depth first, to `indexes`."""
    return _make(type_spec, iter(indexes))


def _make(type_spec: fl.Type, indexes: Iterator[int]) -> pb.Xla.Binding:
    if isinstance(type_spec, fl.StructType):
        elements = [_make(child, indexes) for child in type_spec]
        return pb.Xla.Binding(struct=pb.Xla.StructBinding(element=elements))
    return pb.Xla.Binding(tensor=pb.Xla.TensorBinding(index=next(indexes)))


def read(
    binding: pb.Xla.Binding, type_spec: fl.Type | None, tensors: Sequence[Tensor], role: str
) -> list[int]:
    """Returns the index of each tensor of `type_spec`, once checked against the module's `tensors`.

    `role` is "parameter" or "result".
    """
    leaves = tensor_types(type_spec, role)
    indexes = [] if type_spec is None else _indexes(binding, type_spec, role)
    if len(leaves) != len(tensors):
        message = (
            f"The {role} type {type_spec} has {len(leaves)} tensors, but the module has "
            f"{len(tensors)}: {', '.join(map(str, tensors[:20]))}."
        )
        if role == "parameter" and len(leaves) > len(tensors):
            message += " Lower with jax.jit(..., keep_unused=True) to keep unused arguments."
        raise ValueError(message)
    seen = set()
    for index, declared in zip(indexes, leaves):
        if not 0 <= index < len(tensors):
            raise ValueError(
                f"The {role} binding {index} is out of range for {len(tensors)} tensors."
            )
        if index in seen:
            raise ValueError(f"The {role} binding {index} is repeated.")
        seen.add(index)
        actual = fl.TensorType(*tensors[index])
        if role == "parameter":  # Values go into the module.
            fits = actual.is_assignable_from(declared)
        else:
            fits = declared.is_assignable_from(actual)
        if not fits:
            raise ValueError(
                f"The {role} binding {index} has type {declared}, but the module has {actual}."
            )
    return indexes


def tensor_types(type_spec: fl.Type | None, role: str) -> list[fl.TensorType]:
    """Returns the tensors of `type_spec`, and refuses a type that holds anything else."""
    leaves = structs.leaf_types(type_spec)
    for leaf in leaves:
        if not isinstance(leaf, fl.TensorType) or structs.is_string(leaf):
            raise TypeError(
                f"The {role} of an XLA computation can hold only numeric tensors and structs, not "
                f"{leaf}. Handle placements, sequences and strings in a federated_computation, "
                "with federated_map or sequence_reduce."
            )
        if leaf.shape is None:
            raise TypeError(
                f"The {role} type {leaf} has an unknown rank. Give a shape, with None for each "
                "dimension that varies."
            )
    return leaves


def _indexes(binding: pb.Xla.Binding, type_spec: fl.Type, role: str) -> list[int]:
    """Lists a binding's indexes, depth first. It must have the structure of `type_spec`."""
    if isinstance(type_spec, fl.StructType):
        if not binding.HasField("tensor") and len(binding.struct.element) == len(type_spec):
            pairs = zip(binding.struct.element, type_spec)
            return [index for element, child in pairs for index in _indexes(element, child, role)]
    elif binding.HasField("tensor"):
        return [binding.tensor.index]
    raise ValueError(f"The {role} binding does not have the structure of the type {type_spec}.")
