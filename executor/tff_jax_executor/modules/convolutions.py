"""Convolutions as matrix products, for a group of clients whose weights differ.

`vmap` would make them one convolution with a group for each client, which XLA runs several times
slower than a batched product.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from tff_jax_executor import arithmetic
from tff_jax_executor.modules import groups, operations
from tff_jax_executor.modules.operations import Operation, Rule
from tff_jax_proto import mlir_tools

_MAX_SLICES = 128  # Of a convolution's input. More would take too long to compile.


class _Axis(NamedTuple):
    """Along it, output `i` reads the inputs `i * stride + tap * gap - low`, for each tap."""

    outputs: int
    stride: int
    taps: int
    gap: int
    low: int
    spacing: int  # Of the inputs, with zeros in between.

    def swapped(self) -> "_Axis":
        """The same inputs, with the outputs and the taps in each other's roles."""
        return self._replace(outputs=self.taps, stride=self.gap, taps=self.outputs, gap=self.stride)

    def shifts(self, x: Any, axis: int, taps: Sequence[int]) -> list[Any]:
        """For each of `taps`, the input that it reads for every output."""
        span, first = (self.outputs - 1) * self.stride + 1, max(-self.low, 0)
        missing = span + (self.taps - 1) * self.gap - self.low - (x.shape[axis] - 1) * self.spacing
        padding = [(0, 0, 0)] * x.ndim
        padding[axis] = max(self.low, 0), max(missing - 1, 0), self.spacing - 1
        padded = lax.pad(x, np.zeros((), x.dtype), padding)
        starts = (first + tap * self.gap for tap in taps)
        return [lax.slice_in_dim(padded, at, at + span, self.stride, axis) for at in starts]


def rules_for_groups(shared: Callable[..., Any]) -> dict[str, Rule]:
    """`shared` stands for `lax.conv_general_dilated` where the clients share an operand."""
    return {"stablehlo.convolution": functools.partial(_convolution, shared)}


def channels_last(x: Any, kernel: Any, numbers: lax.ConvDimensionNumbers) -> tuple[Any, Any]:
    """`x` as [batch, *space, channel], and `kernel` as [*space, input, output]."""
    (batch, channel, *space), (output, inner, *taps), _ = numbers
    return lax.transpose(x, (batch, *space, channel)), lax.transpose(kernel, (*taps, inner, output))


def from_channels_last(result: Any, numbers: lax.ConvDimensionNumbers) -> Any:
    batch, channel, *space = numbers.out_spec
    return lax.transpose(result, np.argsort((batch, *space, channel)).tolist())


def _convolution(shared: Callable[..., Any], op: Operation, x: Any, kernel: Any) -> Any:
    options = operations.convolution_options(op)
    if 0 in (*x.shape, *kernel.shape, *op.shape):
        return jnp.zeros(op.shape, op.dtype)
    numbers = options["dimension_numbers"]
    axes = list(
        map(
            _Axis,
            [op.shape[axis] for axis in numbers.out_spec[2:]],
            options["window_strides"],
            [kernel.shape[axis] for axis in numbers.rhs_spec[2:]],
            options["rhs_dilation"],
            [low for low, _ in options["padding"]],
            options["lhs_dilation"],
        )
    )
    is_reversed = mlir_tools.made_by(op.mlir.operands[1], "stablehlo.reverse")
    if math.prod(axis.outputs for axis in axes) < math.prod(axis.taps for axis in axes):
        form, slices = _with_few_outputs, sum(axis.outputs for axis in axes)
    else:
        is_transposed = is_reversed or any(axis.spacing > 1 for axis in axes)
        form = _multiplied_first if is_transposed else _with_patches
        slices = sum(axis.taps for axis in axes)
    plain = functools.partial(shared, **options)
    convolve = custom_vmap(lambda x, kernel: plain(x, kernel))

    @convolve.def_vmap
    def convolve_for_group(size: int, varies: Sequence[bool], x: Any, kernel: Any) -> Any:
        if not all(varies):
            in_axes = [0 if own else None for own in varies]
            return jax.vmap(plain, in_axes, axis_size=size)(x, kernel), True
        if slices > _MAX_SLICES:
            name = "a convolution with a very large window"
            return groups.one_by_one(name, lambda *pair: [plain(*pair)], (x, kernel), varies)[
                0
            ], True
        return jax.vmap(functools.partial(_as_products, form, axes, options))(x, kernel), True

    return convolve(x, kernel)


def _as_products(
    form: Callable[..., Any], axes: list[_Axis], options: dict[str, Any], x: Any, kernel: Any
) -> Any:
    """The model's own groups become one more batch axis of the product."""
    x, kernel = channels_last(x, kernel, options["dimension_numbers"])
    dtype = options["preferred_element_type"]
    product = functools.partial(form, axes, options["precision"], dtype)
    count = options["feature_group_count"] * options["batch_group_count"]
    if count == 1:
        return from_channels_last(product(x, kernel), options["dimension_numbers"])
    axis = x.ndim - 1 if options["feature_group_count"] > 1 else 0
    x = x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])
    kernel = kernel.reshape(*kernel.shape[:-1], count, -1)
    result = jax.vmap(product, (axis, -2), -2)(x, kernel)
    return from_channels_last(lax.collapse(result, result.ndim - 2), options["dimension_numbers"])


def _patches(x: Any, axes: list[_Axis]) -> Any:
    """From [batch, *space, channel] to [batch, *outputs, *taps, channel]."""
    for number, axis in reversed(list(enumerate(axes, 1))):
        x = jnp.stack(axis.shifts(x, number, range(axis.taps)), len(axes) + 1)
    return x


def _with_patches(axes: list[_Axis], precision: Any, dtype: Any, x: Any, kernel: Any) -> Any:
    """The form of a forward pass."""
    return jnp.tensordot(
        _patches(x, axes), kernel, len(axes) + 1, precision=precision, preferred_element_type=dtype
    )


def _with_few_outputs(axes: list[_Axis], precision: Any, dtype: Any, x: Any, kernel: Any) -> Any:
    """The form of a kernel's gradient. Its patches are the forward pass's, so XLA shares them."""
    patches = _patches(x.swapaxes(0, -1), [axis.swapped() for axis in axes])
    summed = list(range(len(axes) + 1))
    result = jnp.tensordot(
        patches,
        jnp.moveaxis(kernel, -2, 0),
        (summed, summed),
        precision=precision,
        preferred_element_type=dtype,
    )
    return jnp.moveaxis(result, -2, 0)


def _multiplied_first(axes: list[_Axis], precision: Any, dtype: Any, x: Any, kernel: Any) -> Any:
    """The form of an input's gradient, which multiplies none of the zeros between its inputs.

    Such a kernel comes reversed. Reversing it again lets XLA read the weights where they are.
    """
    rank = len(axes)
    parts = jnp.tensordot(
        x,
        lax.rev(kernel, range(rank)),
        ([rank + 1], [rank]),
        precision=precision,
        preferred_element_type=dtype,
    )
    parts = arithmetic.widen(parts)  # [batch, *space, *taps, channel]
    for number, axis in enumerate(axes, 1):
        each = reversed(jnp.unstack(parts, axis=rank + 1))
        shifted = [axis.shifts(part, number, [tap])[0] for tap, part in enumerate(each)]
        parts = functools.reduce(jnp.add, shifted)
    return parts.astype(dtype)
