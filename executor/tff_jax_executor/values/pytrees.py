"""The one conversion between Python containers and TFF structs.

A struct type remembers a container *class*. Sometimes the class alone can't rebuild the value, as
with a dataclass that has static fields, a dict with integer keys, `None` or a typed PRNG key. The
type then gets a generated class that can: a `Rebuilder`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import jax
import numpy as np
from federated_language.common_libs.structure import Struct, to_elements

_KEY_PREFIX = "prng_key_"
_RESERVED_NAMES = frozenset(["", "_asdict", *dir(fl.StructWithPythonType), *Struct.__slots__])
_LEAVES = (np.ndarray, np.generic, int, float, complex, str, bytes, fl.Type, fl.Value, type)

Names = Sequence[str | None]


class Node(NamedTuple):
    """One level of a container."""

    names: Names
    children: Sequence[Any]
    container: type | None

    def struct_type(self, child_types: Sequence[fl.Type]) -> fl.StructType:
        """Returns the type of this container, given those of its children."""
        elements = list(zip(self.names, child_types))
        if self.container is None:
            return fl.StructType(elements)
        return fl.StructWithPythonType(elements, self.container)


class Rebuilder:
    """Base of the generated container classes. Calling one gives the user's own container.

    The functions that generate them are cached, so that equal containers get the same class.
    """

    rebuild: Callable[[Sequence[Any]], Any]  # Makes the container from its children.
    named: bool
    # A list of one item: what the container holds beside its children, which a trace depends on.
    static: Any

    def __new__(cls, elements: Sequence[Any]) -> Any:
        # `federated_language` passes pairs of a name and a value, if the fields have names.
        return cls.rebuild([value for _, value in elements] if cls.named else elements)


def _rebuilder(name: str, rebuild: Callable[..., Any], *, named: bool, static: Any = None) -> type:
    fields = {"rebuild": staticmethod(rebuild), "named": named, "static": [static]}
    return type(name, (Rebuilder,), fields)


@functools.cache
def _for_treedef(treedef: Any, name: str, named: bool) -> type:
    return _rebuilder(name, treedef.unflatten, named=named, static=treedef)


@functools.cache
def _for_constant(constant: Hashable) -> type:
    return _rebuilder(type(constant).__name__, lambda _: constant, named=False, static=constant)


@functools.cache
def _for_keys(kind: type, keys: tuple[Hashable, ...]) -> type:
    return _rebuilder(kind.__name__, lambda values: kind(zip(keys, values)), named=True)


@functools.cache
def _for_fields(kind: type, fields: tuple[str, ...]) -> type:
    return _rebuilder(kind.__name__, lambda values: kind(**dict(zip(fields, values))), named=True)


@functools.cache
def _for_prng_key(impl: str) -> type:
    return _rebuilder(
        "Key", lambda values: jax.random.wrap_key_data(values[0], impl=impl), named=True
    )


def field_name(key: Hashable) -> str:
    """Returns the struct field's name for a key. A name that TFF reserves gets an underscore."""
    name = str(key)
    return name + "_" if name in _RESERVED_NAMES else name


def is_prng_dtype(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_prng_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and is_prng_dtype(value.dtype)


def prng_key_type(dtype: Any, shape: Sequence[int | None]) -> fl.StructType:
    """Returns the type of typed PRNG keys: a struct with a field named after their algorithm."""
    # The key is opened under `eval_shape`, which gives its implementation and makes no array.
    nodes = []

    def data(key: jax.Array) -> jax.Array:
        nodes.append(_open_prng_key(key))
        return nodes[0].children[0]

    raw = jax.eval_shape(data, jax.ShapeDtypeStruct((), dtype))
    return nodes[0].struct_type([fl.TensorType(raw.dtype, (*shape, *raw.shape))])


def prng_impl(type_spec: fl.Type) -> str | None:
    """Returns the name of the PRNG implementation if `type_spec` is a typed key, else `None`."""
    if isinstance(type_spec, fl.StructType) and len(type_spec) == 1:
        ((name, child),) = type_spec.items()
        if name and name.startswith(_KEY_PREFIX) and isinstance(child, fl.TensorType):
            impl = name.removeprefix(_KEY_PREFIX)
            if type_spec.python_container in (None, _for_prng_key(impl)):
                return impl
    return None


def _open_prng_key(key: jax.Array) -> Node:
    impl = str(jax.random.key_impl(key))
    return Node([_KEY_PREFIX + impl], [jax.random.key_data(key)], _for_prng_key(impl))


def open_node(value: Any) -> Node | None:
    """Returns the top level of a container, or `None` for a leaf. Dicts keep their own order."""
    kind = type(value)
    if kind in (dict, collections.OrderedDict):
        names = [field_name(key) for key in value]
        container = kind if names == list(value) else _for_keys(kind, tuple(value))
        return Node(names, list(value.values()), container)
    if kind in (tuple, list):
        return Node([None] * len(value), value, kind)
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, jax.Array):
        return _open_prng_key(value) if is_prng_dtype(value.dtype) else None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Node([field_name(field) for field in value._fields], value, kind)
    if isinstance(value, Struct):
        return Node([name for name, _ in to_elements(value)], list(value), None)
    if value is None:
        return Node([], [], _for_constant(None))
    return _open_registered(value) or _open_unregistered(value)


