"""Calls a stored module, unchanged, as a JAX primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import batching, mlir

from tff_jax_executor.modules.groups import Tensors
from tff_jax_executor.values.devices import Target
from tff_jax_executor.values.tensors import is_inexact
from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module

_call_p = Primitive("tff_jax_call")
_call_p.multiple_results = True


def call(module: Module, arguments: Sequence[Any]) -> Tensors:
    """Calls `module` on `arguments`, eagerly or under a trace."""
    if b"lapack_" in module.bytecode or b"blas_" in module.bytecode:
        _initialize_lapack()
    return _call_p.bind(*arguments, module=module)


@functools.cache
def _initialize_lapack() -> None:
    """Makes JAX load LAPACK, which it does when it first lowers an operation that needs it.

    A stored module skips that step, and would crash the process.
    """
    matrix = jax.ShapeDtypeStruct((2, 2), np.float32)
    jax.jit(jnp.linalg.cholesky).trace(matrix).lower(lowering_platforms=("cpu",))


@functools.lru_cache(maxsize=256)
def compiled(module: Module, target: Target | None) -> Callable[[Sequence[Any]], Tensors]:
    """Returns the module as a jitted function of a list of arrays."""
    jit = jax.jit if target is None else target.jit
    return jit(lambda arguments: call(module, arguments))


def call_differentiably(module: Module, arguments: Sequence[Any]) -> Tensors:
    """Calls `module`, with gradients from its stored VJP.

    StableHLO has lost `stop_gradient` and custom derivatives, so the module itself can't give them.
    """

    @jax.custom_vjp
    def function(*primals: Any) -> Tensors:
        return call(module, primals)

    def forward(*primals: Any) -> tuple[Tensors, Tensors]:
        values = [primal.value for primal in primals]
        return function(*values), values

    def backward(primals: Tensors, cotangents: Tensors) -> tuple[Any, ...]:
        given = [c for c, result in zip(cotangents, module.results) if is_inexact(result)]
        if all(isinstance(cotangent, SymbolicZero) for cotangent in given):
            return (None,) * len(primals)
        if module.vjp is None:
            raise TypeError(
                "Can't differentiate through a computation that has no stored derivative. Add "
                "differentiable=True to its @jax_computation. Only first derivatives are stored."
            )
        dense = [jnp.zeros(c.shape, c.dtype) if isinstance(c, SymbolicZero) else c for c in given]
        gradients = iter(call_differentiably(module.vjp, [*primals, *dense]))
        return tuple(next(gradients) if is_inexact(tensor) else None for tensor in module.arguments)

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*arguments)


def _abstract_eval(*avals: Any, module: Module) -> list[jax.core.ShapedArray]:
    shapes = module.result_shapes([aval.shape for aval in avals])
    return [jax.core.ShapedArray(s, result.dtype) for s, result in zip(shapes, module.results)]


def _lower(ctx: Any, *operands: Any, module: Module) -> Tensors:
    shapes = [aval.shape for aval in ctx.avals_in]
    platforms = ctx.module_context.platforms
    arguments = list(operands)
    if len(platforms) == 1 and not any(jax.export.is_symbolic_dim(d) for s in shapes for d in s):
        bytecode = module.specialize(shapes, platforms[0])
    else:  # The enclosing function is being exported, and will be specialized as a whole.
        bytecode = module.bytecode
        indexes = {p: functools.partial(np.int32, module.platform_index(p)) for p in platforms}
        if module.takes_platform_index:
            choose = mlir.lower_fun(lambda: jax.lax.platform_dependent(**indexes), False)
            index_ctx = ctx.replace(avals_in=[], avals_out=[jax.core.ShapedArray((), np.int32)])
            arguments = [*choose(index_ctx), *arguments]
    parsed = ir.Module.parse(bytecode)
    signature = mlir_tools.main(parsed).type
    outer = ctx.module_context
    name = mlir.merge_mlir_modules(outer.module, "stored", parsed, outer.symbol_table)
    converted = mlir_tools.convert_all(arguments, signature.inputs)
    results = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), converted).results
    return mlir_tools.convert_all(results, [_tensor_type(aval) for aval in ctx.avals_out])


def _tensor_type(aval: Any) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [dynamic if jax.export.is_symbolic_dim(size) else size for size in aval.shape]
    return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(aval.dtype))


def _batch(arguments: Any, axes: Any, *, module: Module) -> tuple[Tensors, list[int]]:
    """Implements `vmap` as a loop, since the module is opaque."""
    mapped = [None if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arguments, axes)]

    def one(slices: Tensors) -> Tensors:
        return call(module, [whole if s is None else s for s, whole in zip(slices, arguments)])

    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


_call_p.def_impl(lambda *arguments, module: compiled(module, None)(arguments))
_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_call_p, _lower)
batching.primitive_batchers[_call_p] = _batch
