"""Turns a client stage into Dask tasks: one for each share, and a tree that merges them."""

import functools
import hashlib
import operator
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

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
from tff_jax_executor.workers.report import StageRecord

MIN_SHARES, MAX_SHARES = 8, 256
_WORK_PER_SHARE = 24  # Clients and their batches, to outweigh what a task costs.
_FAN_IN = 4

_Common = tuple[Parcel, Future]  # The program's name and the broadcast.


class Cluster:
    """Workers that are other processes. The server's stages run in this one."""

    are_sites = False

    def __init__(self, connection: Connection, shares: int | None) -> None:
        self.connection, self.shares = connection, shares
        self.residents = Residents(connection)

    @property
    def target(self) -> Target:
        return devices.target(devices.resolve(None)[0])

    def divide(self, plan: Plan, values: Values) -> "ClusterShares":
        return ClusterShares(self, plan, values)


class ClusterShares:
    """The shares depend on the cohort alone, so the result is the same on any workers."""

    def __init__(self, cluster: Cluster, plan: Plan, values: Values) -> None:
        self._cluster, self._plan, self._values = cluster, plan, values
        self._connection, self._numbers = cluster.connection, plan.numbers
        inputs = [column for var, column in values.columns.items() if var in plan.client_inputs]
        work = cohort.work(inputs, values.count)
        fitting = 1 << (max(int(work.sum()) // _WORK_PER_SHARE, 1).bit_length() - 1)
        count = cluster.shares or min(max(fitting, MIN_SHARES), MAX_SHARES)
        self._shares = cohort.balance(work, min(count, values.count))
        self._stored: dict[Stage, list[Future]] = {}
        self._fetched: dict[Stage, list[Parcel]] = {}
        self._futures: list[Future] = []  # Dask retries only those that are still held.
        self._names: dict[Any, str | None] = {}  # Of what this call has resident, by its owner.

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        if not self._shares:
            return []
        threads = self._connection.threads()
        self._workers = list(threads)
        self._spread(self._workers)
        homes = self._homes(threads)
        # In a parcel, or Dask would take the program's name for a dependency.
        common = Parcel(self._resident(self._plan, self._serialized)), self._broadcast(stage)
        merged = self._submit_merges(self._submit_shares(stage, common, homes), common, homes)
        if record:
            record.shares = [(len(share), None) for share in self._shares]
        return [parcel.content for parcel in self._connection.results(merged, self._spread)]

    def _submit(self, *args: Any, **place: Any) -> Future:
        self._futures.append(self._connection.submit(*args, **place))
        return self._futures[-1]

    def _resident(self, owner: Any, content: Callable[[], Any]) -> str | None:
        if owner not in self._names:
            self._names[owner] = self._cluster.residents.name(owner, content, self._workers)
        return self._names[owner]

    def _spread(self, workers: Collection[str]) -> None:
        """A share may move to a worker that has just joined."""
        for owner in self._names:
            self._cluster.residents.spread(owner, workers)

    def _homes(self, threads: dict[str, int]) -> list[str]:
        """One for each share. Neighbours go to one worker, so that most merges move nothing."""
        slots = [worker for worker, count in threads.items() for _ in range(count)]
        return [slots[i * len(slots) // len(self._shares)] for i in range(len(self._shares))]

    def _broadcast(self, stage: Stage) -> Future:
        shared, residents = {}, {}
        for var in filter(self._values.shared.__contains__, [*stage.shared, *stage.lengths]):
            number, value = self._numbers[var], self._values.shared[var]
            if known := held.of(value):
                residents[number] = self._resident(known, functools.partial(held.of, value))
            else:
                shared[number] = wire.pack(_unshared(value), lambda _: None)
        index = self._plan.stages.index(stage)
        common = tasks.Broadcast(tasks.versions(), index, shared, residents)
        return self._connection.submit(tasks.hold, Parcel(common))

    def _submit_shares(self, stage: Stage, common: _Common, homes: list[str]) -> list[Future]:
        """Gives their partial aggregates. What they store stays on the workers."""
        submit, results = self._submit, []
        function = tasks.run_share if stage.outputs else tasks.run_share_storing_nothing
        for index, worker in enumerate(homes):
            results.append(submit(function, *common, *self._share(stage, index), near=worker))
        if not stage.outputs:
            return results
        self._stored[stage] = [submit(operator.getitem, pair, 1) for pair in results]
        return [submit(operator.getitem, pair, 0) for pair in results]

    def _submit_merges(
        self, parts: list[Future], common: _Common, homes: list[str]
    ) -> list[Future]:
        """A tree, which leaves the driver at most two to fetch."""
        while len(parts) > 2:
            groups = [parts[i : i + _FAN_IN] for i in range(0, len(parts), _FAN_IN)]
            homes = homes[::_FAN_IN]
            parts = [
                self._submit(tasks.merge, *common, group, near=worker)
                for group, worker in zip(groups, homes)
            ]
        return parts

    def _serialized(self) -> tuple[bytes, bytes]:
        serialized = self._plan.function.to_proto().SerializeToString(deterministic=True)
        return hashlib.sha256(serialized).digest(), serialized

    def _share(self, stage: Stage, index: int) -> tuple[Any, ...]:
        """A share's own arguments: its columns, and what earlier stages stored."""
        clients, residents = self._shares[index], []

        def keep(data: ArrayStore | Examples) -> Resident | None:
            name = self._resident(data, functools.partial(self._if_reachable, data))
            if name is None:
                return None
            residents.append(name)
            return Resident(len(residents) - 1)

        sent = {
            self._numbers[var]: wire.pack(self._values.columns[var].take(clients), keep)
            for var in [*stage.per_client, *stage.lengths]
            if var in self._values.columns
        }
        needed = set(stage.per_client)
        earlier = [stored[index] for s, stored in self._stored.items() if needed & set(s.outputs)]
        return Parcel(tasks.Share(clients, sent, residents)), earlier

    def _if_reachable(self, data: ArrayStore | Examples) -> ArrayStore | Examples | None:
        if isinstance(data, InFile):
            return data if self._connection.all_can_read(data.path, self._workers) else None
        return data if isinstance(data, ArrayStore | InMemory) else None

    def column(self, var: Var, xp: ModuleType) -> Column:
        stage = next(stage for stage in self._stored if var in stage.outputs)
        if stage not in self._fetched:
            self._fetched[stage] = self._connection.results(self._stored[stage], self._spread)
        sent = (parcel.content[self._numbers[var]] for parcel in self._fetched[stage])
        pieces = [(clients, wire.unpack(x, var, [])) for clients, x in zip(self._shares, sent)]
        return feeds.join(pieces, self._cluster.target.device, np)


def _unshared(value: Any) -> Any:
    """A sequence at the server as a list of its elements, which travels whole."""
    if isinstance(value, Column):
        return columns.column_of([value.item(0)], value.type_signature)
    return value
