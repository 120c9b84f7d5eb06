"""The `lax` function for each StableHLO operation.

A rule takes an `Operation` and the values of its operands. It raises `NotImplementedError` for a
variant that it does not cover, and the operation then runs as it was stored.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import primitives
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from tff_jax_executor.modules import groups
from tff_jax_executor.modules.groups import Active, Tensors
from tff_jax_proto import mlir_tools

# All that the rules read, or may leave out without changing a result.
_KNOWN_ATTRIBUTES = frozenset(
    "base_dilations batch_group_count broadcast_dimensions compare_type comparison_direction "
    "dimension dimension_numbers dimensions dot_dimension_numbers edge_padding_high "
    "edge_padding_low feature_group_count indices_are_sorted interior_padding iota_dimension "
    "is_associative is_reverse lhs_dilation limit_indices operandSegmentSizes padding permutation "
    "precision_config resultSegmentSizes result_accuracy rhs_dilation scatter_dimension_numbers "
    "sharding slice_sizes start_indices strides unique_indices value window_dilations "
    "window_dimensions window_reversal window_strides".split()
)
_COSTLY = ("while", "dot", "dot_general", "convolution", "custom_call", "call", "composite")


@dataclasses.dataclass(frozen=True)
class Operation:
    """An MLIR operation, with its attributes as Python values."""

    mlir: Any
    regions: Sequence[Callable[[Sequence[Array], Active], Tensors]] = ()
    active: Active = None
    values: Mapping[ir.Value, Any] = dataclasses.field(default_factory=dict)  # Those traced so far.

    def __getitem__(self, name: str) -> Any:
        return self.mlir.attributes[name]

    def __contains__(self, name: str) -> bool:
        return name in self.mlir.attributes

    def has_known_attributes(self) -> bool:
        """Whether the rules know every attribute. One with a dialect's prefix is only a hint."""
        return all(name in _KNOWN_ATTRIBUTES or "." in name for name in self.mlir.attributes)

    @property
    def dtype(self) -> np.dtype:
        return mlir_tools.describe(self.mlir.results[0].type)[0]

    @property
    def shape(self) -> Any:
        return mlir_tools.describe(self.mlir.results[0].type)[1]

    def integer(self, name: str) -> int:
        return ir.IntegerAttr(self[name]).value

    def integers(self, name: str, default: Any = None) -> tuple[int, ...]:
        return tuple(self[name] if name in self or default is None else default)

    def flag(self, name: str) -> bool:
        return name in self and ir.BoolAttr(self[name]).value

    def padding(self, rank: int) -> list[tuple[int, int]]:
        if "padding" not in self or rank == 0:
            return [(0, 0)] * rank
        return [(low, high) for low, high in np.array(self["padding"]).tolist()]

    def precision(self) -> Any:
        if "precision_config" not in self or not len(self["precision_config"]):
            return (lax.Precision.DEFAULT,) * 2
        names = (stablehlo.PrecisionAttr(item).value for item in self["precision_config"])
        return tuple(lax.Precision[name] for name in names)

    def sole_operation(self, region: int, copies: int = 1) -> Any:
        """Returns the one operation of a region, or `None` if the region does anything more.

        It must take the region's arguments in order, and the region must return so many `copies` of
        its result.
        """
        block = self.mlir.regions[region].blocks[0]
        first = block.operations[0]
        last = block.operations[len(block.operations) - 1]
        is_sole = len(block.operations) == 2 and list(last.operands) == list(first.results) * copies
        is_in_order = list(first.operands) == list(block.arguments)
        return first.operation if is_sole and is_in_order else None

    def combiner(self, region: int = 0, copies: int = 1) -> Callable[..., Any] | None:
        """Returns the `lax` function that a region applies, if it is a single elementwise one."""
        sole = self.sole_operation(region, copies)
        return _ELEMENTWISE.get(sole.name.removeprefix("stablehlo.")) if sole else None


