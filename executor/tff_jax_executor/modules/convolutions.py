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
from jax import Array, lax
from jax.custom_batching import custom_vmap

from tff_jax_executor.modules import groups, operations
from tff_jax_executor.modules.operations import Operation, Rule
from tff_jax_executor.values import arithmetic
from tff_jax_proto import mlir_tools

_MAX_SLICES = 256  # More slices of a convolution's input would take too long to compile.


class Axis(NamedTuple):
    """One spatial axis of a convolution. A *tap* is one position in the kernel.

    Output `i` reads the inputs `i * stride + tap * gap - low`, for each tap.
    """

    outputs: int
    stride: int
    taps: int
    gap: int
    low: int
    spacing: int  # The distance between inputs, which have zeros in between: `lhs_dilation`.

    def swapped(self) -> "Axis":
        """Returns the axis that reads the same inputs, with outputs and taps swapping roles."""
        return self._replace(outputs=self.taps, stride=self.gap, taps=self.outputs, gap=self.stride)

    def padding(self, inputs: int) -> tuple[int, int, int]:
        """Returns `lax.pad`'s configuration for the zeros that the taps read. It crops nothing."""
        read = (self.outputs - 1) * self.stride + (self.taps - 1) * self.gap + 1
        present = self.low + (inputs - 1) * self.spacing + 1
        return max(self.low, 0), max(read - present, 0), self.spacing - 1

    def window(self, tap: int) -> slice:
        """Returns the slice of the padded inputs that `tap` reads, one for each output."""
        start = max(-self.low, 0) + tap * self.gap
        return slice(start, start + (self.outputs - 1) * self.stride + 1, self.stride)


def rules_for_groups(shared: Callable[..., Any]) -> dict[str, Rule]:
    """Returns the rule for convolutions under `vmap`.

    Where the clients share an operand, it calls `shared` in place of `lax.conv_general_dilated`.
    """
    return {"stablehlo.convolution": functools.partial(_convolution, shared)}


def channels_last(x: Array, kernel: Array, numbers: lax.ConvDimensionNumbers) -> tuple[Any, Any]:
    """Transposes `x` to [batch, *space, channel], and `kernel` to [*space, input, output]."""
    (batch, channel, *space), (output, inner, *taps), _ = numbers
    return lax.transpose(x, (batch, *space, channel)), lax.transpose(kernel, (*taps, inner, output))


def from_channels_last(result: Array, numbers: lax.ConvDimensionNumbers) -> Array:
    batch, channel, *space = numbers.out_spec
    return lax.transpose(result, np.argsort((batch, *space, channel)).tolist())


def axes_of(op: Operation, kernel: Array, options: dict[str, Any]) -> list[Axis]:
    """Describes each spatial axis of a convolution."""
    numbers = options["dimension_numbers"]
    sizes = [op.shape[axis] for axis in numbers.out_spec[2:]]
    windows = [kernel.shape[axis] for axis in numbers.rhs_spec[2:]]
    strides = options["window_strides"]
    gaps = options["rhs_dilation"]
    lows = [low for low, _ in options["padding"]]
    return list(map(Axis, sizes, strides, windows, gaps, lows, options["lhs_dilation"]))


def has_few_outputs(axes: Sequence[Axis]) -> bool:
    """Whether the output has fewer positions than the kernel, as a kernel's gradient has."""
    return math.prod(axis.outputs for axis in axes) < math.prod(axis.taps for axis in axes)


def is_input_gradient(op: Operation, axes: Sequence[Axis]) -> bool:
    """Whether the kernel is reversed or the input is dilated, as in an input's gradient."""
    is_reversed = mlir_tools.made_by(op.mlir.operands[1], "stablehlo.reverse")
    return is_reversed or any(axis.spacing > 1 for axis in axes)


