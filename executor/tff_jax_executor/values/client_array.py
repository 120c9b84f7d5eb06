"""Client values that stay on a device between calls."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_jax_executor.values import arguments, devices, results, tracing, types
from tff_jax_executor.values.columns import Clients, Column
from tff_jax_executor.values.stores import ArrayStore, ListStore


class ClientArray(arguments.HasClients):
    """A value for each client, copied to a device once. Pass it wherever a list of those goes.

    Indexing it with a list, an array or a slice gives a cohort that shares its memory, so that a
    round sends only indexes. An integer index gives that client's value, in NumPy.

    Args:
        values: One for each client.
        member_type: The type of one.
        device: "cpu", "gpu" or a `jax.Device`. By default, JAX's.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> values = tff.ClientArray([10, 20, 30], np.int32)
        >>> print(tff.federated_computation(tff.federated_sum)(values[[0, 2]]))
        40
    """

    def __init__(self, values: Any, member_type: Any, *, device: devices.DeviceSpec = None) -> None:
        if tracing.is_tracing():
            raise TypeError("A ClientArray can't be made inside jax.jit or jax.grad; pass a list.")
        type_spec = types.to_type(member_type)
        if isinstance(type_spec, fl.FederatedType):
            type_spec = type_spec.member
        clients = arguments.ingest_clients(values, type_spec, "values")
        self._clients = _place(clients, devices.resolve(device)[0])

    @property
    def type_signature(self) -> fl.FederatedType:
        """The member's type, at the clients."""
        return fl.FederatedType(self._clients.member_type, fl.CLIENTS)

    def __len__(self) -> int:
        return self._clients.count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return of_clients(self._clients.take(np.arange(*index.indices(len(self)))))
        if np.ndim(index) == 0:
            client = self._positions(np.array([operator.index(index)]))[0]
            with jax.enable_x64(True):
                member = self._clients.item(client)
            return results.converter(self._clients.member_type)(member)
        return of_clients(self._clients.take(self._positions(np.asarray(index))))

    def __iter__(self) -> Iterator[Any]:
        return (self[client] for client in range(len(self)))

    def __repr__(self) -> str:
        return f"ClientArray({len(self)} clients of {self._clients.member_type})"

    def _positions(self, clients: np.ndarray) -> np.ndarray:
        """Returns the clients that an index array or a mask selects, and refuses a bad one."""
        if clients.dtype == bool and clients.shape == (len(self),):
            return np.flatnonzero(clients)
        if clients.ndim != 1 or (clients.size and clients.dtype.kind not in "iu"):
            raise TypeError(
                f"Index a ClientArray with a list of integers or a mask of {len(self)} booleans, "
                f"not {clients.dtype}{list(clients.shape)}."
            )
        outside = clients[(clients < -len(self)) | (clients >= len(self))]
        if outside.size:
            raise IndexError(f"Client {outside[0]} is out of range for {len(self)} clients.")
        return clients.astype(np.int64)


def of_clients(clients: Clients, device: devices.Device | None = None) -> ClientArray:
    """Wraps columns as a `ClientArray`. Without a `device`, they stay where they are."""
    array = ClientArray.__new__(ClientArray)
    array._clients = clients if device is None else _place(clients, device)
    return array


def _place(clients: Clients, device: devices.Device) -> Clients:
    """Moves every column to `device`, stacking those that are still lists."""

    def place(column: Column) -> Column:
        store = column.store.stacked() if isinstance(column.store, ListStore) else column.store
        assert isinstance(store, ArrayStore)
        store.place(device)
        return dataclasses.replace(column, store=store)

    return dataclasses.replace(clients, columns=[place(column) for column in clients.columns])
