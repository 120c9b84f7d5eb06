"""Walks over TFF struct types, and over the nested tuples that hold their values."""

from collections.abc import Iterable, Iterator
from typing import Any

import federated_language as fl


def leaf_types(type_spec: fl.Type | None) -> list[fl.Type]:
    """Lists the types under all levels of structs, depth first."""
    if type_spec is None:
        return []
    if isinstance(type_spec, fl.StructType):
        return [leaf for child in type_spec.children() for leaf in leaf_types(child)]
    return [type_spec]


def flatten(value: Any) -> list[Any]:
    """Lists the leaves of nested plain tuples, depth first."""
    if type(value) is tuple:
        return [leaf for child in value for leaf in flatten(child)]
    return [value]


def unflatten(type_spec: fl.Type, leaves: Iterable[Any]) -> Any:
    """Arranges `leaves` into nested tuples shaped like `type_spec`."""
    return _take(type_spec, iter(leaves))


def _take(type_spec: fl.Type, leaves: Iterator[Any]) -> Any:
    if isinstance(type_spec, fl.StructType):
        return tuple([_take(child, leaves) for child in type_spec])
    return next(leaves)


def is_string(type_spec: fl.Type) -> bool:
    return isinstance(type_spec, fl.TensorType) and type_spec.dtype.kind == "U"


def is_per_client(type_spec: fl.Type) -> bool:
    """Whether a value of this type has a separate member for each client."""
    return (
        isinstance(type_spec, fl.FederatedType)
        and type_spec.placement is fl.CLIENTS
        and not type_spec.all_equal
    )


def member(type_spec: fl.Type) -> fl.Type:
    """The type without its placement, if it has one."""
    return type_spec.member if isinstance(type_spec, fl.FederatedType) else type_spec
