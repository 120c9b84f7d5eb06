"""Checks a Python argument against its type, and converts it to columnar form (see `columns`).

All clients' values are read together, one field at a time, so that the usual case costs a few list
comprehensions and copies no array.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_jax_executor.values import pytrees, tensors
from tff_jax_executor.values.columns import Clients, Column, Value
from tff_jax_proto import structs

# Gives the path of the value at an index, such as "argument.data[client 3]". It is a function so
# that a path is built only for an error.
Where = Callable[[int], str]

_MAX_TYPE_CHARACTERS = 300  # An error message cuts a longer type short.


class HasClients:
    """Base class of values that are already in columnar form, such as a `ClientArray`."""

    _clients: Clients


def ingest(value: Any, type_spec: fl.Type, path: str = "argument") -> Value:
    """Checks `value` against `type_spec`, and returns it in columnar form.

    Raises a `TypeError` that names the part at fault, starting from `path`.
    """
    if isinstance(type_spec, fl.TensorType):
        return _tensor(value, type_spec, lambda _: path, 0)
    if isinstance(type_spec, fl.StructType):
        children = _fields(value, type_spec, lambda _: path, 0)
        fields = zip(children, type_spec, _path_suffixes(type_spec))
        return tuple([ingest(child, spec, path + suffix) for child, spec, suffix in fields])
    if structs.is_per_client(type_spec):
        return ingest_clients(value, type_spec.member, path)
    if isinstance(type_spec, fl.FederatedType):
        return ingest(value, type_spec.member, path)
    if isinstance(type_spec, fl.SequenceType):
        return _sequences([value], type_spec, lambda _: path)
    if isinstance(type_spec, fl.FunctionType):
        signature = getattr(value, "type_signature", None)
        if signature is None or not type_spec.is_assignable_from(signature):
            raise _type_error(path, type_spec, f"got {signature or tensors.describe(value)}")
    elif not isinstance(value, fl.framework.PlacementLiteral):
        raise _type_error(path, type_spec, f"got {tensors.describe(value)}")
    return value


def ingest_clients(values: Any, member_type: fl.Type, path: str) -> Clients:
    """Checks that `values` has a `member_type` for each client, and returns them as columns."""
    if isinstance(values, HasClients):
        return _rearrange(values._clients, member_type, path)
    members = _as_sequence(values)
    if members is None:
        expected = f"a list with a value of type {member_type} for each client"
        raise _type_error(path, expected, f"got {tensors.describe(values)}")
    leaves = _leaves(members, member_type, lambda i: f"{path}[client {i}]")
    columns = [
        leaf if isinstance(leaf, Column) else Column.of_tensors(leaf_type, leaf)
        for leaf, leaf_type in zip(leaves, structs.leaf_types(member_type))
    ]
    return Clients(member_type, len(members), columns)


def count_clients(value: Value, type_spec: fl.Type | None, default: int) -> int:
    """Returns the size of the cohort in `value`, or `default` if it has no per-client part."""
    counts = dict(_client_counts(value, type_spec, "argument"))
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} in {path}" for path, count in counts.items())
        raise ValueError(f"Every per-client value must have the same number of clients: {listed}.")
    return next(iter(counts.values()), default)


def _client_counts(value: Value, type_spec: fl.Type | None, path: str) -> list[tuple[str, int]]:
    """Lists the path and the number of clients of each per-client part of `value`."""
    if isinstance(value, Clients):
        return [(path, value.count)]
    if not isinstance(type_spec, fl.StructType):
        return []
    counts = []
    for child, child_type, suffix in zip(value, type_spec, _path_suffixes(type_spec)):
        counts += _client_counts(child, child_type, path + suffix)
    return counts


def _type_error(path: str, expected: object, actual: str) -> TypeError:
    text = str(expected)
    if len(text) > _MAX_TYPE_CHARACTERS:
        text = text[:_MAX_TYPE_CHARACTERS] + "..."
    return TypeError(f"At {path}: expected {text}, {actual}.")


def _path_suffixes(type_spec: fl.StructType) -> list[str]:
    """Returns what each field adds to a path: ".name", or "[index]" if it has no name."""
    return [f".{name}" if name else f"[{i}]" for i, (name, _) in enumerate(type_spec.items())]


def _as_sequence(value: Any) -> Sequence[Any] | None:
    """Returns the items of an iterable, or `None` if `value` can't stand for a list."""
    if type(value) is list:
        return value
    if isinstance(value, np.ndarray | jax.Array):
        return value if value.ndim else None  # type: ignore[return-value]
    if isinstance(value, str | bytes | Mapping):
        return None
    is_indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    if not isinstance(value, Iterable) and not is_indexable:
        return None
    if isinstance(value, Sequence):
        return list(value)
    # A generator or a data loader may fill the same arrays again for its next element.
    return [_with_copied_arrays(element) for element in value]


def _with_copied_arrays(element: Any) -> Any:
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, element)


def _tensor(value: Any, type_spec: fl.TensorType, where: Where, index: int) -> Any:
    try:
        return tensors.convert(value, type_spec)
    except tensors.Mismatch as mismatch:
        raise _type_error(where(index), type_spec, str(mismatch)) from None


