"""Chooses the symbolic shapes that a function is traced with."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax

from tff_jax_executor import api
from tff_jax_proto import structs

# A size, an expression from `polymorphic_shapes`, or `None` for a symbol that we choose.
Dimensions = tuple[int | str | None, ...]
ShapeSpec = Any  # Such as "b, 784", or `None`, or a pytree of those.


def apply_spec(spec: ShapeSpec, type_spec: fl.Type) -> tuple[fl.Type, list[Dimensions]]:
    """Returns `type_spec` with `None` where `spec` is symbolic, and each tensor's dimensions."""
    if isinstance(type_spec, fl.TensorType) and type_spec.shape is not None:
        dimensions = _expand(spec, type_spec.shape)
        shape = [size if isinstance(size, int) else None for size in dimensions]
        return fl.TensorType(type_spec.dtype, shape), [dimensions]
    if not isinstance(type_spec, fl.StructType):
        return type_spec, []
    if api.prng_impl(type_spec) and isinstance(spec, str) and "..." not in spec:
        spec = ", ".join([*_split(spec), "..."])  # The spec is of the keys, not of their data.
    names = [name for name, _ in type_spec.items()]
    applied = list(map(apply_spec, _child_specs(spec, type_spec), type_spec))
    node = api.Node(names, [], type_spec.python_container)
    field_types = [field_type for field_type, _ in applied]
    tensors = [tensor for _, of_field in applied for tensor in of_field]
    return node.struct_type(field_types), tensors


def _child_specs(spec: ShapeSpec, type_spec: fl.StructType) -> Sequence[Any]:
    """Gives a spec for each field of a struct. One that is no container serves them all."""
    node = None if spec is None else api.open_node(spec)
    if node is None:
        return [spec] * len(type_spec)
    given = node.struct_type([fl.StructType([])] * len(node.names))
    positions = structs.match_fields(given, type_spec)
    if positions is None:
        raise ValueError(f"polymorphic_shapes has {spec!r} for an argument of type {type_spec}.")
    return [node.children[position] for position in positions]


def _split(spec: str) -> list[str]:
    """Splits a spec at its commas, apart from those in a call such as `max(a, b)`."""
    text = spec.strip()
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1]
    return [part.strip() for part in re.split(r",(?![^()]*\))", text) if part.strip()]


def _expand(spec: ShapeSpec, shape: tuple[int | None, ...]) -> Dimensions:
    """Gives one tensor's dimensions. In its spec, `_` keeps a size and `...` keeps the rest."""
    if spec is None:
        return shape
    if not isinstance(spec, str):
        raise ValueError(f"A shape spec must be a string such as 'b, 784', got {spec!r}.")
    parts = _split(spec)
    if parts[-1:] == ["..."]:
        parts = parts[:-1] + ["_"] * (len(shape) - len(parts) + 1)
    fixed = (int(p) == size for p, size in zip(parts, shape) if p.isdigit() and size is not None)
    if len(parts) != len(shape) or not all(fixed):
        raise ValueError(f"The spec {spec!r} in polymorphic_shapes does not fit the shape {shape}.")
    sizes = [size if part == "_" else part for part, size in zip(parts, shape)]
    return tuple(int(size) if isinstance(size, str) and size.isdigit() else size for size in sizes)


def candidates(tensors: Sequence[Dimensions]) -> list[list[tuple[Any, ...]]]:
    """The shapes to try: a new symbol for each `None`, then one for all leading `None`s."""
    leading = sum(dimensions[:1] == (None,) for dimensions in tensors)
    shapes = [_symbolic(tensors, share_leading=False)]
    if leading > 1:
        shapes.append(_symbolic(tensors, share_leading=True))
    return shapes


def _symbolic(tensors: Sequence[Dimensions], share_leading: bool) -> list[tuple[Any, ...]]:
    """Gives each tensor's shape, with JAX's symbols for the sizes that aren't fixed."""
    scope = jax.export.SymbolicScope()
    numbers = itertools.count(1)

    def size(axis: int, dimension: int | str | None) -> Any:
        if isinstance(dimension, int):
            return dimension
        if dimension is None:
            dimension = "dim_0" if share_leading and axis == 0 else f"dim_{next(numbers)}"
        return jax.export.symbolic_shape(dimension, scope=scope)[0]

    return [tuple(itertools.starmap(size, enumerate(dimensions))) for dimensions in tensors]
