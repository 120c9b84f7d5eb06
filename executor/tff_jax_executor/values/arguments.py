"""Checks a Python argument against its type, and turns it into an engine's form.

The members of all clients are read together, a field at a time, so that the usual case costs a
few list comprehensions and copies no array.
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

Where = Callable[[int], str]  # The path of the value at an index, for error messages.


class HasClients:
    """Base of values that are in an engine's form already."""

    _clients: Clients


def ingest(value: Any, type_spec: fl.Type, path: str = "argument") -> Value:
    if isinstance(type_spec, fl.TensorType):
        return _tensor(value, type_spec, lambda _: path, 0)
    if isinstance(type_spec, fl.StructType):
        fields = zip(_fields(value, type_spec, lambda _: path, 0), type_spec, _steps(type_spec))
        return tuple([ingest(child, t, path + step) for child, t, step in fields])
    if structs.is_per_client(type_spec):
        return ingest_clients(value, type_spec.member, path)
    if isinstance(type_spec, fl.FederatedType):
        return ingest(value, type_spec.member, path)
    if isinstance(type_spec, fl.SequenceType):
        return _sequences([value], type_spec, lambda _: path)
    if isinstance(type_spec, fl.FunctionType):
        signature = getattr(value, "type_signature", None)
        if signature is None or not type_spec.is_assignable_from(signature):
            raise _refuse(path, type_spec, f"got {signature or tensors.describe(value)}")
    elif not isinstance(value, fl.framework.PlacementLiteral):
        raise _refuse(path, type_spec, f"got {tensors.describe(value)}")
    return value


def ingest_clients(values: Any, member_type: fl.Type, path: str) -> Clients:
    if isinstance(values, HasClients):
        return _rearrange(values._clients, member_type, path)
    members = _as_sequence(values)
    if members is None:
        expected = f"a list with a value of type {member_type} for each client"
        raise _refuse(path, expected, f"got {tensors.describe(values)}")
    leaves = _leaves(members, member_type, lambda i: f"{path}[client {i}]")
    pairs = zip(leaves, structs.leaf_types(member_type))
    columns = [x if isinstance(x, Column) else Column.of_tensors(t, x) for x, t in pairs]
    return Clients(member_type, len(members), columns)


def count_clients(value: Value, type_spec: fl.Type | None, default: int) -> int:
    counts = dict(_client_counts(value, type_spec, "argument"))
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} in {path}" for path, count in counts.items())
        raise ValueError(f"Every per-client value must have the same number of clients: {listed}.")
    return next(iter(counts.values()), default)


def _client_counts(value: Value, type_spec: fl.Type | None, path: str) -> list[tuple[str, int]]:
    if isinstance(value, Clients):
        return [(path, value.count)]
    if not isinstance(type_spec, fl.StructType):
        return []
    fields = zip(value, type_spec, _steps(type_spec))
    return [count for v, t, step in fields for count in _client_counts(v, t, path + step)]


def _refuse(path: str, expected: object, actual: str) -> TypeError:
    text = str(expected)
    return TypeError(f"At {path}: expected {text[:300]}{'...' * (len(text) > 300)}, {actual}.")


def _steps(type_spec: fl.StructType) -> list[str]:
    return [f".{name}" if name else f"[{i}]" for i, (name, _) in enumerate(type_spec.items())]


def _as_sequence(value: Any) -> Sequence[Any] | None:
    if type(value) is list:
        return value
    if isinstance(value, np.ndarray | jax.Array):
        return value if value.ndim else None  # type: ignore[return-value]
    if isinstance(value, str | bytes | Mapping):
        return None
    is_indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    if not isinstance(value, Iterable) and not is_indexable:
        return None
    return list(value) if isinstance(value, Sequence) else list(map(_with_own_arrays, value))


