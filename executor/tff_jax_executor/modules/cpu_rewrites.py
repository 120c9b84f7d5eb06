"""Faster forms of the operations that XLA's CPU backend runs badly.

Each rule raises `NotImplementedError` for what it does not recognize, which is left unchanged.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from tff_jax_executor.modules import (
    convolutions,
    few_channels,
    half_precision,
    operations,
    pooling,
    small_batches,
    updates,
)
from tff_jax_executor.modules.operations import Operation, Rule
from tff_jax_proto.module import Module

_MAX_KERNEL_ROWS = 7
_LARGE_BROADCAST = 1 << 22  # Elements.


def compiler_options(
    modules: Sequence[Module], *, on_one_core: bool, tensors: int
) -> dict[str, Any]:
    """Returns XLA's options for a kernel that calls these modules and reads this many tensors.

    Never add `xla_cpu_copy_insertion_use_region_analysis`: it gives nested loops wrong results.
    """
    # The rules below need their barriers to outlast fusion, and JAX 0.10 drops them before it.
    disabled = ["cse_barrier_expander"]
    if on_one_core:  # The others have their own clients, so a split operation would only wait.
        disabled.append("cpu-parallel-task-assigner")
    # This pass makes a small loop one function. LLVM takes quadratic time over a large one, and
    # older XLA aborts the process if it holds a barrier.
    if tensors > 64 or jax.__version_info__ < (0, 12, 1):
        disabled.append("small-while-loop-hoisting")
    options = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": ",".join(disabled)}
    if jax.__version_info__ < (0, 12, 1):
        return options
    if not jax.config.values["jax_disable_most_optimizations"]:
        # At its next level LLVM takes longer, and unrolls short loops that it should vectorize,
        # such as those over 16 channels.
        options["xla_backend_optimization_level"] = 1
    if on_one_core and _is_dense_with_small_batches(modules):
        # Products go to Eigen in place of YNNPACK, which copies a whole weight for a few inputs.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return options


def _is_dense_with_small_batches(modules: Sequence[Module]) -> bool:
    convolves = any(b"convolution" in module.bytecode for module in modules)
    return any(map(updates.updated_weights, modules)) and not convolves


def _convolution(op: Operation, x: Array, kernel: Array) -> Array:
    if op.active is None:
        with contextlib.suppress(NotImplementedError):
            return few_channels.convolution(op, x, kernel)
    return convolve(x, kernel, **operations.convolution_options(op))


def convolve(x: Array, kernel: Array, **options: Any) -> Array:
    """Convolves with channels last, in whichever form is fastest for these shapes.

    XLA's fast kernels need channels last. Outside loops it transposes the operands itself, but
    inside one it falls back to plain nested loops, as it does for every gradient there.
    """
    numbers = options["dimension_numbers"]
    x, kernel = convolutions.channels_last(x, kernel, numbers)
    last = x.ndim - 1
    spatial = range(1, last)
    options["dimension_numbers"] = lax.ConvDimensionNumbers(
        (0, last, *spatial), (last, last - 1, *range(last - 1)), (0, last, *spatial)
    )
    if _is_thin(x, kernel, options):
        result = _thin_convolution(x, kernel, options)
    elif _has_few_outputs(x, kernel, options):
        result = _convolution_by_rows(x, kernel, options)
    else:
        result = lax.conv_general_dilated(x, kernel, **options)
    return convolutions.from_channels_last(result, numbers)


def _is_thin(x: Array, kernel: Array, options: dict[str, Any]) -> bool:
    """Whether each output needs few inputs, as in a first layer or a depthwise one."""
    groups = options["feature_group_count"]
    return (
        x.dtype == kernel.dtype == options["preferred_element_type"] == np.float32
        and 0 < math.prod(kernel.shape[:-1]) <= pooling.MAX_WINDOW
        and kernel.shape[-1] >= updates.VECTOR_LANES // 2
        and (groups == 1 or groups == x.shape[-1] == kernel.shape[-1])
        and options["batch_group_count"] == 1
    )


def _thin_convolution(x: Array, kernel: Array, options: dict[str, Any]) -> Array:
    """Sums shifted products. XLA's kernels would spend longer gathering than multiplying."""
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


def _has_few_outputs(x: Array, kernel: Array, options: dict[str, Any]) -> bool:
    """Whether the output channels fill at most one vector register, as for the gradient of a small
    network's second layer."""
    return (
        x.dtype == kernel.dtype == options["preferred_element_type"] == np.float32
        and x.ndim > 2
        and 0 < kernel.shape[-1] <= updates.VECTOR_LANES
        and 1 < len(kernel) <= min(_MAX_KERNEL_ROWS, x.shape[1] // 2)
        and min(options["padding"][0]) >= 0
        and options["window_strides"][0] == options["rhs_dilation"][0] == 1
        and options["feature_group_count"] == options["batch_group_count"] == 1
    )


def _convolution_by_rows(x: Array, kernel: Array, options: dict[str, Any]) -> Array:
    """Gives each row of the kernel its own output channels, then adds them up, shifted. These are
    the same products, in a shape for which XLA's kernels are up to three times faster."""
    side_by_side = lax.concatenate(list(kernel[:, None]), kernel.ndim - 1)
    partial = lax.optimization_barrier(lax.conv_general_dilated(x, side_by_side, **options))
    height = partial.shape[1] - len(kernel) + 1
    rows = lax.split(partial, [kernel.shape[-1]] * len(kernel), x.ndim - 1)
    shifted = (lax.slice_in_dim(row, i, i + height, axis=1) for i, row in enumerate(rows))
    return lax.optimization_barrier(functools.reduce(lax.add, shifted))


def _product(op: Operation, a: Array, b: Array) -> Array:
    for rule in half_precision.product, small_batches.product:
        with contextlib.suppress(NotImplementedError):
            return rule(op, a, b)
    return updates.weight_gradient(op, a, b)


def _broadcast(op: Operation, x: Array) -> Array:
    """Puts a barrier before a large broadcast.

    Without it XLA would fuse a softmax's maximum with its broadcast, and store that at full size.
    """
    if not 1 < x.size < _LARGE_BROADCAST <= math.prod(op.shape):
        raise NotImplementedError
    return operations.RULES[op.mlir.name](op, lax.optimization_barrier(x))


RULES: dict[str, Rule] = {
    "stablehlo.broadcast_in_dim": _broadcast,
    "stablehlo.convolution": _convolution,
    "stablehlo.dot_general": _product,
    "stablehlo.reduce_window": pooling.pool,
    "stablehlo.select_and_scatter": pooling.gradient,
}
