"""The server's and the clients' states, in pools on the device.

A round never writes over a row that anything still needs. So the loop can stop after any round of a
block, and all is as it was then.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from tff_jax._support.aliases import Tree
from tff_jax.learning.training.client_states import ClientStates, OnDevice
from tff_jax.learning.training.later import Later
from tff_jax_executor import api

_FIRST_STATE_ROW = api.SPARE_ROW + 1  # It has the state of the clients that have not taken part.
_WRITTEN_AT_ONCE = 1024


class StateRow(Later[Any]):
    """A row of the server's pool. It stays as it is for as long as this object lives."""

    def __init__(self, row: int, read: Callable[[int], Tree]) -> None:
        super().__init__(functools.partial(read, row))
        self.row = row


class ServerStates:
    """Hands out the rows of the pool of the server's states."""

    def __init__(self, pool: api.Pool) -> None:
        self.pool = pool
        self._in_use = weakref.WeakSet[StateRow]()

    def free_rows(self, count: int) -> list[int]:
        """Returns so many rows that no `StateRow` stands for."""
        taken = {api.SPARE_ROW, *(each.row for each in self._in_use)}
        free = [row for row in range(self.pool.size) if row not in taken]
        assert len(free) >= count
        return free[:count]

    def keep(self, row: int, read: Callable[[int], Tree]) -> StateRow:
        """Keeps a row from being written over. `read` gives the result's value, from the row."""
        kept = StateRow(row, read)
        self._in_use.add(kept)
        return kept


class ClientRows:
    """Knows which row has each client's state, after the rounds that have been launched."""

    def __init__(self, pool: api.Pool, states: ClientStates, population: int) -> None:
        """Copies `states` into the pool."""
        self.pool = pool
        self._states = states
        self._row_of_client = np.full(population, _FIRST_STATE_ROW, np.int32)
        self._last_written = np.zeros(0, np.int32)

        whole = pool.part()
        whole.write([_FIRST_STATE_ROW], [states.first], pool.type_signature)
        clients = states.clients
        self._row_of_client[clients] = _FIRST_STATE_ROW + 1 + np.arange(len(clients))
        for start in range(0, len(clients), _WRITTEN_AT_ONCE):
            some = clients[start : start + _WRITTEN_AT_ONCE]
            values = [states[client] for client in some.tolist()]
            whole.write(self._row_of_client[some], values, pool.type_signature)

    def for_rounds(self, cohorts: Iterable[np.ndarray]) -> tuple[np.ndarray, list[OnDevice]]:
        """Returns the rows that a block's clients read, and what each of its rounds writes."""
        is_free = np.ones(self.pool.size, bool)
        is_free[[api.SPARE_ROW, _FIRST_STATE_ROW]] = False
        for rows in self._row_of_client, self._last_written, self._states.rows_on_device:
            is_free[rows] = False
        free = np.flatnonzero(is_free).astype(np.int32)

        read = []
        written = []
        for clients in cohorts:
            rows, free = np.split(free, [len(clients)])
            read.append(self._row_of_client[clients])
            self._row_of_client[clients] = rows
            written.append(OnDevice(self.pool, clients, rows))
        self._last_written = np.concatenate([each.rows for each in written])
        return np.concatenate(read), written


def has_same_arrays(tree: Tree, leaves: list[Any]) -> bool:
    """Whether the tree's leaves are these very objects."""
    return list(map(id, jax.tree.leaves(tree))) == list(map(id, leaves))