def _with_own_arrays(element: Any) -> Any:
    """A generator or a data loader may fill the same arrays again for its next element."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, element)


def _tensor(value: Any, type_spec: fl.TensorType, where: Where, index: int) -> Any:
    try:
        return tensors.convert(value, type_spec)
    except tensors.Mismatch as mismatch:
        raise _refuse(where(index), type_spec, str(mismatch)) from None


def _fields(value: Any, type_spec: fl.StructType, where: Where, index: int) -> Sequence[Any]:
    """The children of `value` in the order of `type_spec`: by name, where both have names."""
    node = pytrees.open_node(value)
    if node is None:
        expected = "a typed PRNG key" if pytrees.prng_impl(type_spec) else type_spec
        raise _refuse(where(index), expected, f"got {tensors.describe(value)}")
    if problem := pytrees.static_mismatch(node, type_spec):
        raise _refuse(where(index), type_spec.python_container.__name__, f"but {problem}")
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
    raise _refuse(where(index), type_spec, f"got {tensors.describe(value)} with {found}")


def _leaves(values: Sequence[Any], type_spec: fl.Type, where: Where) -> list[Any]:
    """For each tensor in `type_spec` its arrays, and for each sequence a `Column`."""
    if isinstance(type_spec, fl.TensorType):
        return [_tensors(values, type_spec, where)]
    if isinstance(type_spec, fl.SequenceType):
        return [_sequences(values, type_spec, where)]
    leaves = []
    fields = _split(values, type_spec, where)
    for children, child_type, step in zip(fields, type_spec, _steps(type_spec)):
        leaves += _leaves(children, child_type, lambda i, step=step: where(i) + step)  # type: ignore[misc]
    return leaves


def _split(values: Sequence[Any], type_spec: fl.StructType, where: Where) -> list[Sequence[Any]]:
    """For each field of `type_spec`, that field of every value."""
    if pytrees.is_prng_key(values):
        return list(_fields(values, type_spec, where, 0))
    kinds = set(map(type, values))
    if kinds <= {dict, tuple, list} and set(map(len, values)) == {len(type_spec)}:
        if dict not in kinds:
            return [[value[i] for value in values] for i in range(len(type_spec))]
        if kinds == {dict}:
            try:
                return [[value[name] for value in values] for name, _ in type_spec.items()]
            except KeyError:
                pass  # Keys that aren't their own names, or a mistake to be located below.
    rows = [_fields(value, type_spec, where, i) for i, value in enumerate(values)]
    return [[row[i] for row in rows] for i in range(len(type_spec))]


def _tensors(values: Any, type_spec: fl.TensorType, where: Where) -> Sequence[Any]:
    """A list of arrays on the host, or one array that stacks them."""
    kinds = set(map(type, values)) if isinstance(values, list) else set()
    if kinds == {np.ndarray}:
        forms = {(value.dtype, value.shape) for value in values}
        if all(d == type_spec.dtype and tensors.fits_shape(s, type_spec.shape) for d, s in forms):
            return values
    is_scalars = len(kinds) == 1 and np.isscalar(values[0])
    if (is_scalars or not isinstance(values, list)) and type_spec.shape is not None:
        try:
            stacked_type = fl.TensorType(type_spec.dtype, (None, *type_spec.shape))
            return _on_host(tensors.convert(values, stacked_type))
        except tensors.Mismatch:
            pass  # The loop below finds the value at fault.
    return [_on_host(_tensor(value, type_spec, where, i)) for i, value in enumerate(values)]


def _on_host(array: Any) -> Any:
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _sequences(values: Sequence[Any], type_spec: fl.SequenceType, where: Where) -> Column:
    sequences = []
    for index, value in enumerate(values):
        elements = _as_sequence(value)
        if elements is None:
            expected = f"an iterable of {type_spec.element}"
            raise _refuse(where(index), expected, f"got {tensors.describe(value)}")
        sequences.append(elements)
    lengths = list(map(len, sequences))

    def where_element(row: int) -> str:
        ends = np.cumsum(lengths)
        owner = int(np.searchsorted(ends, row, side="right"))
        return f"{where(owner)}[element {row - ends[owner] + lengths[owner]}]"

    flat = sequences[0] if len(sequences) == 1 else list(itertools.chain.from_iterable(sequences))
    return Column.of_sequences(type_spec, _leaves(flat, type_spec.element, where_element), lengths)


def _rearrange(clients: Clients, member_type: fl.Type, path: str) -> Clients:
    """Matches stored clients to `member_type`, whose fields may come in another order."""
    if clients.member_type is member_type:
        return clients
    order = structs.leaf_order(clients.member_type, member_type)
    leaves = structs.leaf_types(member_type)
    columns = [clients.columns[index].as_type(leaf) for index, leaf in zip(order or (), leaves)]
    if order is None or None in columns:
        actual = f"got a ClientArray of {clients.member_type}"
        raise _refuse(path, f"{member_type} for each client", actual)
    return Clients(member_type, clients.count, list(filter(None, columns)))
