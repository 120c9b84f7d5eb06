"""Faster forms of the operations that XLA's CPU backend runs badly.

Each rule raises `NotImplementedError` for what it does not recognize, which is left unchanged.
"""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir

from tff_jax_executor.modules import convolutions, operations, pooling
from tff_jax_executor.modules.operations import Operation, Rule
from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module

_MAX_OUTER_PRODUCTS = 20
_VECTOR_LANES = 16
_FUSED_WITH_AN_UPDATE = ("transpose", "multiply", "add", "subtract", "select")


def compiler_options(*, at_clients: bool, tensors: int) -> dict[str, Any]:
    """XLA's options for a stage that reads this many tensors.

    Never add `xla_cpu_copy_insertion_use_region_analysis`: it gives nested loops wrong results.
    """
    # The rules below need their barriers to outlast fusion, and JAX 0.10 drops them before it.
    disabled = ["cse_barrier_expander"]
    if at_clients:  # Each core has its own clients, so splitting an operation only makes them wait.
        disabled.append("cpu-parallel-task-assigner")
    # This pass makes a small loop one function. LLVM takes quadratic time over a large one, and
    # older XLA aborts the process if it holds a barrier.
    if tensors > 64 or jax.__version_info__ < (0, 12, 1):
        disabled.append("small-while-loop-hoisting")
    return {
        "xla_cpu_prefer_vector_width": 512,
        "xla_disable_hlo_passes": ",".join(disabled),
    }


def _convolution(op: Operation, x: Any, kernel: Any) -> Any:
    return convolve(x, kernel, **operations.convolution_options(op))


def convolve(x: Any, kernel: Any, **options: Any) -> Any:
    """XLA's fast kernels need channels last. Outside loops it transposes the operands itself, but
    inside one it falls back to plain nested loops, as it does for every gradient there."""
    numbers = options["dimension_numbers"]
    x, kernel = convolutions.channels_last(x, kernel, numbers)
    last, spatial = x.ndim - 1, range(1, x.ndim - 1)
    options["dimension_numbers"] = lax.ConvDimensionNumbers(
        (0, last, *spatial), (last, last - 1, *range(last - 1)), (0, last, *spatial)
    )
    if _is_thin(x, kernel, options):
        result = _thin_convolution(x, kernel, options)
    else:
        result = lax.conv_general_dilated(x, kernel, **options)
    return convolutions.from_channels_last(result, numbers)


def _is_thin(x: Any, kernel: Any, options: dict[str, Any]) -> bool:
    """Whether each output needs few inputs, as in a first layer or a depthwise one."""
    groups = options["feature_group_count"]
    return (
        x.dtype == kernel.dtype == options["preferred_element_type"] == np.float32
        and 0 < math.prod(kernel.shape[:-1]) <= pooling.MAX_WINDOW
        and kernel.shape[-1] >= _VECTOR_LANES // 2
        and (groups == 1 or groups == x.shape[-1] == kernel.shape[-1])
        and options["batch_group_count"] == 1
    )


def _thin_convolution(x: Any, kernel: Any, options: dict[str, Any]) -> Any:
    """A sum of shifted products. XLA's kernels would spend longer gathering than multiplying."""
    padding = [(*sides, gap - 1) for sides, gap in zip(options["padding"], options["lhs_dilation"])]
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *padding, (0, 0, 0)])
    x, kernel = lax.optimization_barrier((x, kernel))
    depth, channels = kernel.shape[-2:]
    window = (1, *kernel.shape[:-2], 1)
    strides, dilations = ((1, *options[name], 1) for name in ("window_strides", "rhs_dilation"))
    shifted = pooling.window_elements(x, window, strides, dilations)
    if options["feature_group_count"] == 1:
        shifted = [lax.index_in_dim(part, i, -1) for part in shifted for i in range(depth)]
    taps = kernel.reshape(-1, channels)
    products = (part * lax.expand_dims(tap, range(x.ndim - 1)) for part, tap in zip(shifted, taps))
    return lax.optimization_barrier(functools.reduce(lax.add, products))


def _weight_gradient(op: Operation, a: Any, b: Any) -> Any:
    """With a small batch, a dense layer's gradient costs more to store and read back than to
    compute. As a sum of outer products, it fuses into the update of the weights."""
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


def _only_updates_a_result(value: Any) -> bool:
    """Whether `value` is just scaled and added to something that the module returns. With any
    other use, XLA would compute it again for each."""
    steps = []
    while len(uses := list(value.uses)) == 1:
        user = uses[0].owner.operation
        if user.name == "func.return":
            return "stablehlo.add" in steps or "stablehlo.subtract" in steps
        steps.append(user.name)
        if user.name.removeprefix("stablehlo.") not in _FUSED_WITH_AN_UPDATE:
            break
        value = user.results[0]
    return False


@functools.lru_cache(maxsize=256)
def narrow_weights(module: Module) -> frozenset[tuple[int, ...]]:
    """The shapes of the weights updated as above whose rows are too short to fill a vector
    register, as a classifier's are. A loop is faster if it holds them transposed."""
    shapes = set()

    def visit(operation: ir.Operation) -> ir.WalkResult:
        op = Operation(operation)
        if operation.name == "stablehlo.dot_general" and _is_weight_gradient(op):
            columns, rows = sorted(operation.results[0].type.shape)  # type: ignore[attr-defined]
            if 1 < columns < _VECTOR_LANES and rows >= 4 * _VECTOR_LANES:
                shapes.add((rows, columns))
        return ir.WalkResult.ADVANCE

    with mlir_tools.context():
        ir.Module.parse(module.bytecode).operation.walk(visit)
    return frozenset(shapes)


RULES: dict[str, Rule] = {
    "stablehlo.convolution": _convolution,
    "stablehlo.dot_general": _weight_gradient,
    "stablehlo.reduce_window": pooling.pool,
    "stablehlo.select_and_scatter": pooling.gradient,
}
