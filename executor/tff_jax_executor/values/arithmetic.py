"""The intrinsics' arithmetic on single tensors. It works on NumPy arrays and JAX tracers alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.values import tensors
from tff_jax_executor.values.tensors import Tensor
from tff_jax_executor.values.tracing import array_module
from tff_jax_proto import structs
from tff_jax_proto.dimensions import ShapeError

# A check reports the lowest index of a client that fails it, or this if none does.
NO_CLIENT = np.int32(np.iinfo(np.int32).max)


def zeros(type_spec: fl.TensorType) -> np.ndarray:
    """Returns zeros of this type. A dimension of unknown size gets size zero."""
    return np.zeros([size or 0 for size in type_spec.shape or ()], type_spec.dtype)


def extreme(dtype: np.dtype, *, largest: bool, finite: bool) -> np.ndarray:
    """Returns the largest or smallest value of `dtype`, which is the identity of `min` or `max`.

    For floats that is an infinity, unless it must be `finite`, as TFF's result for no clients is.
    """
    if dtype.kind == "b":
        return np.array(largest)
    if tensors.kind(dtype) == "i":
        return np.array(np.iinfo(dtype).max if largest else np.iinfo(dtype).min, dtype)
    size = jnp.finfo(dtype).max if finite else np.inf
    return np.array(size if largest else -size, dtype)


def accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which to sum values of `dtype`.

    Half-precision values add up in float32, or a large cohort would lose most of them to rounding.
    """
    return np.dtype(np.float32) if tensors.kind(dtype) == "f" and dtype.itemsize < 4 else dtype


def widened(type_spec: fl.Type) -> list[fl.TensorType]:
    """Returns the type of an accumulator for each tensor of `type_spec`."""
    leaves = structs.leaf_types(type_spec)
    return [fl.TensorType(accumulator_dtype(leaf.dtype), leaf.shape) for leaf in leaves]


def widen(value: Tensor) -> Tensor:
    """Casts `value` to the dtype in which it is summed."""
    return value.astype(accumulator_dtype(value.dtype))


def require_same_shape(a: Tensor, b: Tensor) -> None:
    if a.shape != b.shape:
        raise ShapeError(
            f"Can't aggregate tensors of different shapes, {list(a.shape)} and {list(b.shape)}. "
            "Reduce or pad them to one shape first."
        )


def divide(a: Tensor, b: Tensor, dtype: np.dtype) -> Tensor:
    """Returns `a / b` as `dtype`. An integer result is rounded down."""
    if tensors.kind(dtype) == "i":
        return (a // b).astype(dtype)
    wide = accumulator_dtype(dtype)
    return (a.astype(wide) / b.astype(wide)).astype(dtype)


def bound_for_each(bounds: Sequence[Tensor], values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns a bound for each of `values`. A secure sum may give just one for them all."""
    if len(bounds) == len(values):
        return bounds
    return [*bounds] * len(values)


def _unsigned(*values: Tensor) -> list[Tensor]:
    """Casts `values` to the one unsigned dtype that is as wide as the widest of them."""
    dtype = np.dtype(f"u{max(value.dtype.itemsize for value in values)}")
    return [value.astype(dtype) for value in values]


def exceeds(value: Tensor, bound: Tensor) -> Tensor:
    """Whether any of `value` is outside 0 to `bound`, whatever their integer dtypes."""
    wide_value, wide_bound = _unsigned(value, bound)
    return ((value < 0) | (bound < 0) | (wide_value > wide_bound)).any()


def exceeds_bits(value: Tensor, bits: Tensor) -> Tensor:
    """Whether any of `value` is negative or needs more than `bits` bits."""
    xp = array_module()
    wide_value, wide_bits = _unsigned(value, bits)
    top = 8 * wide_value.dtype.itemsize - 1
    too_large = (wide_bits <= top) & (wide_value >> xp.minimum(wide_bits, top) != 0)
    return ((value < 0) | (bits < 0) | too_large).any()


def is_bad_modulus(value: Tensor, modulus: Tensor) -> Tensor:
    """Whether `modulus` is not positive. It takes `value` only to match the other checks."""
    return (modulus <= 0).any()


def residue(value: Tensor, modulus: Tensor) -> Tensor:
    """Returns `value % modulus` as Python defines it, in an unsigned dtype that holds both."""
    xp = array_module()
    wide_value, wide_modulus = _unsigned(value, modulus)
    remainder = xp.where(value < 0, -wide_value, wide_value) % wide_modulus
    return xp.where((value < 0) & (remainder != 0), wide_modulus - remainder, remainder)


def residue_dtype(value: np.dtype, modulus: np.dtype) -> np.dtype:
    """Returns the dtype that `residue` gives for arguments of these dtypes."""
    return np.dtype(f"u{max(value.itemsize, modulus.itemsize)}")


def add_residues(a: Tensor, b: Tensor, modulus: Tensor) -> Tensor:
    """Returns `(a + b) % modulus`, without overflow."""
    headroom = modulus.astype(a.dtype) - b
    return array_module().where(a >= headroom, a - headroom, a + b)


class Check(NamedTuple):
    """How an intrinsic checks a client's input."""

    fails: Callable[[Tensor, Tensor], Tensor]  # It takes a value and its bound.
    message: str


CHECKS = {
    "federated_secure_sum": Check(exceeds, "has an input that is negative or above max_input"),
    "federated_secure_sum_bitwidth": Check(
        exceeds_bits, "has an input that is negative or needs more than bitwidth bits"
    ),
    "federated_secure_modular_sum": Check(is_bad_modulus, "has a modulus that is not positive"),
    "federated_select": Check(exceeds, "has a key that is negative or above max_key"),
    "federated_secure_select": Check(exceeds, "has a key that is negative or above max_key"),
}


def first_offender(
    uri: str, client: Tensor, values: Sequence[Tensor], bounds: Sequence[Tensor]
) -> Tensor:
    """Returns `client` if its values fail the check of the intrinsic `uri`, else `NO_CLIENT`."""
    failed = np.False_
    for value, bound in zip(values, bound_for_each(bounds, values)):
        failed = failed | CHECKS[uri].fails(value, bound)
    return array_module().where(failed, client, NO_CLIENT)


def check_name(uri: str, member: fl.Type) -> str:
    """Names a check for its error: the intrinsic, and the checked struct's field if it has one."""
    names = member.fields() if isinstance(member, fl.StructType) and len(member) == 1 else []
    return " of ".join([uri, *names])


def raise_for_offender(name: str, client: Tensor) -> None:
    """Raises a `ValueError` unless `client` is `NO_CLIENT`. `name` comes from `check_name`.

    Under a trace the client is not known yet, so the error comes when the code runs.
    """
    if isinstance(client, jax.core.Tracer):
        jax.debug.callback(lambda known: raise_for_offender(name, known), client)
    elif int(client) != NO_CLIENT:
        uri = name.split()[0]
        raise ValueError(f"In {name}, client {int(client)} {CHECKS[uri].message}.")
