"""Divides a cohort into shards, one for each worker, and shards into chunks, one for each call.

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

MAX_CLIENTS = 1024  # The most in one chunk.
MAX_KINDS = 8  # The most shapes of element in one sequence. A loop's body is compiled for each.


@dataclasses.dataclass(eq=False)
class Chunk:
    """Clients whose tensors have the same shapes, with the most data first."""

    clients: np.ndarray  # Their indexes in the cohort.
    kinds: dict[Var, tuple[int, ...]]  # The kinds of row that each input has here.
    stored: dict[Var, Column] = dataclasses.field(default_factory=dict)  # Earlier stages' outputs.


Shard = list[Chunk]


def divide(
    inputs: Mapping[Var, Column],
    count: int,
    workers: int,
    max_bytes: int,
    max_clients: int,
    static: bool,
) -> list[Shard]:
    """Returns a shard for each worker, or for each client if there are fewer of those.

    Args:
        inputs: The columns that the clients read.
        count: The size of the cohort.
        workers: The number of workers.
        max_bytes: The most bytes that a chunk may have to copy from the host.
        max_clients: The most clients in a chunk.
        static: Whether a chunk's sequences must have the same lengths, as under the caller's trace.
            The two limits then don't apply.
    """
    copied = np.zeros(count, np.int64)
    for column in inputs.values():
        if isinstance(column.store, ListStore):
            rows = 1 if column.lengths is None else column.lengths
            copied += rows * column.store.copied_bytes()

    def chunks(clients: np.ndarray) -> Iterator[Chunk]:
        for alike, kinds in _by_shape(clients, inputs, static):
            parts = [alike] if static else _split(alike, copied, max_bytes, max_clients)
            yield from (Chunk(part, kinds) for part in parts)

    assigned = balance(work(inputs.values(), count), min(workers, count))
    return [list(chunks(clients)) for clients in assigned]


def even_chunk(count: int, workers: int) -> int:
    """Returns the size of chunk that divides `count` clients evenly, into as few as possible."""
    shard_size = max(math.ceil(count / workers), 1)
    chunks_per_shard = math.ceil(shard_size / MAX_CLIENTS)
    return math.ceil(shard_size / chunks_per_shard)


def work(inputs: Iterable[Column], count: int) -> np.ndarray:
    """Estimates each client's work: one, plus one for each element of its sequences."""
    return sum((c.lengths for c in inputs if c.lengths is not None), np.ones(count, np.int64))


def balance(work: np.ndarray, workers: int) -> list[np.ndarray]:
    """Returns each worker's clients, largest first.

    Each client in turn, starting with the largest, goes to the worker with the least work so far.
    """
    order = np.argsort(-work, kind="stable")
    if workers < 2 or work[order[0]] == work[order[-1]]:  # Taking turns then gives the same.
        return [order[worker::workers] for worker in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    owners = []
    for size in work[order].tolist():
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + size, worker))
        owners.append(worker)
    owner = np.array(owners)
    return [order[owner == worker] for worker in range(workers)]


def kinds_of(column: Column, client: int) -> tuple[int, ...]:
    """Returns the kinds of row that a client has in `column`. `values.stores` defines kinds."""
    if column.store.kinds is None:
        return tuple(range(len(column.store.shapes)))
    start = column.starts[client]
    stop = start + (1 if column.lengths is None else column.lengths[client])
    kinds = tuple(sorted(set(column.store.kinds[start:stop].tolist())))
    if len(kinds) > MAX_KINDS:
        raise Unfusable(f"a sequence has elements of more than {MAX_KINDS} different shapes")
    return kinds


def _by_shape(
    clients: np.ndarray, inputs: Mapping[Var, Column], static: bool
) -> Iterator[tuple[np.ndarray, dict[Var, tuple[int, ...]]]]:
    """Yields the sets of `clients` that can share a program, each with its inputs' kinds of row."""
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
    clients: np.ndarray, copied: np.ndarray, max_bytes: int, max_clients: int
) -> Iterator[np.ndarray]:
    """Splits `clients` into chunks. Limiting the host data staged at once keeps memory flat.

    `copied` has the bytes of each client in the cohort. A chunk gets at least one client.
    """
    ends = np.cumsum(copied[clients])
    start = 0
    while start < len(clients):
        limit = max_bytes + (ends[start - 1] if start else 0)
        fitting = int(np.searchsorted(ends, limit, side="right"))
        stop = min(max(fitting, start + 1), start + max_clients)
        yield clients[start:stop]
        start = stop