Rule = Callable[..., Any]

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": lax.abs,
    "add": lax.add,
    "and": lax.bitwise_and,
    "atan2": lax.atan2,
    "cbrt": lax.cbrt,
    "ceil": lax.ceil,
    "clamp": lax.clamp,
    "complex": lax.complex,
    "cosine": lax.cos,
    "count_leading_zeros": lax.clz,
    "divide": lax.div,
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "floor": lax.floor,
    "imag": lax.imag,
    "is_finite": lax.is_finite,
    "log": lax.log,
    "log_plus_one": lax.log1p,
    "logistic": lax.logistic,
    "maximum": lax.max,
    "minimum": lax.min,
    "multiply": lax.mul,
    "negate": lax.neg,
    "not": lax.bitwise_not,
    "or": lax.bitwise_or,
    "popcnt": lax.population_count,
    "power": lax.pow,
    "real": lax.real,
    "remainder": lax.rem,
    "round_nearest_afz": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_nearest_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "rsqrt": lax.rsqrt,
    "select": lax.select,
    "shift_left": lax.shift_left,
    "shift_right_arithmetic": lax.shift_right_arithmetic,
    "shift_right_logical": lax.shift_right_logical,
    "sign": lax.sign,
    "sine": lax.sin,
    "sqrt": lax.sqrt,
    "subtract": lax.sub,
    "tan": lax.tan,
    "tanh": lax.tanh,
    "xor": lax.bitwise_xor,
}
_CHLO = ["acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh"]
_COMBINERS = lax.add, lax.mul, lax.max, lax.min
_SCANS: dict[Any, Rule] = dict(zip(_COMBINERS, [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin]))
_SCATTERS: dict[Any, Rule] = dict(
    zip(_COMBINERS, [lax.scatter_add, lax.scatter_mul, lax.scatter_max, lax.scatter_min])
)
_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}


def _elementwise(function: Callable[..., Any]) -> Rule:
    def rule(op: Operation, *operands: Array) -> Array:
        if "result_accuracy" in op and "DEFAULT" not in str(op["result_accuracy"]):
            raise NotImplementedError
        return function(*operands)

    return rule


def _constant(op: Operation) -> Any:
    value: Any = ir.DenseElementsAttr(op["value"])
    if not value.is_splat:
        return np.array(value, op.dtype).reshape(op.shape)
    if op.dtype.kind == "c":
        raise NotImplementedError
    scalar = np.array(value.get_splat_value().value).astype(op.dtype)
    return lax.broadcast(scalar, op.shape) if op.shape else scalar


def comparison(operation: Any) -> str:
    attributes = operation.attributes
    if "compare_type" in attributes and "TOTALORDER" in str(attributes["compare_type"]):
        raise NotImplementedError
    return stablehlo.ComparisonDirectionAttr(attributes["comparison_direction"]).value


def _convert(op: Operation, x: Array) -> Array:
    if x.dtype.kind == "c":
        raise NotImplementedError
    # JAX would convert a constant with NumPy, whose NaNs and overflows differ from XLA's.
    traced = x if isinstance(x, jax.core.Tracer) else lax.copy_p.bind(x)
    return lax.convert_element_type(traced, op.dtype)


def _broadcast_in_dim(op: Operation, x: Array) -> Array:
    dimensions = op.integers("broadcast_dimensions")
    order = np.argsort(dimensions).tolist()  # `lax` needs them in increasing order.
    return lax.broadcast_in_dim(lax.transpose(x, order), op.shape, sorted(dimensions))


def _slice(op: Operation, x: Array) -> Array:
    return lax.slice(x, *map(op.integers, ["start_indices", "limit_indices", "strides"]))


def _dynamic_slice(op: Operation, x: Array, *starts: Array) -> Array:
    return lax.dynamic_slice(x, starts, op.shape, allow_negative_indices=False)


