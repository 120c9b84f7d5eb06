"""Makes `federated_language` values from pytrees, inside a federated computation.

To TFF, dicts with the same keys in another order are different types, and JAX reorders keys
freely. So wherever a type is expected, fields are rearranged to match it by name.
"""

from typing import TypeAlias

import federated_language as fl
import jax
import numpy as np
from federated_language import framework as bb

from tff_jax._support.aliases import ValueLike
from tff_jax_executor import api
from tff_jax_proto import structs

Block: TypeAlias = bb.ComputationBuildingBlock


def to_value(value: ValueLike, expected: fl.Type | None = None) -> fl.Value:
    """Gives a pytree of values and constants as one value, arranged as `expected` is.

    A constant takes its dtype from `expected`. Without that, a NumPy value keeps its own.
    """
    return fl.Value(_to_block(value, expected))


def _to_block(value: ValueLike, expected: fl.Type | None, depth: int = 0) -> Block:
    """Does the work of `to_value`. `depth` counts the containers around `value`."""
    if isinstance(value, bb.PolymorphicComputation):
        if not isinstance(expected, fl.FunctionType):
            raise TypeError("This computation needs types to be used as a value; declare them.")
        value = value.fn_for_argument_type(expected.parameter)
    if isinstance(value, fl.TypedObject | bb.PlacementLiteral):
        block = fl.to_value(value, None).comp
        return block if expected is None else reorder(block, expected)
    member = None if expected is None else structs.member(expected)
    node = api.open_node(value)
    if node is None or (isinstance(member, fl.TensorType) and isinstance(value, list | tuple)):
        return _literal(value, member)
    hints: dict[int, fl.Type] = {}  # The expected type of each child, by its position.
    if isinstance(member, fl.StructType):
        given = node.struct_type([fl.StructType([])] * len(node.names))
        hints = dict(zip(structs.match_fields(given, member) or (), member))
    children = [_to_block(x, hints.get(i), api.deeper(depth)) for i, x in enumerate(node.children)]
    block = bb.Struct(list(zip(node.names, children)), node.container)
    return block if member is None else reorder(block, member)


def _literal(value: ValueLike, expected: fl.Type | None) -> Block:
    """The building block for a constant."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError("A federated computation can't capture a traced value; pass it in.")
    if not isinstance(expected, fl.TensorType):
        expected = api.infer_type(value)
        if isinstance(value, np.ndarray | np.generic) and not structs.is_string(expected):
            expected = api.tensor_type(value.dtype, value.shape)
        elif type(value) is int and not fl.can_cast_dtype(value, expected.dtype.type):
            expected = fl.TensorType(np.int64)
    array = np.asarray(api.ingest(value, expected, "a constant"))
    if structs.is_string(expected):
        encoded = [item.encode() if isinstance(item, str) else item for item in array.flat]
        array = np.array(encoded, object).reshape(array.shape)
    return bb.Literal(array[()], fl.TensorType(expected.dtype, array.shape))


def reorder(block: Block, target: fl.Type, depth: int = 0) -> Block:
    """`block` with its fields in the order of `target`. Other differences are left as they are."""
    source = block.type_signature
    if not _is_misordered(source, target):
        return block
    target = structs.member(target)
    name = f"reordered_{depth}"

    def function(parameter: fl.Type, result: fl.Type) -> Block:
        """A lambda that reorders its argument."""
        return bb.Lambda(name, parameter, reorder(bb.Reference(name, parameter), result, depth + 1))

    if isinstance(source, fl.FederatedType):
        if source.placement is fl.CLIENTS and source.all_equal:
            return bb.create_federated_map_all_equal(function(source.member, target), block)
        return bb.create_federated_map_or_apply(function(source.member, target), block)
    if isinstance(source, fl.SequenceType):
        return bb.create_sequence_map(function(source.element, target.element), block)
    if isinstance(source, fl.FunctionType):
        if source.parameter is None:
            return bb.Lambda(None, None, reorder(bb.Call(block), target.result, depth + 1))
        argument = reorder(bb.Reference(name, target.parameter), source.parameter, depth + 1)
        result = reorder(bb.Call(block, argument), target.result, depth + 1)
        return bb.Lambda(name, target.parameter, result)
    is_literal = isinstance(block, bb.Struct)
    whole = bb.Reference(name, source)
    positions = structs.match_fields(source, target) or ()
    fields = []
    for position, (field_name, field_type) in zip(positions, target.items()):
        field = block[position] if is_literal else bb.Selection(whole, index=position)
        fields.append((field_name, reorder(field, field_type, depth + 1)))
    struct = bb.Struct(fields, target.python_container)
    return struct if is_literal else bb.Block([(name, block)], struct)


def _is_misordered(source: fl.Type | None, target: fl.Type | None) -> bool:
    """Whether, at any depth, `source` has the fields of `target` in another order."""
    source = structs.member(source)
    target = structs.member(target)
    if source is target:
        return False
    if isinstance(source, fl.SequenceType) and isinstance(target, fl.SequenceType):
        return _is_misordered(source.element, target.element)
    if isinstance(source, fl.FunctionType) and isinstance(target, fl.FunctionType):
        pairs = [(target.parameter, source.parameter), (source.result, target.result)]
        return any(_is_misordered(*pair) for pair in pairs)
    if not (isinstance(source, fl.StructType) and isinstance(target, fl.StructType)):
        return False
    positions = structs.match_fields(source, target)
    if positions is None:
        return False
    return positions != sorted(positions) or any(map(_is_misordered, source, target))


def widen(value: fl.Value, target: fl.Type) -> fl.Value:
    """`value`, or its members, declared as `target`, which may have `None` where it has sizes."""
    source = value.type_signature
    if structs.member(source).is_equivalent_to(target):
        return value
    identity = bb.create_identity(target)
    if isinstance(source, fl.FederatedType):
        return fl.federated_map(identity, value)
    return fl.Value(bb.Call(identity, value.comp))