def _fields(value: Any, type_spec: fl.StructType, where: Where, index: int) -> Sequence[Any]:
    """Returns the children of `value` in the order of `type_spec`'s fields.

    They are matched by name where both have names, and otherwise by position.
    """
    node = pytrees.open_node(value)
    if node is None:
        expected = "a typed PRNG key" if pytrees.prng_impl(type_spec) else type_spec
        raise _type_error(where(index), expected, f"got {tensors.describe(value)}")
    if problem := pytrees.static_mismatch(node, type_spec):
        raise _type_error(where(index), type_spec.python_container.__name__, f"but {problem}")
    names = [name for name, _ in type_spec.items()]
    if len(names) == len(node.names):
        if all(given in (None, name) for given, name in zip(node.names, names)):
            return node.children
        if not any(names) and not isinstance(value, Mapping):
            return node.children
        if all(names) and set(names) == set(node.names):
            by_name = dict(zip(node.names, node.children))
            return [by_name[name] for name in names]
    found = f"the fields {list(node.names)}" if any(node.names) else f"{len(node.names)} elements"
    raise _type_error(where(index), type_spec, f"got {tensors.describe(value)} with {found}")


def _leaves(values: Sequence[Any], type_spec: fl.Type, where: Where) -> list[Any]:
    """Gathers each leaf of `type_spec` from all `values`.

    The result has the arrays of each tensor, and a `Column` for each sequence.
    """
    if isinstance(type_spec, fl.TensorType):
        return [_tensors(values, type_spec, where)]
    if isinstance(type_spec, fl.SequenceType):
        return [_sequences(values, type_spec, where)]
    leaves = []
    fields = _split_by_field(values, type_spec, where)
    for children, child_type, suffix in zip(fields, type_spec, _path_suffixes(type_spec)):
        leaves += _leaves(children, child_type, _extended(where, suffix))
    return leaves


def _extended(where: Where, suffix: str) -> Where:
    return lambda index: where(index) + suffix


def _split_by_field(
    values: Sequence[Any], type_spec: fl.StructType, where: Where
) -> list[Sequence[Any]]:
    """Returns a list for each field of `type_spec`, which holds that field of every value."""
    if pytrees.is_prng_key(values):
        return list(_fields(values, type_spec, where, 0))
    # Plain containers of the right length take a fast path.
    classes = set(map(type, values))
    if classes <= {dict, tuple, list} and set(map(len, values)) == {len(type_spec)}:
        if dict not in classes:
            return [[value[i] for value in values] for i in range(len(type_spec))]
        if classes == {dict}:
            try:
                return [[value[name] for value in values] for name, _ in type_spec.items()]
            except KeyError:
                pass  # The general path handles keys that aren't strings, and locates a mistake.
    rows = [_fields(value, type_spec, where, i) for i, value in enumerate(values)]
    return [[row[i] for row in rows] for i in range(len(type_spec))]


def _tensors(values: Any, type_spec: fl.TensorType, where: Where) -> Sequence[Any]:
    """Returns `values` as a list of arrays on the host, or as one array that stacks them."""
    is_list = isinstance(values, list)
    classes = set(map(type, values)) if is_list else set()
    if classes == {np.ndarray}:
        forms = {(value.dtype, value.shape) for value in values}
        if all(
            dtype == type_spec.dtype and tensors.fits_shape(shape, type_spec.shape)
            for dtype, shape in forms
        ):
            return values
    # Scalars, and values that are stacked already, convert in one call.
    are_scalars = len(classes) == 1 and np.isscalar(values[0])
    if (are_scalars or not is_list) and type_spec.shape is not None:
        try:
            stacked_type = fl.TensorType(type_spec.dtype, (None, *type_spec.shape))
            return _on_host(tensors.convert(values, stacked_type))
        except tensors.Mismatch:
            pass  # The loop below finds the value at fault.
    return [_on_host(_tensor(value, type_spec, where, i)) for i, value in enumerate(values)]


def _on_host(array: Any) -> Any:
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _sequences(values: Sequence[Any], type_spec: fl.SequenceType, where: Where) -> Column:
    """Returns one column that holds the elements of all the sequences in `values`."""
    sequences = []
    for index, value in enumerate(values):
        elements = _as_sequence(value)
        if elements is None:
            expected = f"an iterable of {type_spec.element}"
            raise _type_error(where(index), expected, f"got {tensors.describe(value)}")
        sequences.append(elements)
    lengths = list(map(len, sequences))

    def where_element(row: int) -> str:
        ends = np.cumsum(lengths)
        owner = int(np.searchsorted(ends, row, side="right"))
        return f"{where(owner)}[element {row - ends[owner] + lengths[owner]}]"

    flat = sequences[0] if len(sequences) == 1 else list(itertools.chain.from_iterable(sequences))
    return Column.of_sequences(type_spec, _leaves(flat, type_spec.element, where_element), lengths)


def _rearrange(clients: Clients, member_type: fl.Type, path: str) -> Clients:
    """Matches columns to `member_type`, whose fields may come in another order."""
    if clients.member_type is member_type:
        return clients
    order = structs.leaf_order(clients.member_type, member_type)
    leaves = structs.leaf_types(member_type)
    columns = [clients.columns[index].as_type(leaf) for index, leaf in zip(order or (), leaves)]
    if order is None or None in columns:
        actual = f"got a ClientArray of {clients.member_type}"
        raise _type_error(path, f"{member_type} for each client", actual)
    return Clients(member_type, clients.count, list(filter(None, columns)))
