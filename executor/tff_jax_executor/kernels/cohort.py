"""Divides a cohort into shares, one for each worker, and shares into chunks, one for each call.

The division depends only on the arguments and the number of workers, so runs repeat exactly.
"""

import dataclasses
import heapq
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tff_jax_executor.plan.graph import Unfusable, Var
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.stores import ListStore

MAX_CLIENTS = 1024  # In a chunk.
MAX_KINDS = 8  # Of elements in one sequence; the loop's body is compiled for each.


@dataclasses.dataclass(eq=False)
class Chunk:
    """Clients whose tensors have the same shapes, with the most data first."""

    clients: np.ndarray
    kinds: dict[Var, tuple[int, ...]]  # The kinds of row that each input has here.
    stored: dict[Var, Column] = dataclasses.field(default_factory=dict)  # By earlier stages.


Share = list[Chunk]


def divide(
    inputs: Mapping[Var, Column], count: int, workers: int, room: int, most: int, static: bool
) -> list[Share]:
    """A chunk has up to `room` bytes to copy and `most` clients.

    If `static`, the sequences in a chunk also have the same lengths.
    """
    copied = np.zeros(count, np.int64)
    for column in inputs.values():
        rows = 1 if column.lengths is None else column.lengths
        copied += rows * column.store.copied_bytes() if isinstance(column.store, ListStore) else 0

    def chunks(share: np.ndarray) -> Iterator[Chunk]:
        for alike, kinds in _group_alike(share, inputs, static):
            parts = [alike] if static else _split(alike, copied, room, most)
            yield from (Chunk(clients, kinds) for clients in parts)

    shares = balance(work(inputs.values(), count), min(workers, count))
    return [list(chunks(share)) for share in shares]


def even_chunk(count: int, workers: int) -> int:
    """The clients in a chunk, if `count` are divided evenly into as few chunks as possible."""
    share = max(math.ceil(count / workers), 1)
    return math.ceil(share / math.ceil(share / MAX_CLIENTS))


def work(inputs: Iterable[Column], count: int) -> np.ndarray:
    """For each client: one, and one for each element of its sequences."""
    return sum((c.lengths for c in inputs if c.lengths is not None), np.ones(count, np.int64))


def balance(work: np.ndarray, workers: int) -> list[np.ndarray]:
    """Gives each client in turn, largest first, to the worker with the least so far."""
    order = np.argsort(-work, kind="stable")
    if workers < 2 or work[order[0]] == work[order[-1]]:
        return [order[worker::workers] for worker in range(workers)]
    loads, owners = [(0, worker) for worker in range(workers)], []
    for size in work[order].tolist():
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + size, worker))
        owners.append(worker)
    owner = np.array(owners)
    return [order[owner == worker] for worker in range(workers)]


def kinds_of(column: Column, client: int) -> tuple[int, ...]:
    if column.store.kinds is None:
        return tuple(range(len(column.store.shapes)))
    start = column.starts[client]
    stop = start + (1 if column.lengths is None else column.lengths[client])
    kinds = tuple(sorted(set(column.store.kinds[start:stop].tolist())))
    if len(kinds) > MAX_KINDS:
        raise Unfusable(f"a sequence has elements of more than {MAX_KINDS} different shapes")
    return kinds


def _group_alike(
    clients: np.ndarray, inputs: Mapping[Var, Column], static: bool
) -> Iterator[tuple[np.ndarray, dict[Var, tuple[int, ...]]]]:
    ragged = [column for column in inputs.values() if column.store.kinds is not None]
    lengths = [c.lengths for c in inputs.values() if static and c.lengths is not None]
    groups = [clients]
    if ragged or lengths:
        by_shape: dict[object, list[int]] = {}
        for client in clients.tolist():
            key = *(kinds_of(c, client) for c in ragged), *(each[client] for each in lengths)
            by_shape.setdefault(key, []).append(client)
        groups = [np.array(group) for group in by_shape.values()]
    for group in groups:
        yield group, {var: kinds_of(column, group[0]) for var, column in inputs.items()}


def _split(
    clients: np.ndarray, copied: np.ndarray, chunk_bytes: int, chunk_clients: int
) -> Iterator[np.ndarray]:
    """Limits how much host data is staged at once, which keeps memory flat."""
    ends = np.cumsum(copied[clients])
    start = 0
    while start < len(clients):
        limit = chunk_bytes + (ends[start - 1] if start else 0)
        fitting = int(np.searchsorted(ends, limit, side="right"))
        stop = min(max(fitting, start + 1), start + chunk_clients)
        yield clients[start:stop]
        start = stop
