"""Translates a stored module back into `lax`, so that it can be vectorized and rewritten.

An operation that has no rule runs as it was stored, in a module of its own. If that is not
possible either, so does the whole module. Under `vmap`, both become a loop.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from tff_jax_executor.modules import cpu_rewrites, operations, primitive
from tff_jax_executor.modules.operations import Operation, Rule
from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module

_log = logging.getLogger("tff_jax")
_UNSUPPORTED = (NotImplementedError, TypeError, ValueError, ir.MLIRError)


def call(module: Module, arguments: Sequence[Any], platform: str) -> list[Any]:
    """Traces `module`. This needs `jax.enable_x64`, as even 32-bit modules use 64 bits inside."""
    shapes = tuple(argument.shape for argument in arguments)
    return _translate(module, shapes, platform)(*arguments)


@functools.lru_cache(maxsize=256)
def _translate(module: Module, shapes: Any, platform: str) -> Callable[..., list[Any]]:
    bytecode = module.specialize(shapes, platform)
    tables = [cpu_rewrites.RULES, operations.RULES] if platform == "cpu" else [operations.RULES]

    def translated(*arguments: Any) -> list[Any]:
        try:
            with mlir_tools.context():
                parsed = ir.Module.parse(bytecode)
                return _Translator(parsed, tables).call("main", arguments)
        except _UNSUPPORTED as error:
            _log.debug("Running a module as stored: %s", error)
            return primitive.call(module, arguments)

    return jax.jit(translated)


class _Translator:
    def __init__(self, module: ir.Module, tables: Sequence[Mapping[str, Rule]]) -> None:
        self._functions = ir.SymbolTable(module.operation)
        self._tables = tables

    def call(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        return self._region(self._functions[name].regions[0], {}, *arguments)

    def _region(self, region: ir.Region, env: dict[ir.Value, Any], *arguments: Any) -> list[Any]:
        block = region.blocks[0]
        env.update(zip(block.arguments, arguments))
        *body, last = (view.operation for view in block.operations)
        for operation in body:
            env.update(zip(operation.results, self._operation(operation, env)))
        return [env[operand] for operand in last.operands]

    def _operation(self, operation: Any, env: dict[ir.Value, Any]) -> Sequence[Any]:
        operands = [env[operand] for operand in operation.operands]
        if operation.name == "func.call":
            return self.call(operation.attributes["callee"].value, operands)
        if operation.name == "stablehlo.composite":
            return self.call(operation.attributes["decomposition"].value, operands)
        regions = [functools.partial(self._region, region, env) for region in operation.regions]
        expected = [mlir_tools.describe(result.type) for result in operation.results]
        for table in self._tables:
            if operation.name in table:
                try:
                    results = table[operation.name](Operation(operation, regions), *operands)  # type: ignore[arg-type]
                except _UNSUPPORTED:
                    continue
                results = results if isinstance(results, tuple | list) else [results]
                if [(result.dtype, result.shape) for result in results] == expected:
                    return results
        _log.debug("Running an operation as stored: %s", operation.name)
        return _call_as_stored(operation, env)


def _is_constant(value: Any) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.name == "stablehlo.constant"


def _call_as_stored(operation: ir.Operation, env: dict[ir.Value, Any]) -> list[Any]:
    nested = list(mlir_tools.nested_operations(operation))
    blocks = [block for inner in nested for region in inner.regions for block in region]
    own = {result for inner in nested for result in inner.results}
    own.update(argument for block in blocks for argument in block.arguments)
    used = dict.fromkeys(v for inner in nested for v in inner.operands if v not in own)
    # A region such as a sort's comparator may capture constants, but no other values.
    constants = [value for value in used if _is_constant(value)]
    inputs = [value for value in used if not _is_constant(value)]

    fragment = ir.Module.create()
    with ir.InsertionPoint(fragment.body):
        types = [value.type for value in inputs], [result.type for result in operation.results]
        main = func.FuncOp("main", types)
    with ir.InsertionPoint(main.add_entry_block()):
        renamed = {value: value.owner.operation.clone().results[0] for value in constants}
        copy = operation.clone()
        func.ReturnOp(list(copy.results))
    renamed.update(zip(inputs, main.arguments))
    for inner in mlir_tools.nested_operations(copy):
        for index, operand in enumerate(inner.operands):
            if operand in renamed:
                inner.operands[index] = renamed[operand]
    fragment.operation.verify()  # Fails if the operation calls a function of its module.
    return primitive.call(Module(fragment), [env[value] for value in inputs])