def _open_registered(value: Any) -> Node | None:
    """Opens a container that is registered with `jax.tree_util`."""
    entries, treedef = jax.tree_util.tree_flatten_with_path(value, lambda x: x is not value)
    paths = [path for path, _ in entries]
    if paths and not paths[0]:  # Only a leaf has an empty path.
        return None
    names = [_entry_name(path[0]) for path in paths]
    if None in names:
        names = [None] * len(names)
    container = _for_treedef(treedef, type(value).__name__, any(names))
    return Node(names, [child for _, child in entries], container)


def _entry_name(entry: Any) -> str | None:
    if isinstance(entry, jax.tree_util.DictKey):
        return field_name(entry.key)
    if isinstance(entry, jax.tree_util.GetAttrKey):
        return field_name(entry.name)
    return field_name(entry) if isinstance(entry, str) else None


def _open_unregistered(value: Any) -> Node | None:
    """Opens a container that JAX would take for a leaf, such as a plain dataclass."""
    if isinstance(value, Mapping):
        return open_node(dict(value))
    if isinstance(value, tuple | list):
        return open_node(tuple(value))
    if dataclasses.is_dataclass(value):
        fields = tuple(field.name for field in dataclasses.fields(value) if field.init)
    elif hasattr(type(value), "__attrs_attrs__"):
        fields = tuple(field.name for field in value.__attrs_attrs__ if field.init)
    elif callable(value) and isinstance(value, Hashable) and not is_computation(value):
        return Node([], [], _for_constant(value))  # Such as the activation in an Equinox module.
    else:
        return None
    children = [getattr(value, field) for field in fields]
    kind: Any = type(value)
    return Node([field_name(field) for field in fields], children, _for_fields(kind, fields))


def is_computation(value: Any) -> bool:
    return isinstance(value, fl.TypedObject | fl.framework.PolymorphicComputation)


def static_mismatch(node: Node, type_spec: fl.StructType) -> str | None:
    """Says how the static fields of `node` differ from those that were traced, if they do."""
    given = node.container
    traced = type_spec.python_container
    if given is traced or given is None or traced is None:
        return None
    if not (issubclass(given, Rebuilder) and issubclass(traced, Rebuilder)):
        return None
    if given.__name__ != traced.__name__ or given.static == traced.static:
        return None
    return f"its static fields were traced as {traced.static[0]}, got {given.static[0]}"


def builder(type_spec: fl.StructType) -> Callable[[Sequence[Any]], Any]:
    """Returns the function that puts the children of a struct into its Python container."""
    impl = prng_impl(type_spec)
    container: Any = _for_prng_key(impl) if impl else type_spec.python_container
    names = [name for name, _ in type_spec.items()]
    if container is None:
        if any(names) and not all(names):
            return lambda values: Struct(zip(names, values))
        container = dict if any(names) else tuple
    if issubclass(container, Rebuilder):
        return container.rebuild
    if hasattr(container, "_fields"):
        return lambda values: container(*values)
    if issubclass(container, tuple | list):
        return container
    if issubclass(container, Mapping):
        return lambda values: container(zip(names, values))
    return lambda values: container(**dict(zip(names, values)))
