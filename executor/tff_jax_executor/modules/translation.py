"""Translates a stored module back into `lax`, so that it can be vectorized and rewritten.

An operation runs as it was stored, in a module of its own, unless a rule is sure of it: the rule
knows all its attributes, and gives results of its types. If it can't be taken out of its module,
the whole module runs as stored.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

from tff_jax_executor.modules import (
    convolutions,
    cpu_rewrites,
    gpu_rewrites,
    operations,
    stored,
    updates,
)
from tff_jax_executor.modules.groups import Active, Tensors
from tff_jax_executor.modules.operations import Operation, Rule
from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module

_log = logging.getLogger("tff_jax")
_UNSUPPORTED = (NotImplementedError, TypeError, ValueError, ir.MLIRError)


def call(module: Module, arguments: Sequence[Any], active: Active, platform: str) -> Tensors:
    """Traces `module`. This needs `jax.enable_x64`, as even 32-bit modules use 64 bits inside."""
    shapes = tuple(argument.shape for argument in arguments)
    return _translate(module, shapes, platform)(active, *arguments)


def _tables(platform: str, vectorized: bool) -> list[Mapping[str, Rule]]:
    """Returns the tables of rules, in the order in which an operation tries them."""
    is_cpu = platform == "cpu"
    tables = [cpu_rewrites.RULES if is_cpu else gpu_rewrites.RULES]
    if vectorized:
        shared = cpu_rewrites.convolve if is_cpu else jax.lax.conv_general_dilated
        tables.insert(0, convolutions.rules_for_groups(shared))
    return [*tables, operations.RULES]


@functools.lru_cache(maxsize=256)
def _translate(module: Module, shapes: Any, platform: str) -> Callable[..., Tensors]:
    bytecode = module.specialize(shapes, platform)

    def translated(active: Active, *arguments: Any) -> Tensors:
        try:
            with mlir_tools.context():
                parsed = ir.Module.parse(bytecode)
                if platform == "cpu" and active is None:
                    updates.order_after_reads(parsed)
                translator = _Translator(parsed, _tables(platform, active is not None))
                return translator.call("main", arguments, active)
        except _UNSUPPORTED as error:
            _log.debug("Running a module as stored: %s", error)
            cause = str(error).partition("\n")[0]
            return stored.call_module(module, arguments, f"a whole module ({cause})", active)

    return jax.jit(translated)


class _Translator:
    def __init__(self, module: ir.Module, tables: Sequence[Mapping[str, Rule]]) -> None:
        self._functions = ir.SymbolTable(module.operation)
        self._tables = tables

    def call(self, name: str, arguments: Sequence[Any], active: Active) -> Tensors:
        return self._region(self._functions[name].regions[0], {}, arguments, active)

    def _region(
        self, region: ir.Region, env: dict[ir.Value, Any], arguments: Sequence[Any], active: Active
    ) -> Tensors:
        block = region.blocks[0]
        env.update(zip(block.arguments, arguments))
        *body, last = (view.operation for view in block.operations)
        for operation in body:
            env.update(zip(operation.results, self._operation(operation, env, active)))
        return [env[operand] for operand in last.operands]

    def _operation(self, operation: Any, env: dict[ir.Value, Any], active: Active) -> Sequence[Any]:
        operands = [env[operand] for operand in operation.operands]
        if operation.name == "func.call":
            return self.call(operation.attributes["callee"].value, operands, active)
        if operation.name == "stablehlo.composite":
            return self.call(operation.attributes["decomposition"].value, operands, active)
        regions = [functools.partial(self._region, region, env) for region in operation.regions]
        op = Operation(operation, regions, active, env)
        expected = [mlir_tools.describe(result.type) for result in operation.results]
        for table in self._tables if op.has_known_attributes() else ():
            if operation.name in table:
                try:
                    results = table[operation.name](op, *operands)
                except _UNSUPPORTED:
                    continue
                results = results if isinstance(results, tuple | list) else [results]
                if [(result.dtype, result.shape) for result in results] == expected:
                    return results
        _log.debug("Running an operation as stored: %s", operation.name)
        return stored.call_operation(operation, env, active)
