"""The arithmetic of the intrinsics on single tensors, for NumPy arrays and JAX tracers alike."""

from collections.abc import Sequence

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.values import tensors
from tff_jax_executor.values.tensors import Tensor
from tff_jax_executor.values.tracing import array_module
from tff_jax_proto import structs
from tff_jax_proto.dimensions import ShapeError

NO_CLIENT = np.int32(np.iinfo(np.int32).max)


def zeros(type_spec: fl.TensorType) -> np.ndarray:
    """The sum of nothing. A dimension of unknown size has size zero."""
    return np.zeros([size or 0 for size in type_spec.shape or ()], type_spec.dtype)


def extreme(dtype: np.dtype, *, largest: bool, finite: bool) -> np.ndarray:
    """The identity of `min` if `largest`, else of `max`. TFF's is finite."""
    if dtype.kind == "b":
        return np.array(largest)
    if tensors.kind(dtype) == "i":
        return np.array(np.iinfo(dtype).max if largest else np.iinfo(dtype).min, dtype)
    size = jnp.finfo(dtype).max if finite else np.inf
    return np.array(size if largest else -size, dtype)


def accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """Half-precision values add up in float32, or a large cohort would lose most of them."""
    return np.dtype(np.float32) if tensors.kind(dtype) == "f" and dtype.itemsize < 4 else dtype


def widened(type_spec: fl.Type) -> list[fl.TensorType]:
    """The accumulator for each tensor of `type_spec`."""
    leaves = structs.leaf_types(type_spec)
    return [fl.TensorType(accumulator_dtype(leaf.dtype), leaf.shape) for leaf in leaves]


def widen(value: Tensor) -> Tensor:
    return value.astype(accumulator_dtype(value.dtype))


def require_same_shape(a: Tensor, b: Tensor) -> None:
    if a.shape != b.shape:
        raise ShapeError(
            f"Can't aggregate tensors of different shapes, {list(a.shape)} and {list(b.shape)}. "
            "Reduce or pad them to one shape first."
        )


def divide(a: Tensor, b: Tensor, dtype: np.dtype) -> Tensor:
    """`a / b` as `dtype`. An integer result is rounded down."""
    if tensors.kind(dtype) == "i":
        return (a // b).astype(dtype)
    wide = accumulator_dtype(dtype)
    return (a.astype(wide) / b.astype(wide)).astype(dtype)


def spread(bounds: Sequence[Tensor], values: Sequence[Tensor]) -> Sequence[Tensor]:
    """A secure sum has a bound for each tensor, or one for them all."""
    return bounds if len(bounds) == len(values) else [*bounds] * len(values)


def _unsigned(*values: Tensor) -> list[Tensor]:
    dtype = np.dtype(f"u{max(value.dtype.itemsize for value in values)}")
    return [value.astype(dtype) for value in values]


def exceeds(value: Tensor, bound: Tensor) -> Tensor:
    """Whether any of `value` is outside 0 to `bound`, whatever their integer dtypes."""
    wide_value, wide_bound = _unsigned(value, bound)
    return ((value < 0) | (bound < 0) | (wide_value > wide_bound)).any()


def exceeds_bits(value: Tensor, bits: Tensor) -> Tensor:
    xp = array_module()
    wide_value, wide_bits = _unsigned(value, bits)
    top = 8 * wide_value.dtype.itemsize - 1
    too_large = (wide_bits <= top) & (wide_value >> xp.minimum(wide_bits, top) != 0)
    return ((value < 0) | (bits < 0) | too_large).any()


def is_bad_modulus(value: Tensor, modulus: Tensor) -> Tensor:
    return (modulus <= 0).any()


def residue(value: Tensor, modulus: Tensor) -> Tensor:
    """The floor modulus, in an unsigned dtype that holds both arguments."""
    xp = array_module()
    wide_value, wide_modulus = _unsigned(value, modulus)
    remainder = xp.where(value < 0, -wide_value, wide_value) % wide_modulus
    return xp.where((value < 0) & (remainder != 0), wide_modulus - remainder, remainder)


def residue_dtype(value: np.dtype, modulus: np.dtype) -> np.dtype:
    return np.dtype(f"u{max(value.itemsize, modulus.itemsize)}")


def add_residues(a: Tensor, b: Tensor, modulus: Tensor) -> Tensor:
    """`(a + b) % modulus`, without overflow."""
    room = modulus.astype(a.dtype) - b
    return array_module().where(a >= room, a - room, a + b)


# For each intrinsic that checks its input: the test of a value against its bound, and the message.
CHECKS = {
    "federated_secure_sum": (exceeds, "has an input that is negative or above max_input"),
    "federated_secure_sum_bitwidth": (
        exceeds_bits,
        "has an input that is negative or needs more than bitwidth bits",
    ),
    "federated_secure_modular_sum": (is_bad_modulus, "has a modulus that is not positive"),
    "federated_select": (exceeds, "has a key that is negative or above max_key"),
    "federated_secure_select": (exceeds, "has a key that is negative or above max_key"),
}


def first_offender(
    uri: str, client: Tensor, values: Sequence[Tensor], bounds: Sequence[Tensor]
) -> Tensor:
    """`client` if its values fail the check of the intrinsic `uri`, else `NO_CLIENT`."""
    failed = np.False_
    for value, bound in zip(values, spread(bounds, values)):
        failed = failed | CHECKS[uri][0](value, bound)
    return array_module().where(failed, client, NO_CLIENT)


def check_name(uri: str, member: fl.Type) -> str:
    """The intrinsic, with the name of what it checks if that is a struct of one named field."""
    names = member.fields() if isinstance(member, fl.StructType) and len(member) == 1 else []
    return " of ".join([uri, *names])


def raise_for_offender(name: str, client: Tensor) -> None:
    """Under a trace the client is not known yet, so the error comes when the code runs."""
    if isinstance(client, jax.core.Tracer):
        jax.debug.callback(lambda known: raise_for_offender(name, known), client)
    elif int(client) != NO_CLIENT:
        raise ValueError(f"In {name}, client {int(client)} {CHECKS[name.split()[0]][1]}.")
