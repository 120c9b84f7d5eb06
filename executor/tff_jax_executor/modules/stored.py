"""Runs what has no translation as it was stored: a single operation, or a whole module."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from tff_jax_executor.modules import groups, primitive
from tff_jax_executor.modules.groups import Active, Tensors
from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module

# Given one more axis at the front of every operand, these do the same to each slice of it.
_STACKABLE = frozenset(
    "chlo.atan chlo.bessel_i1e chlo.digamma chlo.erf_inv chlo.erfc chlo.lgamma chlo.mulhi "
    "chlo.next_after chlo.polygamma chlo.square chlo.top_k chlo.zeta stablehlo.cholesky "
    "stablehlo.compare stablehlo.convert stablehlo.exp2 stablehlo.fft stablehlo.fma stablehlo.log2 "
    "stablehlo.reduce_precision stablehlo.sort stablehlo.triangular_solve".split()
)


def call_module(module: Module, arguments: Sequence[Any], name: str, active: Active) -> Tensors:
    """Calls `module` unchanged.

    Under `vmap` it becomes a loop over the active clients, which `profile` reports as `name`.
    """
    if active is None:
        return primitive.call(module, arguments)

    def plain(*arguments: Any) -> Tensors:
        return primitive.call(module, arguments)

    call = custom_vmap(lambda active, *arguments: plain(*arguments))

    @call.def_vmap
    def call_for_group(size: int, varies: Sequence[bool], active: Any, *arguments: Any) -> Any:
        if not any(varies[1:]):
            return plain(*arguments), [False] * len(module.results)
        flags = active if varies[0] else None
        results = groups.one_by_one(name, plain, arguments, varies[1:], flags)
        return results, [True] * len(results)

    return call(active, *arguments)


def call_operation(operation: Any, env: Mapping[ir.Value, Any], active: Active) -> Tensors:
    """Runs `operation` in a module of its own. Raises `NotImplementedError` if it can't be."""
    module, inputs = _isolated(operation)
    arguments = [env[value] for value in inputs]
    if active is None or operation.name not in _STACKABLE:
        return call_module(module, arguments, name_of(operation), active)

    call = custom_vmap(lambda *arguments: primitive.call(module, arguments))

    @call.def_vmap
    def call_for_group(size: int, varies: Sequence[bool], *arguments: Any) -> Any:
        pairs = zip(arguments, varies)
        stacked = [x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in pairs]
        return primitive.call(_stacked(module, size), stacked), [True] * len(module.results)

    return call(*arguments)


def name_of(operation: Any) -> str:
    if operation.name == "stablehlo.custom_call":
        return operation.attributes["call_target_name"].value
    return operation.name.partition(".")[2]


def _isolated(operation: Any) -> tuple[Module, list[ir.Value]]:
    """Returns a module with only `operation` in it, and the values that are its arguments."""
    nested = list(mlir_tools.nested_operations(operation))
    for inner in nested:
        if any(_names_a_function(inner.attributes[name]) for name in inner.attributes):
            raise NotImplementedError(f"{name_of(inner)}, which calls a function")
    blocks = [block for inner in nested for region in inner.regions for block in region]
    own = {result for inner in nested for result in inner.results}
    own.update(argument for block in blocks for argument in block.arguments)
    used = dict.fromkeys(v for inner in nested for v in inner.operands if v not in own)
    # A region such as a sort's comparator may capture constants, but no other values.
    captured = dict.fromkeys(v for inner in nested[1:] for v in inner.operands if v not in own)
    constants = [value for value in captured if mlir_tools.made_by(value, "stablehlo.constant")]
    inputs = [value for value in used if value not in constants or value in [*operation.operands]]

    fragment = ir.Module.create()
    with ir.InsertionPoint(fragment.body):
        types = [value.type for value in inputs], [result.type for result in operation.results]
        main = func.FuncOp("main", types)
    with ir.InsertionPoint(main.add_entry_block()):
        copies = {value: value.owner.operation.clone().results[0] for value in constants}
        copy = operation.clone()
        func.ReturnOp(list(copy.results))
    parameters = dict(zip(inputs, main.arguments))
    for depth, inner in enumerate(mlir_tools.nested_operations(copy)):
        renamed = parameters | copies if depth else parameters
        for index, operand in enumerate(inner.operands):
            if operand in renamed:
                inner.operands[index] = renamed[operand]
    fragment.operation.verify()
    return Module(fragment), inputs


def _names_a_function(attribute: ir.Attribute) -> bool:
    if isinstance(attribute, ir.ArrayAttr):
        return any(map(_names_a_function, attribute))
    if isinstance(attribute, ir.DictAttr):
        return any(_names_a_function(attribute[i].attr) for i in range(len(attribute)))
    return isinstance(attribute, ir.FlatSymbolRefAttr | ir.SymbolRefAttr)


@functools.lru_cache(maxsize=256)
def _stacked(module: Module, size: int) -> Module:
    """Returns an isolated operation whose operands and results have a new first axis of `size`."""
    with mlir_tools.context():
        parsed = ir.Module.parse(module.bytecode)
        main = mlir_tools.main(parsed)
        *_, operation, _ = main.entry_block.operations
        for value in [*main.arguments, *operation.results]:
            tensor = value.type
            value.set_type(ir.RankedTensorType.get([size, *tensor.shape], tensor.element_type))
        types = [x.type for x in main.arguments], [x.type for x in operation.results]
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        if "dimension" in operation.attributes:
            axis = operation.attributes["dimension"]
            moved = axis.value + 1 if axis.value >= 0 else axis.value
            operation.attributes["dimension"] = ir.IntegerAttr.get(axis.type, moved)
        parsed.operation.verify()
        return Module(parsed)
