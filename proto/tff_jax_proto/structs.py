"""Walks over TFF struct types, and over the nested tuples that hold their values."""

import itertools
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


def leaf_names(type_spec: fl.Type, within: str = "") -> list[str]:
    """Lists the path of each leaf, such as `sums.loss` or `0.kernel`."""
    if not isinstance(type_spec, fl.StructType):
        return [within]
    prefix = f"{within}." if within else ""
    names = []
    for position, (name, child) in enumerate(type_spec.items()):
        names += leaf_names(child, prefix + (name or str(position)))
    return names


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


def match_fields(source: fl.StructType, target: fl.StructType) -> list[int] | None:
    """Returns each field of `target`'s position in `source`, or `None` if they don't match.

    Fields match by position if no names conflict there, and else by name.
    """
    given = [name for name, _ in source.items()]
    wanted = [name for name, _ in target.items()]
    if len(given) != len(wanted):
        return None
    if all(None in pair or pair[0] == pair[1] for pair in zip(given, wanted)):
        return list(range(len(wanted)))
    if not all(wanted) or set(given) != set(wanted):
        return None
    position = {name: i for i, name in enumerate(given)}
    return [position[name] for name in wanted]


def leaf_order(source: fl.Type, target: fl.Type) -> list[int] | None:
    """Returns each leaf of `target`'s index in `source`, or `None` if their structs differ."""
    is_struct = isinstance(source, fl.StructType)
    if is_struct != isinstance(target, fl.StructType):
        return None
    if not is_struct:
        return [0]
    positions = match_fields(source, target)
    if positions is None:
        return None
    offsets = [0, *itertools.accumulate(len(leaf_types(child)) for child in source)]
    order = []
    for position, child in zip(positions, target):
        inner = leaf_order(source[position], child)
        if inner is None:
            return None
        order += [offsets[position] + index for index in inner]
    return order


def is_string(type_spec: fl.Type) -> bool:
    """Whether the type is a tensor of text."""
    return isinstance(type_spec, fl.TensorType) and type_spec.dtype.kind == "U"


def is_64_bit(type_spec: fl.Type) -> bool:
    """Whether JAX needs `enable_x64` to hold a tensor of this type."""
    wide = ("int64", "uint64", "float64", "complex128")
    return isinstance(type_spec, fl.TensorType) and type_spec.dtype.name in wide


def is_per_client(type_spec: fl.Type) -> bool:
    """Whether a value of this type has a separate member for each client."""
    is_at_clients = isinstance(type_spec, fl.FederatedType) and type_spec.placement is fl.CLIENTS
    return is_at_clients and not type_spec.all_equal


def member(type_spec: fl.Type) -> fl.Type:
    """Returns the type without its placement, if it has one."""
    return type_spec.member if isinstance(type_spec, fl.FederatedType) else type_spec
