"""Checks and converts single tensors, without ever changing a value silently."""

from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax_proto import structs

Tensor = Any  # An array of NumPy's or JAX's, or a tracer.

# The kinds of number that each kind of dtype accepts.
_ACCEPTED = {"b": "b", "i": "i", "f": "if", "c": "ifc"}


class Mismatch(Exception):
    """Says what a value is instead. The caller knows where it is, and raises a `TypeError`."""


def kind(dtype: np.dtype) -> str:
    """Returns `dtype.kind`, except that unsigned integers are "i" and bfloat16 is "f"."""
    if dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating):
        return "f"
    return "i" if dtype.kind == "u" else dtype.kind


def is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def describe(value: Any) -> str:
    """Describes a value for an error message, as in "float32[2,3]" or "the int 7"."""
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        if len(value.shape) == 0:
            return f"{value.dtype}"
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    if isinstance(value, int | float | complex | str | bytes):
        return f"the {type(value).__name__} {repr(value)[:40]}"
    return "None" if value is None else f"a {type(value).__name__}"


def fits_shape(shape: tuple[Any, ...], expected: tuple[int | None, ...] | None) -> bool:
    """Whether `shape` matches `expected`, in which `None` stands for any size or any shape."""
    if expected is None or shape == expected:
        return True
    return len(shape) == len(expected) and all(e is None or e == s for s, e in zip(shape, expected))


def convert(value: Any, type_spec: fl.TensorType) -> Tensor:
    """Returns `value` as an array of `type_spec`, or raises `Mismatch`.

    A JAX array that needs no change stays on its device.
    """
    array = _to_strings(value) if structs.is_string(type_spec) else cast(value, type_spec.dtype)
    if not fits_shape(array.shape, type_spec.shape):
        raise Mismatch(f"got {describe(value if np.isscalar(value) else array)}")
    return array


def cast(value: Any, dtype: np.dtype) -> Tensor:
    """Returns `value` as `dtype`. Raises `Mismatch` if that takes more than rounding a float."""
    array = _to_array(value)
    if array.dtype == dtype:
        return array
    source = kind(array.dtype)
    target = kind(dtype)
    if source == "O" and all(type(item) is int for item in array.flat):
        source = "i"  # NumPy holds Python's integers past 64 bits as objects.
    if source not in _ACCEPTED[target] and array.size != 0:
        listed = isinstance(value, list | tuple)
        raise Mismatch(f"got {describe(array if listed else value)}")
    if isinstance(array, jax.core.Tracer):
        return array.astype(dtype)
    array = np.asarray(array)
    try:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
    except OverflowError:
        raise Mismatch(f"got an integer that does not fit in {dtype}") from None
    if target == "i":
        lost = (array < np.iinfo(dtype).min) | (array > np.iinfo(dtype).max)
    else:
        lost = ~np.isfinite(converted)
        if source != "i" and lost.any():
            lost &= np.isfinite(array)
    if lost.any():
        raise Mismatch(f"got {array[lost].flat[0]}, which does not fit in {dtype}")
    return converted


def _to_array(value: Any) -> Tensor:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise Mismatch("got a masked array; fill or drop its masked values")
    if isinstance(value, jax.Array):
        if not isinstance(value.dtype, np.dtype):
            raise Mismatch(f"got {describe(value)}")
        return value
    if jax.export.is_symbolic_dim(value):
        return jnp.asarray(value)
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise Mismatch(f"got {describe(value)} that is not a rectangular array") from None


def _to_strings(value: Any) -> np.ndarray:
    array = np.asarray(value, object)
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise Mismatch(f"got {describe(value)}")
    return array


def from_literal(value: Any, type_spec: fl.TensorType) -> np.ndarray:
    """Returns a proto's literal as an array. Its bytes come back as text if they are UTF-8."""
    if not structs.is_string(type_spec):
        return np.asarray(value, type_spec.dtype)
    array = np.asarray(value, object)
    try:
        return np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    except UnicodeDecodeError:
        return array
