"""Turns a client stage into Dask tasks: one for each share, and a tree that merges them."""

import hashlib
import operator
from typing import Any

import numpy as np

from tff_jax_executor.kernels import cohort, feeds
from tff_jax_executor.kernels.kernels import Partial
from tff_jax_executor.kernels.plans import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values import columns, devices
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Target
from tff_jax_executor.values.examples import InFile
from tff_jax_executor.workers.dask import tasks, wire
from tff_jax_executor.workers.dask.connection import Connection, Future
from tff_jax_executor.workers.dask.residents import Residents
from tff_jax_executor.workers.dask.wire import Parcel, Resident
from tff_jax_executor.workers.report import StageRecord

MIN_SHARES, MAX_SHARES = 8, 256
_WORK_PER_SHARE = 24  # Clients and their batches, to outweigh what a task costs.
_FAN_IN = 4


class Cluster:
    """Workers that are other processes. The server's stages run in this one."""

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
        self._connection, self._numbers = cluster.connection, tasks.variables(plan)
        work = cohort.work(
            [c for v, c in values.columns.items() if v in plan.client_inputs], values.count
        )
        fitting = 1 << (max(int(work.sum()) // _WORK_PER_SHARE, 1).bit_length() - 1)
        count = cluster.shares or min(max(fitting, MIN_SHARES), MAX_SHARES)
        self._shares = cohort.balance(work, min(count, values.count))
        self._stored: dict[Stage, list[Future]] = {}
        self._fetched: dict[Stage, list[Parcel]] = {}

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        if not self._shares:
            return []
        submit, threads = self._connection.submit, self._connection.threads()
        self._workers = list(threads)
        program = {
            worker: self._cluster.residents.at(worker, self._plan, self._serialized, threads)
            for worker in threads
        }
        lengths = [var.length for var in stage.outputs if isinstance(var.length, Var)]
        shared = {
            self._numbers[var]: wire.pack(_unshared(self._values.shared[var]), lambda _: None)
            for var in [*stage.shared, *lengths]
            if var in self._values.shared
        }
        common = tasks.Broadcast(tasks.versions(), self._plan.stages.index(stage), shared)
        broadcast = submit(tasks.hold, Parcel(common))
        # Neighbouring shares go to one worker, so that most merges move nothing.
        slots = [worker for worker, count in threads.items() for _ in range(count)]
        places = [slots[i * len(slots) // len(self._shares)] for i in range(len(self._shares))]
        function = tasks.run_share if stage.outputs else tasks.run_share_storing_nothing
        partials = [
            submit(
                function,
                program[place],
                broadcast,
                *self._share(stage, lengths, index, place),
                near=place,
            )
            for index, place in enumerate(places)
        ]
        if stage.outputs:
            self._stored[stage] = [submit(operator.getitem, pair, 1) for pair in partials]
            partials = [submit(operator.getitem, pair, 0) for pair in partials]
        while len(partials) > 2:
            firsts = range(0, len(partials), _FAN_IN)
            partials = [
                submit(
                    tasks.merge,
                    program[places[i]],
                    broadcast,
                    partials[i : i + _FAN_IN],
                    near=places[i],
                )
                for i in firsts
            ]
            places = places[::_FAN_IN]
        if record:
            record.shares = [(len(share), None) for share in self._shares]
        return [parcel.content for parcel in self._connection.results(partials)]

    def _serialized(self) -> tuple[bytes, bytes]:
        serialized = self._plan.function.to_proto().SerializeToString(deterministic=True)
        return hashlib.sha256(serialized).digest(), serialized

    def _share(self, stage: Stage, lengths: list[Var], index: int, worker: str) -> tuple[Any, ...]:
        """A share's own arguments: its columns, resident data, and what earlier stages stored."""
        clients, residents = self._shares[index], []

        def keep(data: Any) -> Resident | None:
            content = lambda: data if self._is_reachable(data) else None  # noqa: E731
            future = self._cluster.residents.at(worker, data, content, self._workers)
            if future is None:
                return None
            residents.append(future)
            return Resident(len(residents) - 1)

        sent = {
            self._numbers[var]: wire.pack(self._values.columns[var].take(clients), keep)
            for var in [*stage.per_client, *lengths]
            if var in self._values.columns
        }
        needed = set(stage.per_client)
        earlier = [stored[index] for s, stored in self._stored.items() if needed & set(s.outputs)]
        return Parcel(tasks.Share(clients, sent)), residents, earlier

    def _is_reachable(self, data: Any) -> bool:
        return not isinstance(data, InFile) or self._connection.all_can_read(
            data.path, self._workers
        )

    def column(self, var: Var, xp: Any) -> Column:
        stage = next(stage for stage in self._stored if var in stage.outputs)
        if stage not in self._fetched:
            self._fetched[stage] = self._connection.results(self._stored[stage])
        sent = (parcel.content[self._numbers[var]] for parcel in self._fetched[stage])
        pieces = [(clients, wire.unpack(x, var, [])) for clients, x in zip(self._shares, sent)]
        return feeds.join(pieces, self._cluster.target.device, np)


def _unshared(value: Any) -> Any:
    """A sequence at the server as a list of its elements, which travels whole."""
    if isinstance(value, Column):
        return columns.column_of([value.item(0)], value.type_signature)
    return value
