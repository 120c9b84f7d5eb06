"""Turns a client stage into Dask tasks: one for each shard, and a tree that merges them."""

import functools
import hashlib
import operator
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tff_jax_executor.kernels import cohort, feeds
from tff_jax_executor.kernels.kernels import Partial
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values import columns, devices, held
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Target
from tff_jax_executor.values.examples import Examples, InFile, InMemory
from tff_jax_executor.values.stores import ArrayStore
from tff_jax_executor.workers.dask import tasks, wire
from tff_jax_executor.workers.dask.connection import Connection, Future
from tff_jax_executor.workers.dask.residents import Residents
from tff_jax_executor.workers.dask.wire import Parcel, Resident
from tff_jax_executor.workers.report import ShardRecord, StageRecord

MIN_SHARDS = 8
MAX_SHARDS = 256
_WORK_PER_SHARD = 24  # So many clients and batches outweigh what a task costs.
_FAN_IN = 4  # The number of partial aggregates that one task merges.


class _Common(NamedTuple):
    """The first two arguments of each task of a stage."""

    program: Parcel  # The name under which the program is resident.
    broadcast: Future


class Cluster:
    """Workers that are other processes. The server's stages run in this one, the driver.

    `shard_count` is the public option `shares=`. If it is `None`, each call chooses a number.
    """

    are_sites = False

    def __init__(self, connection: Connection, shard_count: int | None) -> None:
        self.connection = connection
        self.shard_count = shard_count
        self.residents = Residents(connection)

    @property
    def target(self) -> Target:
        return devices.target(devices.resolve(None)[0])

    def divide(self, plan: Plan, values: Values) -> "ClusterShards":
        return ClusterShards(self, plan, values)


