"""Runs the stages of a program on one call's arguments."""

import dataclasses
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax_executor import arithmetic
from tff_jax_executor.compiled import cohort, feeds, planner, stages, strategy
from tff_jax_executor.compiled.cohort import Chunk, Share
from tff_jax_executor.compiled.graph import Var
from tff_jax_executor.compiled.kernels import Kernels, Layout, Partial
from tff_jax_executor.compiled.report import StageRecord
from tff_jax_executor.compiled.stages import Stage
from tff_jax_executor.compiled.workers import Workers
from tff_jax_executor.devices import Device
from tff_jax_executor.values import columns
from tff_jax_executor.values.columns import Clients, Column
from tff_jax_proto import structs
from tff_jax_proto.dimensions import ShapeError


class Plan:
    """A program's graph and stages, with the executables compiled for them so far."""

    def __init__(self, function: fl.framework.ComputationBuildingBlock) -> None:
        self.result_type = function.type_signature.result
        self.graph = planner.plan(function)
        self.stages = stages.cut(self.graph)
        self.client_inputs = {var for stage in self.stages for var in stage.per_client}
        self.client_inputs.intersection_update(self.graph.per_client)
        self._kernels: dict[tuple[Stage, Device | None], Kernels] = {}

    def kernels(self, stage: Stage, device: Device | None) -> Kernels:
        key = stage, device
        return self._kernels.get(key) or self._kernels.setdefault(key, Kernels(stage, device))