def _dynamic_update_slice(op: Operation, x: Array, update: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


def _pad(op: Operation, x: Array, value: Any) -> Array:
    sides = map(op.integers, ["edge_padding_low", "edge_padding_high", "interior_padding"])
    return lax.pad(x, value, list(zip(*sides)))


def dot_dimensions(op: Operation) -> Any:
    d = stablehlo.DotDimensionNumbers(op["dot_dimension_numbers"])
    return (
        (tuple(d.lhs_contracting_dimensions), tuple(d.rhs_contracting_dimensions)),
        (tuple(d.lhs_batching_dimensions), tuple(d.rhs_batching_dimensions)),
    )


def _dot_general(op: Operation, a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, dot_dimensions(op), op.precision(), op.dtype)


def _dot(op: Operation, a: Array, b: Array) -> Array:
    return lax.dot(a, b, precision=op.precision(), preferred_element_type=op.dtype)


def convolution_options(op: Operation) -> dict[str, Any]:
    """Returns the keyword arguments of `lax.conv_general_dilated`."""
    if "window_reversal" in op and any(op["window_reversal"]):
        raise NotImplementedError
    d = stablehlo.ConvDimensionNumbers(op["dimension_numbers"])
    ones = [1] * len(d.input_spatial_dimensions)
    kernel_features = d.kernel_output_feature_dimension, d.kernel_input_feature_dimension
    return {
        "window_strides": op.integers("window_strides", ones),
        "padding": op.padding(len(ones)),
        "lhs_dilation": op.integers("lhs_dilation", ones),
        "rhs_dilation": op.integers("rhs_dilation", ones),
        "dimension_numbers": lax.ConvDimensionNumbers(
            (d.input_batch_dimension, d.input_feature_dimension, *d.input_spatial_dimensions),
            (*kernel_features, *d.kernel_spatial_dimensions),
            (d.output_batch_dimension, d.output_feature_dimension, *d.output_spatial_dimensions),
        ),
        "feature_group_count": op.integer("feature_group_count"),
        "batch_group_count": op.integer("batch_group_count"),
        "precision": op.precision(),
        "preferred_element_type": op.dtype,
    }


def _reducer(op: Operation, operands: tuple[Any, ...]) -> tuple[Any, Any, Callable[..., Any]]:
    """Returns the inputs, the initial values and the function of a reduction.

    Given a plain `lax.add` or `lax.max`, JAX uses the primitive that it has for that case.
    """
    count = len(operands) // 2
    if count == 1 and (combiner := op.combiner()):
        return *operands, combiner  # type: ignore[return-value]
    return operands[:count], operands[count:], lambda a, b: tuple(op.regions[0]([*a, *b], None))


def _reduce(op: Operation, *operands: Array) -> Array | Tensors:
    return lax.reduce(*_reducer(op, operands), op.integers("dimensions"))


def _reduce_window(op: Operation, *operands: Array) -> Array | Tensors:
    ones = [1] * operands[0].ndim
    window = op.integers("window_dimensions")
    strides = op.integers("window_strides", ones)
    gaps = op.integers("base_dilations", ones), op.integers("window_dilations", ones)
    return lax.reduce_window(*_reducer(op, operands), window, strides, op.padding(len(ones)), *gaps)


def pool_gradient_options(op: Operation, initial: Array) -> dict[str, Any]:
    """Returns the parameters of a `select_and_scatter` that is max or min pooling's gradient."""
    select = op.sole_operation(0)
    if not select or select.name != "stablehlo.compare" or comparison(select) not in ("GE", "LE"):
        raise NotImplementedError
    if op.combiner(1) is not lax.add or not isinstance(initial, np.ndarray) or initial != 0:
        raise NotImplementedError
    ones = [1] * len(op.shape)
    return {
        "select_prim": lax.ge_p if comparison(select) == "GE" else lax.le_p,
        "window_dimensions": op.integers("window_dimensions", ones),
        "window_strides": op.integers("window_strides", ones),
        "padding": tuple(op.padding(len(ones))),
    }


def _select_and_scatter(op: Operation, x: Array, source: Array, initial: Array) -> Array:
    return primitives.select_and_scatter_add_p.bind(source, x, **pool_gradient_options(op, initial))


def _vectors_last(indexes: Array, dimension: int, batching: list[int]) -> tuple[Any, Any]:
    """Moves the axis of index vectors to the end, as `lax` needs, and renumbers `batching`."""
    if dimension == indexes.ndim:
        return lax.expand_dims(indexes, [dimension]), tuple(batching)
    return jnp.moveaxis(indexes, dimension, -1), tuple(d - (d > dimension) for d in batching)


def _gather(op: Operation, x: Array, indexes: Array) -> Array:
    d = stablehlo.GatherDimensionNumbers(op["dimension_numbers"])
    indexes, batching = _vectors_last(indexes, d.index_vector_dim, d.start_indices_batching_dims)
    fields = d.offset_dims, d.collapsed_slice_dims, d.start_index_map, d.operand_batching_dims
    numbers = lax.GatherDimensionNumbers(*map(tuple, [*fields, batching]))
    return lax.gather(x, indexes, numbers, op.integers("slice_sizes"), mode="clip")


def _scatter(op: Operation, *operands: Array) -> Array:
    block = op.mlir.regions[0].blocks[0]
    first = block.operations[0]
    overwrites = len(block.operations) == 1 and first.operands[0] == block.arguments[1]
    scatter = lax.scatter if overwrites else _SCATTERS.get(op.combiner())
    if scatter is None or len(operands) != 3:
        raise NotImplementedError
    x, indexes, updates = operands
    d = stablehlo.ScatterDimensionNumbers(op["scatter_dimension_numbers"])
    indexes, batching = _vectors_last(indexes, d.index_vector_dim, d.scatter_indices_batching_dims)
    fields = d.update_window_dims, d.inserted_window_dims, d.scattered_dims_to_operand_dims
    numbers = lax.ScatterDimensionNumbers(*map(tuple, [*fields, d.input_batching_dims, batching]))
    is_unique = op.flag("unique_indices")
    return scatter(x, indexes, updates, numbers, unique_indices=is_unique, mode="drop")


def _while(op: Operation, *state: Array) -> Tensors:
    condition, body = op.regions
    return groups.while_loop(lambda *args: condition(*args)[0], body, list(state), op.active)


def _branch(op: Operation, index: Array) -> Tensors:
    names = (inner.name.partition(".")[2] for inner in mlir_tools.nested_operations(op.mlir))
    types = (mlir_tools.describe(result.type) for result in op.mlir.results)
    branches = [functools.partial(region, ()) for region in op.regions]
    like = [jnp.zeros(shape, dtype) for dtype, shape in types]
    is_cheap = not any(name in _COSTLY for name in names)
    return groups.switch(index, branches, like, op.active, cheap=is_cheap)


def _case(op: Operation, index: Array) -> Tensors:
    last = np.int32(len(op.regions) - 1)  # Runs for any index out of range.
    return _branch(op, lax.select((index < 0) | (index > last), last, index))


def _scan(op: Operation, *operands: Array) -> tuple[Array, Array]:
    """Translates the cumulative sums and the like that JAX writes for a GPU."""
    combine = op.combiner(copies=2)
    if len(operands) != 2 or combine is None or combine not in _SCANS:
        raise NotImplementedError
    x, initial = operands
    axis = op.integer("dimension")
    reverse = op.flag("is_reverse")
    initial = jnp.broadcast_to(jnp.expand_dims(initial, axis), x.shape)
    totals = combine(_SCANS[combine](x, axis, reverse), initial)
    last = 0 if reverse else x.shape[axis] - 1
    return totals, lax.index_in_dim(totals, last, axis, keepdims=False)


_STABLEHLO: dict[str, Rule] = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "bitcast_convert": lambda op, x: lax.bitcast_convert_type(x, op.dtype),
    "broadcast_in_dim": _broadcast_in_dim,
    "case": _case,
    "compare": lambda op, a, b: _COMPARISONS[comparison(op.mlir)](a, b),
    "concatenate": lambda op, *xs: lax.concatenate(xs, op.integer("dimension")),
    "constant": _constant,
    "convert": _convert,
    "convolution": lambda op, x, w: lax.conv_general_dilated(x, w, **convolution_options(op)),
    "dot": _dot,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "if": lambda op, predicate: _branch(op, jnp.where(predicate, np.int32(0), np.int32(1))),
    "iota": lambda op: lax.broadcasted_iota(op.dtype, op.shape, op.integer("iota_dimension")),
    "optimization_barrier": lambda op, *xs: lax.optimization_barrier(xs),
    "pad": _pad,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "reshape": lambda op, x: lax.reshape(x, op.shape),
    "reverse": lambda op, x: lax.rev(x, op.integers("dimensions")),
    "scatter": _scatter,
    "select_and_scatter": _select_and_scatter,
    "slice": _slice,
    "transpose": lambda op, x: lax.transpose(x, op.integers("permutation")),
    "while": _while,
}

RULES: dict[str, Rule] = {
    **{f"stablehlo.{name}": rule for name, rule in _STABLEHLO.items()},
    **{f"chlo.{name}": _elementwise(getattr(lax, name)) for name in _CHLO},
    "chlo.scan": _scan,
    "sdy.sharding_constraint": lambda op, *operands: operands,
}