class ClusterShards:
    """One call on a cluster.

    Its shards depend on the cohort alone, so the result is the same on any number of workers.
    """

    def __init__(self, cluster: Cluster, plan: Plan, values: Values) -> None:
        self._cluster = cluster
        self._connection = cluster.connection
        self._plan = plan
        self._values = values

        inputs = [column for var, column in values.columns.items() if var in plan.client_inputs]
        work = cohort.work(inputs, values.count)
        count = cluster.shard_count or _default_shard_count(int(work.sum()))
        self._shards = cohort.balance(work, min(count, values.count))  # Each one's clients.

        self._workers: list[str] = []  # Those that were alive when the latest stage began.
        self._stored: dict[Stage, list[Future]] = {}  # What each shard left on its worker.
        self._fetched: dict[Stage, list[Parcel]] = {}  # The same, once it was brought here.
        self._futures: list[Future] = []  # Dask retries a task only while its future is held.
        self._resident_names: dict[Any, str | None] = {}  # By owner, for all that this call uses.

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        if not self._shards:
            return []
        threads = self._connection.threads()
        self._workers = list(threads)
        self._spread(self._workers)
        homes = self._homes(threads)

        # The name goes in a parcel, or Dask would take it for the key of a dependency.
        program = Parcel(self._resident(self._plan, self._serialized_program))
        common = _Common(program, self._broadcast(stage))
        partials = self._submit_shards(stage, common, homes)
        merged = self._submit_merges(partials, common, homes)
        if record:
            record.shards = [ShardRecord(len(shard)) for shard in self._shards]
        return [parcel.content for parcel in self._connection.results(merged, self._spread)]

    def column(self, var: Var, xp: ModuleType) -> Column:
        stage = next(stage for stage in self._stored if var in stage.outputs)
        if stage not in self._fetched:
            self._fetched[stage] = self._connection.results(self._stored[stage], self._spread)
        number = self._plan.numbers[var]
        pieces = [
            (clients, wire.unpack(parcel.content[number], var, residents=[]))
            for clients, parcel in zip(self._shards, self._fetched[stage])
        ]
        return feeds.join(pieces, self._cluster.target.device, np)

    def _homes(self, threads: dict[str, int]) -> list[str]:
        """The preferred worker of each shard.

        Neighbouring shards go to the same worker, so that most merges move nothing.
        """
        slots = [worker for worker, count in threads.items() for _ in range(count)]
        return [slots[i * len(slots) // len(self._shards)] for i in range(len(self._shards))]

    def _broadcast(self, stage: Stage) -> Future:
        """Sends what all the stage's shards get alike, once. The workers pass it on."""
        shared = {}
        resident_names = {}
        for var in [*stage.shared, *stage.lengths]:
            if var not in self._values.shared:
                continue
            number = self._plan.numbers[var]
            value = self._values.shared[var]
            if owner := held.of(value):
                resident_names[number] = self._resident(owner, functools.partial(held.of, value))
            else:
                shared[number] = wire.pack(_by_value(value), keep=lambda _: None)
        broadcast = tasks.Broadcast(
            versions=tasks.versions(),
            stage=self._plan.stages.index(stage),
            shared=shared,
            held=resident_names,
        )
        return self._connection.submit(tasks.hold, Parcel(broadcast))

    def _submit_shards(self, stage: Stage, common: _Common, homes: list[str]) -> list[Future]:
        """Returns each shard's partial aggregate. What the stage stores stays on the workers."""
        task = tasks.run_shard if stage.outputs else tasks.run_shard_storing_nothing
        results = []
        for index, worker in enumerate(homes):
            shard = self._packed_shard(stage, index)
            earlier = self._stored_inputs(stage, index)
            results.append(self._submit(task, *common, shard, earlier, near=worker))
        if not stage.outputs:
            return results
        self._stored[stage] = [self._submit(operator.getitem, pair, 1) for pair in results]
        return [self._submit(operator.getitem, pair, 0) for pair in results]

    def _submit_merges(
        self, partials: list[Future], common: _Common, homes: list[str]
    ) -> list[Future]:
        """Merges the partial aggregates in a tree, which leaves the driver at most two to fetch."""
        while len(partials) > 2:
            groups = [partials[i : i + _FAN_IN] for i in range(0, len(partials), _FAN_IN)]
            homes = homes[::_FAN_IN]
            partials = [
                self._submit(tasks.merge, *common, group, near=worker)
                for group, worker in zip(groups, homes)
            ]
        return partials

    def _submit(self, function: Callable[..., Any], *args: Any, near: str | None = None) -> Future:
        future = self._connection.submit(function, *args, near=near)
        self._futures.append(future)
        return future

    def _packed_shard(self, stage: Stage, index: int) -> Parcel:
        """One shard's part of the call's arguments. Large data goes as a reference."""
        clients = self._shards[index]
        resident_names: list[str] = []

        def keep(data: ArrayStore | Examples) -> Resident | None:
            name = self._resident(data, functools.partial(self._if_workers_can_read, data))
            if name is None:
                return None
            resident_names.append(name)
            return Resident(len(resident_names) - 1)

        sent = {
            self._plan.numbers[var]: wire.pack(self._values.columns[var].take(clients), keep)
            for var in [*stage.per_client, *stage.lengths]
            if var in self._values.columns
        }
        return Parcel(tasks.Shard(clients, sent, resident_names))

    def _stored_inputs(self, stage: Stage, index: int) -> list[Future]:
        """What one shard stored in those earlier stages whose outputs `stage` reads."""
        needed = set(stage.per_client)
        return [
            stored[index]
            for earlier, stored in self._stored.items()
            if needed.intersection(earlier.outputs)
        ]

    def _resident(self, owner: Any, content: Callable[[], Any]) -> str | None:
        """As `Residents.name`, which it asks only once in a call for each owner."""
        if owner not in self._resident_names:
            name = self._cluster.residents.name(owner, content, self._workers)
            self._resident_names[owner] = name
        return self._resident_names[owner]

    def _spread(self, workers: Collection[str]) -> None:
        """Copies this call's resident values to new workers, since a shard may move there."""
        for owner in self._resident_names:
            self._cluster.residents.spread(owner, workers)

    def _serialized_program(self) -> tuple[bytes, bytes]:
        """The program's digest, and its proto."""
        serialized = self._plan.function.to_proto().SerializeToString(deterministic=True)
        return hashlib.sha256(serialized).digest(), serialized

    def _if_workers_can_read(self, data: ArrayStore | Examples) -> ArrayStore | Examples | None:
        """Returns `data` if it can be resident, or `None` if each round must send its rows."""
        if isinstance(data, InFile):
            return data if self._connection.all_can_read(data.path, self._workers) else None
        return data if isinstance(data, ArrayStore | InMemory) else None


def _default_shard_count(work: int) -> int:
    """The largest power of two that leaves each shard enough work, within the limits."""
    worthwhile = max(work // _WORK_PER_SHARD, 1)
    power_of_two = 2 ** (worthwhile.bit_length() - 1)
    return min(max(power_of_two, MIN_SHARDS), MAX_SHARDS)


def _by_value(value: Any) -> Any:
    """Copies a sequence at the server out of its store, so that only its own elements travel."""
    if isinstance(value, Column):
        return columns.column_of([value.item(0)], value.type_signature)
    return value
