"""The one conversion between Python containers and TFF structs.

A struct type remembers a container *class*. Where the class alone can't rebuild the value (a
dataclass with static fields, a dict with integer keys, `None`, a typed PRNG key), a class is made
that can.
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
        elements = list(zip(self.names, child_types))
        if self.container is None:
            return fl.StructType(elements)
        return fl.StructWithPythonType(elements, self.container)


class Rebuilder:
    """Base of the made-up container classes. Calling one gives the user's own container."""

    rebuild: Callable[[Sequence[Any]], Any]
    named: bool
    static: Any  # What the container holds beside its children, and a trace depends on.

    def __new__(cls, elements: Sequence[Any]) -> Any:  # As `federated_language` calls it.
        return cls.rebuild([value for _, value in elements] if cls.named else elements)


def _rebuilder(name: str, rebuild: Callable[..., Any], named: bool, static: Any = None) -> type:
    fields = {"rebuild": staticmethod(rebuild), "named": named, "static": [static]}
    return type(name, (Rebuilder,), fields)


@functools.cache
def _for_treedef(treedef: Any, name: str, named: bool) -> type:
    return _rebuilder(name, treedef.unflatten, named, treedef)


@functools.cache
def _for_constant(constant: Hashable) -> type:
    return _rebuilder(type(constant).__name__, lambda _: constant, False, constant)


@functools.cache
def _for_keys(kind: type, keys: tuple[Hashable, ...]) -> type:
    return _rebuilder(kind.__name__, lambda values: kind(zip(keys, values)), True)


@functools.cache
def _for_fields(kind: type, fields: tuple[str, ...]) -> type:
    return _rebuilder(kind.__name__, lambda values: kind(**dict(zip(fields, values))), True)


@functools.cache
def _for_prng_key(impl: str) -> type:
    return _rebuilder("Key", lambda values: jax.random.wrap_key_data(values[0], impl=impl), True)


def field_name(key: Hashable) -> str:
    name = str(key)
    return name + "_" if name in _RESERVED_NAMES else name


def is_prng_dtype(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_prng_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and is_prng_dtype(value.dtype)


def prng_key_type(dtype: Any, shape: Sequence[int | None]) -> fl.StructType:
    """A typed key travels as a struct whose one field is named after its implementation."""
    nodes = []

    def data(key: jax.Array) -> jax.Array:
        nodes.append(_open_prng_key(key))
        return nodes[0].children[0]

    raw = jax.eval_shape(data, jax.ShapeDtypeStruct((), dtype))
    return nodes[0].struct_type([fl.TensorType(raw.dtype, (*shape, *raw.shape))])


def prng_impl(type_spec: fl.Type) -> str | None:
    """The implementation of the typed key that `type_spec` stands for, if it does."""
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
    """The top level of `value`, with dicts in their own order. `None` if it is a leaf."""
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
    entries, treedef = jax.tree_util.tree_flatten_with_path(value, lambda x: x is not value)
    if entries and not entries[0][0]:
        return None
    names = [_entry_name(path[0]) for path, _ in entries]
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
    """Describes how `node` differs from the traced container in what is not an array."""
    ours, traced = node.container, type_spec.python_container
    if ours is traced or not (ours and traced):
        return None
    if not (issubclass(ours, Rebuilder) and issubclass(traced, Rebuilder)):
        return None
    if ours.__name__ != traced.__name__ or ours.static == traced.static:
        return None
    return f"its static fields were traced as {traced.static[0]}, got {ours.static[0]}"


def builder(type_spec: fl.StructType) -> Callable[[Sequence[Any]], Any]:
    """The function that puts the children of a struct into its Python container."""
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
