"""What the clients of a run remember, as a column for each array, in memory and then in files."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from tff_jax._support import trees
from tff_jax.data import _dataset, _storage
from tff_jax.data._dataset import ClientId, FederatedData
from tff_jax.learning.algorithms.records import Memory
from tff_jax_executor import api

MAX_OBJECTS = 100_000  # Clients whose memories a result has as a plain dict.


class Column:
    """The first `room` rows are in memory, which the system gives only as they are written."""

    def __init__(self, like: np.ndarray, room: int, path: Callable[[], Path]) -> None:
        self._array, self._path = np.empty((room, *like.shape), like.dtype), path
        self.dtype, self.shape = like.dtype, (0, *like.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        held, room = self._array[start:stop], len(self._array)
        if stop <= room:
            return held
        file = api.InFile(self._path(), self.dtype, self.shape)
        return np.concatenate([held, file.take(np.arange(max(start, room), stop) - room)])

    def write(self, start: int, rows: np.ndarray) -> None:
        held, room = self._array[start : start + len(rows)], len(self._array)
        held[...] = rows[: len(held)]
        if start + len(rows) > room:
            try:
                self._path().touch()
                with open(self._path(), "r+b") as file:
                    file.seek(max(start - room, 0) * rows[:1].nbytes)
                    file.write(rows[len(held) :].astype(self.dtype, copy=False).tobytes())
            except OSError as error:
                raise OSError(
                    f"The clients' memories are too large for memory, and writing them to "
                    f"{self._path().parent} failed: {error.strerror}. Set TFF_JAX_CACHE to a "
                    "folder with more room."
                ) from error
        self.shape = (max(self.shape[0], start + len(rows)), *self.shape[1:])


class Memories(Mapping[int, Memory]):
    """By a client's position. It has a row in the columns from the first time that it took part."""

    def __init__(self, first: Memory, population: int) -> None:
        self._firsts, self._structure = jax.tree.flatten(first)
        arrays = list(map(trees.to_array, self._firsts))
        size = max(trees.size_in_bytes(arrays), 1)
        self._room = int(min(population, _storage.memory_limit() // size))
        scratch = functools.cache(_storage.Scratch)

        def path(number: int) -> Path:
            return scratch().path / str(number)

        self.columns = [
            Column(array, self._room, functools.partial(path, number))
            for number, array in enumerate(arrays)
        ]
        self._rows = np.full(population if arrays else 0, -1, np.int32)
        self._clients, self._count = np.empty(len(self._rows), np.int64), 0

    @property
    def clients(self) -> np.ndarray:
        """The position of each row's client."""
        return self._clients[: self._count]

    @property
    def is_small(self) -> bool:
        return self._count <= min(self._room, MAX_OBJECTS)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return map(int, self.clients)

    def __getitem__(self, client: int) -> Memory:
        row = int(self._rows[client]) if self._count else -1
        if row < 0:
            raise KeyError(client)
        arrays = (column[row : row + 1][0, ...] for column in self.columns)
        return jax.tree.unflatten(self._structure, map(trees.from_array, arrays, self._firsts))

    def update(self, changed: Mapping[int, Memory]) -> None:
        for client, memory in changed.items():
            if self._rows[client] < 0:
                self._rows[client], self._clients[self._count] = self._count, client
                self._count += 1
            for column, leaf in zip(self.columns, jax.tree.leaves(memory)):
                column.write(int(self._rows[client]), trees.to_array(leaf)[None])

    def restore(self, clients: np.ndarray, columns: Iterable[Iterable[np.ndarray]]) -> None:
        """Fills it from `clients`, and from each column's rows in pieces."""
        self._count = len(clients)
        self._clients[: self._count], self._rows[clients] = clients, np.arange(self._count)
        for column, pieces in zip(self.columns, columns):
            for piece in pieces:
                column.write(column.shape[0], piece)


class ById(Mapping[ClientId, Memory]):
    """Memories by position, read by the clients' ids."""

    def __init__(self, memories: Mapping[int, Memory], data: FederatedData) -> None:
        self._memories, self._data = memories, data

    def __bool__(self) -> bool:
        return bool(self._memories)

    def __len__(self) -> int:
        return len(self._memories)

    def __iter__(self) -> Iterator[ClientId]:
        return (self._data.ids[client] for client in self._memories)

    def __getitem__(self, client: ClientId) -> Memory:
        return self._memories[_dataset.position(self._data, client)]