def _convolution(shared: Callable[..., Any], op: Operation, x: Array, kernel: Array) -> Array:
    options = operations.convolution_options(op)
    if 0 in (*x.shape, *kernel.shape, *op.shape):
        return jnp.zeros(op.shape, op.dtype)
    axes = axes_of(op, kernel, options)
    outputs = math.prod(axis.outputs for axis in axes)
    taps = math.prod(axis.taps for axis in axes)
    form = _with_patches
    if has_few_outputs(axes):
        form = _with_few_outputs
    elif is_input_gradient(op, axes):
        form = _multiplied_first
    plain = functools.partial(shared, **options)
    convolve = custom_vmap(lambda x, kernel: plain(x, kernel))

    @convolve.def_vmap
    def convolve_for_group(size: int, varies: Sequence[bool], x: Array, kernel: Array) -> Any:
        if not all(varies):
            in_axes = [0 if own else None for own in varies]
            return jax.vmap(plain, in_axes, axis_size=size)(x, kernel), True
        if min(outputs, taps) > _MAX_SLICES:
            name = "a convolution with a very large window"
            (result,) = groups.one_by_one(name, lambda *pair: [plain(*pair)], (x, kernel), varies)
            return result, True
        return jax.vmap(functools.partial(_as_products, form, axes, options))(x, kernel), True

    return convolve(x, kernel)


def _as_products(
    form: Callable[..., Any], axes: list[Axis], options: dict[str, Any], x: Array, kernel: Array
) -> Array:
    """Computes one client's convolution by `form`.

    The convolution's own feature or batch groups become one more batch axis of the product.
    """
    if form is _multiplied_first:  # Done first, so that XLA cancels it against JAX's reversal.
        kernel = lax.rev(kernel, sorted(options["dimension_numbers"].rhs_spec[2:]))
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


def _shifted(x: Array, axes: list[Axis], places: Sequence[Sequence[int]]) -> list[Any]:
    """Returns the slice of `x`, which is [batch, *space, channel], that each of `places` reads."""
    sides = [axis.padding(size) for axis, size in zip(axes, x.shape[1:])]
    padded = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *sides, (0, 0, 0)])

    def read(place: Sequence[int]) -> Any:
        windows = [slice(0, len(x), 1), *map(Axis.window, axes, place), slice(0, x.shape[-1], 1)]
        return lax.slice(padded, *zip(*((each.start, each.stop, each.step) for each in windows)))

    return list(map(read, places))


def _places(axes: list[Axis]) -> list[tuple[int, ...]]:
    return list(np.ndindex(*(axis.taps for axis in axes)))


def _patches(x: Array, axes: list[Axis]) -> Array:
    """Makes patches, from [batch, *space, channel] to [batch, *outputs, taps * channel]."""
    return jnp.concatenate(_shifted(x, axes, _places(axes)), axis=-1)


def _with_patches(
    axes: list[Axis], precision: Any, dtype: np.dtype, x: Array, kernel: Array
) -> Array:
    """Multiplies the input's patches by the kernel. This form suits a forward pass."""
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return _product(_patches(x, axes), matrix, [x.ndim - 1], [0], precision, dtype)


def _with_few_outputs(
    axes: list[Axis], precision: Any, dtype: np.dtype, x: Array, kernel: Array
) -> Array:
    """Takes a patch for each tap, and not for each output. This form suits a kernel's gradient.

    Its patches are then those of the forward pass, so XLA computes them once.
    """
    patches = _patches(x.swapaxes(0, -1), [axis.swapped() for axis in axes])
    summed = list(range(len(axes) + 1))
    flat = _product(patches, jnp.moveaxis(kernel, -2, 0), summed, summed, precision, dtype)
    return jnp.moveaxis(flat.reshape(*(axis.outputs for axis in axes), len(x), -1), -2, 0)


def _multiplied_first(
    axes: list[Axis], precision: Any, dtype: np.dtype, x: Array, kernel: Array
) -> Array:
    """Multiplies by every tap, and then shifts and adds. This form suits an input's gradient.

    It multiplies none of the zeros between dilated inputs. It takes the kernel reversed, which is
    how the forward pass holds it.
    """
    places = _places(axes)
    rank = len(axes)
    flat = kernel.swapaxes(-1, -2).reshape(-1, kernel.shape[-2])
    parts = jnp.split(_product(x, flat, [rank + 1], [1], precision, dtype), len(places), axis=-1)
    shifted = (_shifted(part, axes, [place])[0] for part, place in zip(parts, reversed(places)))
    return functools.reduce(jnp.add, map(arithmetic.widen, shifted)).astype(dtype)


def _product(
    a: Array, b: Array, of_a: list[int], of_b: list[int], precision: Any, dtype: np.dtype
) -> Array:
    return lax.dot_general(a, b, ((of_a, of_b), ((), ())), precision, dtype)
