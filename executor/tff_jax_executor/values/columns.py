"""The two forms that values have inside the executor.

Values enter and leave an engine in *columnar form*:

- A tensor is an array, and a struct is a tuple.
- A value at the server, or one that all clients share, is just its member: the unplaced value.
- A value that differs by client is a `Clients`. It has a `Column` for each tensor or sequence in
  the member, which holds that leaf for the whole cohort.
- A sequence that is not per client is a `Column` of one client.

The reference engine works in *row form*, where a sequence is a list of its elements, and a value
that differs by client is a `PerClient` list of members.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import numpy as np

from tff_jax_executor.values import held, tensors
from tff_jax_executor.values.stores import ListStore, Store
from tff_jax_proto import structs

Value = Any  # A value in either form.


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A tensor or a sequence for each client, as a range of rows in a store."""

    type_signature: fl.TensorType | fl.SequenceType
    store: Store
    starts: np.ndarray  # Each client's first row in the store.
    lengths: np.ndarray | None  # Each client's number of rows, or `None` for a tensor's one row.

    @classmethod
    def of_tensors(cls, type_spec: fl.TensorType, items: Sequence[Any]) -> "Column":
        """Makes a column from a tensor for each client."""
        return cls(type_spec, ListStore([type_spec], [items]), np.arange(len(items)), None)

    @classmethod
    def of_sequences(
        cls, type_spec: fl.SequenceType, leaves: list[Sequence[Any]], lengths: Any
    ) -> "Column":
        """Makes a column from the clients' lengths, and each leaf's rows for all of them."""
        counts = np.array(lengths, np.int64)
        store = ListStore(structs.leaf_types(type_spec.element), leaves)
        return cls(type_spec, store, np.cumsum(counts) - counts, counts)

    def take(self, clients: np.ndarray) -> "Column":
        """Returns the column of these clients, which shares this one's store."""
        lengths = None if self.lengths is None else self.lengths[clients]
        return Column(self.type_signature, self.store, self.starts[clients], lengths)

    def as_type(self, type_spec: fl.Type) -> "Column | None":
        """Returns this data with its fields in the order of `type_spec`, if it fits that type."""
        source = self.type_signature
        target = type_spec
        if type(source) is not type(target):
            return None
        if isinstance(source, fl.SequenceType):
            source = source.element
            target = target.element
        order = structs.leaf_order(source, target)
        if order is None:
            return None
        for index, leaf in zip(order, structs.leaf_types(target)):
            fits = (tensors.fits_shape(shapes[index], leaf.shape) for shapes in self.store.shapes)
            if self.store.types[index].dtype != leaf.dtype or not all(fits):
                return None
        return Column(type_spec, self.store.reordered(tuple(order)), self.starts, self.lengths)

    def rows(self) -> np.ndarray:
        """Returns the store's indexes of every client's rows, one client after another."""
        if self.lengths is None:
            return self.starts
        offsets = np.cumsum(self.lengths) - self.lengths
        return np.repeat(self.starts - offsets, self.lengths) + np.arange(self.lengths.sum())

    def item(self, client: int) -> Value:
        """Returns one client's tensor or sequence, in row form."""
        start = int(self.starts[client])
        if self.lengths is None:
            return self.store.row(start)[0]
        element = self.type_signature.element
        rows = range(start, start + self.lengths[client])
        return [structs.unflatten(element, self.store.row(row)) for row in rows]


@dataclasses.dataclass(frozen=True, eq=False)
class Clients:
    """A value for each of `count` clients, as a column for each leaf of `member_type`."""

    member_type: fl.Type
    count: int
    columns: list[Column]

    def take(self, clients: np.ndarray) -> "Clients":
        """Returns the values of these clients, without copying them."""
        return Clients(self.member_type, len(clients), [c.take(clients) for c in self.columns])

    def item(self, client: int) -> Value:
        """Returns one client's member, in row form."""
        return structs.unflatten(self.member_type, [c.item(client) for c in self.columns])


class PerClient(list[Any]):
    """A member for each client, in row form."""


def to_rows(value: Value) -> Value:
    """Converts `value` from columnar form to row form."""
    if type(value) is tuple:
        return tuple([to_rows(child) for child in value])
    if isinstance(value, Clients):
        return PerClient(value.item(client) for client in range(value.count))
    return value.item(0) if isinstance(value, Column) else value


def from_rows(value: Value, type_spec: fl.Type, num_clients: int) -> Value:
    """Converts `value` from row form to columnar form.

    Where `type_spec` is per client, a member that all clients share is repeated.
    """
    if structs.is_per_client(type_spec):
        members = value if isinstance(value, PerClient) else [value] * num_clients
        leaves = _transpose(members, type_spec.member)
        columns = list(map(column_of, leaves, structs.leaf_types(type_spec.member)))
        return Clients(type_spec.member, len(members), columns)
    type_spec = structs.member(type_spec)
    if isinstance(type_spec, fl.StructType):
        return tuple([from_rows(v, t, num_clients) for v, t in zip(value, type_spec)])
    return column_of([value], type_spec) if isinstance(type_spec, fl.SequenceType) else value


def owned(value: Value) -> Value:
    """Copies the NumPy arrays in `value`, so that the caller is free to change the originals."""
    if type(value) is tuple or type(value) is list:
        return type(value)(map(owned, value))
    if isinstance(value, Clients):
        return dataclasses.replace(value, columns=owned(value.columns))
    if isinstance(value, Column) and isinstance(value.store, ListStore):
        store = ListStore(value.store.types, owned(value.store.leaves))
        return dataclasses.replace(value, store=store)
    return value.copy() if isinstance(value, np.ndarray) and not held.of(value) else value


def repeat_shared(value: Value, type_spec: fl.Type, num_clients: int) -> Value:
    """Repeats a member that all clients share, wherever `type_spec` has one for each."""
    if isinstance(type_spec, fl.StructType):
        return tuple(repeat_shared(v, t, num_clients) for v, t in zip(value, type_spec))
    if structs.is_per_client(type_spec) and not isinstance(value, Clients):
        return from_rows(to_rows(value), type_spec, num_clients)
    return value


def column_of(items: Sequence[Value], type_spec: fl.Type) -> Column:
    """Makes a column from a tensor or a sequence for each client, in row form."""
    if isinstance(type_spec, fl.TensorType):
        return Column.of_tensors(type_spec, items)
    leaves = _transpose([element for item in items for element in item], type_spec.element)
    return Column.of_sequences(type_spec, leaves, [len(item) for item in items])


def _transpose(values: Sequence[Value], type_spec: fl.Type) -> list[Sequence[Any]]:
    """Returns a list for each leaf of `type_spec`, which holds that leaf of every value."""
    flat = [structs.flatten(value) for value in values]
    return [[row[i] for row in flat] for i in range(len(structs.leaf_types(type_spec)))]
