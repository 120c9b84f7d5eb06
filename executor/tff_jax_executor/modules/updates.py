"""Lets XLA's CPU backend update a dense layer's weights in one pass, in place."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from tff_jax_executor.modules import operations
from tff_jax_executor.modules.operations import Operation
from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module

VECTOR_LANES = 16
_MAX_OUTER_PRODUCTS = 20
_UPDATES = ("stablehlo.add", "stablehlo.subtract")
_FUSED_WITH_AN_UPDATE = (*_UPDATES, "stablehlo.transpose", "stablehlo.multiply", "stablehlo.select")


def weight_gradient(op: Operation, a: Array, b: Array) -> Array:
    """Computes a dense layer's gradient as a sum of outer products, which fuses into the update.

    With a small batch, the gradient costs more to store and read back than to compute.
    """
    if not _is_weight_gradient(op):
        raise NotImplementedError
    a, b = lax.optimization_barrier((a, b))  # Or XLA would recompute them for every product.
    return functools.reduce(lax.add, (a[i][:, None] * b[i][None] for i in range(len(a))))


def _is_weight_gradient(op: Operation) -> bool:
    if "algorithm" in op or operations.dot_dimensions(op) != (((0,), (0,)), ((), ())):
        return False
    values = *op.mlir.operands, *op.mlir.results
    if not all(str(v.type.element_type) == "f32" and v.type.rank == 2 for v in values):
        return False
    batch = values[0].type.shape[0]  # Negative if it is symbolic.
    return batch != 0 and batch <= _MAX_OUTER_PRODUCTS and _only_updates_a_result(values[2])


def _only_updates_a_result(value: ir.Value) -> bool:
    """Whether `value` is just scaled and added to something that the module returns. With any
    other use, XLA would compute it again for each."""
    steps: list[str] = []
    while len(uses := list(value.uses)) == 1:
        user: Any = uses[0].owner.operation
        if user.name == "func.return":
            return any(step in _UPDATES for step in steps)
        if user.name == "stablehlo.return" and _picks_a_platform(user.parent):
            user = user.parent
        elif user.name not in _FUSED_WITH_AN_UPDATE:
            break
        steps.append(user.name)
        value = user.results[0]
    return False


def _picks_a_platform(op: Any) -> bool:
    """Whether `op` is the branch by platform that JAX puts around each product.

    It is there until the module is specialized.
    """
    sizes = {len(region.blocks[0].operations) for region in op.regions}
    return op.name == "stablehlo.case" and len(op.results) == 1 and sizes == {2}


def _is_narrow(shape: Sequence[int]) -> bool:
    columns, rows = sorted(shape)
    return 1 < columns < VECTOR_LANES and rows >= 4 * VECTOR_LANES


@functools.lru_cache(maxsize=256)
def updated_weights(module: Module) -> frozenset[tuple[int, ...]]:
    """Returns the shapes of the weights that `weight_gradient` applies to."""
    with mlir_tools.context():
        parsed = ir.Module.parse(module.bytecode)
        return frozenset(
            tuple(op.results[0].type.shape)
            for op in mlir_tools.nested_operations(parsed.operation)
            if op.name == "stablehlo.dot_general" and _is_weight_gradient(Operation(op))
        )


def narrow_weights(module: Module) -> frozenset[tuple[int, ...]]:
    """Returns the shapes of the weights that a loop updates faster if it holds them transposed.

    They are those that `weight_gradient` applies to, and whose rows are too short to fill a vector
    register, as a classifier's are.
    """
    shapes = updated_weights(module)
    return frozenset((max(shape), min(shape)) for shape in shapes if _is_narrow(shape))


def order_after_reads(module: ir.Module) -> None:
    """Makes the update of each weight matrix wait for the backward pass's product with it.

    Nothing else orders the two, so in a loop XLA would copy the weights at every step. This only
    adds barriers, which change no value.
    """
    functions: Any = module.body.operations
    for block in (block for each in functions for region in each.regions for block in region):
        for weight in block.arguments:
            if getattr(weight.type, "rank", None) == 2 and not _is_narrow(weight.type.shape):
                _order_after_reads(weight, block)


def _order_after_reads(weight: ir.Value, block: ir.Block) -> None:
    def users(value: ir.Value, *names: str) -> list[Any]:
        found = (use.owner.operation for use in value.uses)
        return [op for op in found if op.name in names and op.block == block]

    views = [weight, *(op.result for op in users(weight, "stablehlo.transpose"))]
    products = [op for view in views for op in users(view, "stablehlo.dot_general")]
    if len(products) < 2:
        return
    last = functools.reduce(lambda a, b: b if a.is_before_in_block(b) else a, products)
    waiting = [op for op in users(weight, *_UPDATES) if last.is_before_in_block(op)]
    if not waiting:
        return
    with ir.InsertionPoint.after(last):
        barrier = stablehlo.OptimizationBarrierOp([weight, last.result]).operation
    # XLA drops from a barrier what nothing reads after it, so the product must go through it too.
    last.result.replace_all_uses_except(barrier.results[1], barrier)
    for use in list(weight.uses):
        user = use.owner.operation
        if user.block == block and barrier.is_before_in_block(user):
            user.operands[use.operand_number] = barrier.results[0]
