"""Makes TFF types from the ways that JAX users describe values, and from values themselves."""

import typing
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_jax_executor.values import pytrees

MAX_DEPTH = 32
_PYTHON_DTYPES = {bool: np.bool_, int: np.int32, float: np.float32, complex: np.complex64}


def to_type(spec: Any) -> fl.Type:
    """Converts a description of a value into a TFF type.

    Args:
        spec: A TFF type, a dtype, a pair `(dtype, shape)`, a `jax.ShapeDtypeStruct`, an example
            value, or any pytree of these. It may also be a pair `(name, type)`, or a `NamedTuple`
            class whose fields are annotated with types. Examples narrow to 32 bits, as in JAX.

    Returns:
        The type, which remembers the Python containers.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> print(tff.to_type({"x": (np.float32, [None, 3]), "count": 0}))
        <x=float32[?,3],count=int32>
    """
    return _to_type(spec, 0)


def _to_type(spec: Any, depth: int) -> fl.Type:
    if isinstance(spec, fl.Type):
        return spec
    if _is_named_tuple_class(spec):
        return _to_type(_annotated(spec), depth)
    if _is_dtype(spec):
        return tensor_type(spec, ())
    if isinstance(spec, jax.ShapeDtypeStruct | jax.core.ShapedArray):
        return tensor_type(spec.dtype, spec.shape)
    if _is_dtype_and_shape(spec):
        return tensor_type(*spec)
    if is_named_field(spec) and _has_no_values(spec[1], depth):
        return fl.StructType([(spec[0], _to_type(spec[1], deeper(depth)))])
    if type(spec) in (list, tuple) and any(map(is_named_field, spec)):
        fields = (item if is_named_field(item) else (None, item) for item in spec)
        return fl.StructType([(name, _to_type(field, deeper(depth))) for name, field in fields])
    node = _open_container(spec)
    if node is None:
        return _leaf_type(spec)
    return node.struct_type([_to_type(x, deeper(depth)) for x in node.children])


def infer_type(value: Any, depth: int = 0) -> fl.Type:
    """Returns the type of an argument. NumPy's 64-bit values narrow as they do in JAX."""
    node = _open_container(value)
    if node is None:
        return _leaf_type(value)
    return node.struct_type([infer_type(x, deeper(depth)) for x in node.children])


def deeper(depth: int) -> int:
    """Returns `depth + 1`, and refuses containers that are nested too deeply."""
    if depth >= MAX_DEPTH:
        raise ValueError(
            f"Containers are nested more than {MAX_DEPTH} deep, which protobuf can't store, or one "
            "holds itself. Flatten the value, as jax.tree.leaves does."
        )
    return depth + 1


def tensor_type(dtype: Any, shape: Any = ()) -> fl.Type:
    """Returns the TFF type of an array. A symbolic size becomes `None`."""
    if shape is not None:
        shape = [None if s is None or jax.export.is_symbolic_dim(s) else int(s) for s in shape]
    if _is_prng(dtype):
        return pytrees.prng_key_type(dtype, shape)
    try:
        return fl.TensorType(np.dtype(_PYTHON_DTYPES.get(dtype, dtype)), shape)
    except (TypeError, NotImplementedError):
        raise TypeError(
            f"TFF has no dtype {dtype}. Use a boolean, an integer of 8 to 64 bits, float16, "
            "bfloat16, float32, float64, a complex dtype or a string."
        ) from None


def with_plain_containers(type_spec: fl.Type) -> fl.Type:
    """Returns the type with dicts and tuples in place of `None`, typed keys and other pytrees."""
    if isinstance(type_spec, fl.FederatedType):
        member = with_plain_containers(type_spec.member)
        return fl.FederatedType(member, type_spec.placement, type_spec.all_equal)
    if not isinstance(type_spec, fl.StructType):
        return type_spec
    container = type_spec.python_container
    if container is None or issubclass(container, pytrees.Rebuilder):
        container = dict if type_spec.fields() else tuple
    fields = [(name, with_plain_containers(child)) for name, child in type_spec.items()]
    return fl.StructWithPythonType(fields, container)


def _open_container(value: Any) -> pytrees.Node | None:
    """Opens a container. A typed PRNG key counts as a leaf here, as its dtype gives its type."""
    return None if isinstance(value, jax.Array) else pytrees.open_node(value)


def _leaf_type(value: Any) -> fl.Type:
    if isinstance(signature := getattr(value, "type_signature", None), fl.Type):
        return signature
    if isinstance(value, jax.Array):
        return tensor_type(value.dtype, value.shape)
    if jax.export.is_symbolic_dim(value):
        return tensor_type(jax.dtypes.canonicalize_dtype(int))
    if isinstance(value, int | float | complex | str | bytes) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "OSU" and not isinstance(value, int):
            return fl.TensorType(np.str_, array.shape)
        dtype = np.dtype(np.int64) if array.dtype == object else array.dtype
        return tensor_type(jax.dtypes.canonicalize_dtype(dtype), array.shape)
    raise TypeError(
        f"Can't make a TFF type from {repr(value)[:80]}. Use an array, a dtype, a "
        "jax.ShapeDtypeStruct, or a pytree of them; register other containers with jax.tree_util."
    )


def _is_prng(dtype: Any) -> bool:
    kind = getattr(dtype, "type", None)
    return isinstance(kind, type) and issubclass(kind, jax.dtypes.prng_key)


def _is_dtype(spec: Any) -> bool:
    if isinstance(spec, type):
        is_builtin = spec in (*_PYTHON_DTYPES, str)
        return is_builtin or issubclass(spec, np.generic) or hasattr(spec, "dtype")
    return isinstance(spec, np.dtype) or _is_prng(spec)


def _is_named_tuple_class(spec: Any) -> bool:
    return isinstance(spec, type) and issubclass(spec, tuple) and hasattr(spec, "_fields")


def _annotated(kind: Any) -> Any:
    """Returns an instance of a named tuple class, with each field's annotation as its value."""
    hints = typing.get_type_hints(kind)
    if missing := [field for field in kind._fields if field not in hints]:
        raise TypeError(
            f"{kind.__name__} gives no type for its field {missing[0]!r}. Annotate each field, or "
            "pass an instance that holds the types."
        )
    return kind(*(hints[field] for field in kind._fields))


def _has_no_values(spec: Any, depth: int) -> bool:
    """Tells `("name", np.int32)` from an example value such as `("text", 3)`."""
    if isinstance(spec, fl.Type | type | jax.ShapeDtypeStruct):
        return True
    if _is_dtype(spec) or _is_dtype_and_shape(spec):
        return True
    if is_named_field(spec):
        return _has_no_values(spec[1], deeper(depth))
    node = _open_container(spec)
    children = node.children if node else ()
    return bool(children) and all(_has_no_values(child, deeper(depth)) for child in children)


def _is_dtype_and_shape(spec: Any) -> bool:
    return type(spec) is tuple and len(spec) == 2 and _is_dtype(spec[0]) and _is_shape(spec[1])


def _is_shape(spec: Any) -> bool:
    if type(spec) not in (list, tuple):
        return spec is None
    return all(size is None or isinstance(size, int | np.integer) for size in spec)


def is_named_field(spec: Any) -> bool:
    """Whether `spec` has the form `(name, anything)`."""
    return type(spec) in (list, tuple) and len(spec) == 2 and isinstance(spec[0], str)