class Run:
    """One call. The server's stages run on the first worker's device."""

    def __init__(
        self,
        plan: Plan,
        num_clients: int,
        workers: Workers,
        *,
        group_size: int | None = None,
        keep_on_device: bool = False,
        records: list[StageRecord] | None = None,
    ) -> None:
        self._plan, self._count, self._workers = plan, num_clients, workers
        self._device = workers.devices[0]
        self._group_size, self._keep_on_device, self._records = group_size, keep_on_device, records
        self._shared: dict[Var, Any] = dict(plan.graph.constants)
        self._columns: dict[Var, Column] = {}

    def __call__(self, argument: Any) -> Any:
        graph = self._plan.graph
        if graph.parameter is not None:
            self._bind(graph.parameter, argument)
        partials: list[Partial] = []
        for stage in self._plan.stages:
            if self._records is not None:
                self._records.append(StageRecord(stage))
            start = time.perf_counter()
            if stage.at_clients:
                partials = self._run_clients(stage)
            else:
                self._run_server(stage, partials if stage.aggregates else [])
            if self._records is not None:
                jax.block_until_ready([self._shared.get(var) for var in stage.outputs])
                self._records[-1].seconds = time.perf_counter() - start
        for name, offender in graph.checks:
            arithmetic.raise_for_offender(name, self._shared[offender])
        return self._result(graph.result, self._plan.result_type)

    def _bind(self, variables: Any, value: Any) -> None:
        if isinstance(value, Clients):
            self._columns.update(zip(structs.flatten(variables), value.columns))
        elif isinstance(variables, Var):
            self._shared[variables] = value
        else:
            for pair in zip(variables, value):
                self._bind(*pair)

    def _shared_inputs(self, stage: Stage, device: Device | None) -> list[Any]:
        return [
            feeds.feed(value, cohort.kinds_of(value, 0), 1, device)
            if isinstance(value := self._shared[var], Column)
            else feeds.on_device(value, device)
            for var in stage.shared
        ]

    def _lengths(self, var: Var, clients: np.ndarray) -> np.ndarray | None:
        """The lengths of a sequence that the program makes; `None` for a tensor."""
        if not isinstance(var.length, Var):
            return None if var.length is None else np.full(len(clients), var.length)
        if var.length in self._columns:
            return self._columns[var.length].take(clients).lengths
        return np.repeat(self._shared[var.length].lengths, len(clients))

    def _max_length(self, stage: Stage, clients: np.ndarray) -> int:
        written = (self._lengths(var, clients) for var in stage.outputs if var.length is not None)
        return feeds.bucket(max((int(np.max(each)) for each in written), default=0))  # type: ignore[arg-type]

    def _run_server(self, stage: Stage, partials: list[Partial]) -> None:
        if partials:
            partials = jax.tree.map(lambda x: feeds.on_device(x, self._device), partials)
        layout = Layout(self._max_length(stage, _ONE))
        shared = self._shared_inputs(stage, self._device)
        outputs = self._plan.kernels(stage, self._device).run(layout, shared, partials)
        for var, value in zip(stage.outputs, outputs):
            if var.length is not None:
                value = feeds.output_column(
                    var.type_signature, value, 1, 0, self._lengths(var, _ONE)
                )
            self._shared[var] = value

    @functools.cached_property
    def _shares(self) -> list[Share]:
        """One division serves all stages, so what one stores is where the next one needs it."""
        index = self._plan.graph.client_index
        if index in self._plan.client_inputs:
            numbers: Any = np.arange(self._count, dtype=np.int32)
            self._columns[index] = Column.of_tensors(index.type_signature, numbers)
        inputs = {var: c for var, c in self._columns.items() if var in self._plan.client_inputs}
        workers, chunk_bytes = len(self._workers.devices), strategy.chunk_bytes(self._device)
        return cohort.divide(inputs, self._count, workers, chunk_bytes, static=self._device is None)

    def _run_clients(self, stage: Stage) -> list[Partial]:
        shares = self._shares
        largest = max((len(chunk.clients) for share in shares for chunk in share), default=0)
        shared = {}
        for device in dict.fromkeys(self._workers.devices[: len(shares)]):
            inputs = self._shared_inputs(stage, device)
            shared[device] = inputs if device is None else jax.device_put(inputs, device)

        def run_share(share: Share, device: Device | None, stop: threading.Event) -> Partial:
            merge = self._plan.kernels(stage, device).merge
            total: Partial = []
            for chunk in share:
                if stop.is_set():
                    break
                partial = self._run_chunk(stage, chunk, largest, shared[device], device)
                total = merge(Layout(), shared[device], [total, partial]) if total else partial
            return total

        partials = self._workers.run(run_share, shares)
        if self._records is not None:
            values = [self._shared[var] for var in stage.shared]
            self._records[-1].count(shares, self._workers.devices, values, partials)
        return partials

    def _run_chunk(
        self, stage: Stage, chunk: Chunk, largest: int, shared: Sequence[Any], device: Device | None
    ) -> Partial:
        start = time.perf_counter()
        clients = chunk.clients
        inputs = [chunk.stored.get(v) or self._columns[v].take(clients) for v in stage.per_client]
        max_length = self._max_length(stage, clients)
        if device is None:
            layout = Layout(max_length, len(clients))
        else:
            layout = strategy.choose(stage, inputs, largest, max_length, device, self._group_size)
        fed = [
            feeds.feed(column, chunk.kinds.get(var, (0,)), layout.capacity, device)
            for var, column in zip(stage.per_client, inputs)
        ]
        packed = time.perf_counter()
        try:
            run = self._plan.kernels(stage, device).run
            outputs, partial, group = run(layout, shared, fed, np.int32(len(clients)))
        except ShapeError as error:
            raise ShapeError(f"At client {clients.min()}: {error}") from None
        if device is not None:
            group.block_until_ready()  # Or every chunk's data would be staged at once.
        for var, part in zip(stage.outputs, outputs):
            lengths = self._lengths(var, clients)
            stride = len(part[0]) // layout.capacity if part else 0
            chunk.stored[var] = feeds.output_column(
                var.type_signature, part, len(clients), stride, lengths
            )
        if self._records is not None:
            self._records[-1].chunks.append(
                (int(group), packed - start, time.perf_counter() - packed)
            )
        return partial

    def _result(self, variables: Any, type_spec: fl.Type) -> Any:
        if structs.is_per_client(type_spec):
            leaves = zip(structs.flatten(variables), structs.leaf_types(type_spec.member))
            return Clients(type_spec.member, self._count, [self._column(*leaf) for leaf in leaves])
        if isinstance(variables, Var):
            return self._shared[variables]
        return tuple(map(self._result, variables, structs.member(type_spec)))

    def _column(self, var: Var, type_spec: fl.Type) -> Column:
        if var in self._shared:
            return columns.column_of([columns.to_rows(self._shared[var])] * self._count, type_spec)
        if var in self._columns:
            column = self._columns[var]
        elif self._count == 0:
            return columns.column_of([], type_spec)
        else:
            pieces = [(c.clients, c.stored[var]) for share in self._shares for c in share]
            xp = jnp if self._keep_on_device or self._device is None else np
            column = feeds.join(pieces, self._device, xp)
        return dataclasses.replace(column, type_signature=type_spec)


_ONE = np.zeros(1, np.int64)  # The server, as a cohort of one.
