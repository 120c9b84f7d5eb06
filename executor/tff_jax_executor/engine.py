"""The compiled engine: runs the stages of a plan on one call's arguments.

Server stages run here. Client stages go to the `Workers`, which give each worker a shard.
"""

import dataclasses
import functools
import time
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.kernels import feeds, strategy
from tff_jax_executor.kernels.kernels import Layout, Partial
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan.graph import Var, Vars
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values import arithmetic, columns, remote
from tff_jax_executor.values.columns import Clients, Column, Value
from tff_jax_executor.workers.interface import Shards, Workers
from tff_jax_executor.workers.report import StageRecord
from tff_jax_executor.workers.threads import Threads
from tff_jax_proto import structs

_SERVER = np.zeros(1, np.int64)  # The server, as a cohort of one.


class Run:
    """One call of a planned program."""

    def __init__(
        self, plan: Plan, num_clients: int, workers: Workers, keep_on_device: bool
    ) -> None:
        self._plan = plan
        self._workers = workers
        self._target = workers.target
        # The array module that joins the clients' results: on the device, or on the host.
        self._xp = jnp if keep_on_device or self._target is None else np
        self._values = Values(
            count=num_clients,
            shared=dict(plan.graph.constants),
            columns={},
            placed=plan.placed_constants(self._target),
        )

    def __call__(self, argument: Value, records: list[StageRecord] | None) -> Value:
        """Runs every stage and returns the result. To profile them, pass a list as `records`."""
        graph = self._plan.graph
        if graph.parameter is not None:
            self._bind(graph.parameter, argument)
        partials: list[Partial] = []
        for stage in self._plan.stages:
            if records is None:
                partials = self._run_stage(stage, partials, None)
            else:
                records.append(StageRecord(stage))
                partials = self._profile_stage(stage, partials, records[-1])
        for name, offender in graph.checks:
            arithmetic.raise_for_offender(name, self._values.shared[offender])
        return self._result(graph.result, self._plan.result_type)

    def _bind(self, variables: Vars, value: Value) -> None:
        """Gives the parameter's variables their values."""
        if isinstance(value, Clients):
            self._values.columns.update(zip(structs.flatten(variables), value.columns))
        elif isinstance(variables, Var):
            self._values.shared[variables] = value
        else:
            for child_variables, child in zip(variables, value):
                self._bind(child_variables, child)

    @functools.cached_property
    def _shards(self) -> Shards:
        """The cohort, divided among the workers when a stage first needs it."""
        index = self._plan.graph.client_index
        if index in self._plan.client_inputs:
            numbers: Any = np.arange(self._values.count, dtype=np.int32)
            self._values.columns[index] = Column.of_tensors(index.type_signature, numbers)
        return self._workers.divide(self._plan, self._values)

    def _run_stage(
        self, stage: Stage, partials: list[Partial], record: StageRecord | None
    ) -> list[Partial]:
        """Runs `stage`. It takes and returns the partial aggregates of the latest client stage."""
        if stage.at_clients:
            self._compile_following(stage)
            return self._shards.run(stage, record)
        self._run_server(stage, partials if stage.aggregates else [])
        return partials

    def _compile_following(self, stage: Stage) -> None:
        """Has the server's next stage compile while the clients' stage is traced and compiled."""
        if not isinstance(self._workers, Threads) or self._target is None:
            return
        stages = self._plan.stages
        following = stages[stages.index(stage) + 1 :]
        if following and following[0].aggregates:
            shards = min(len(self._workers.targets), self._values.count)
            self._plan.kernels(following[0], self._target).compile_ahead(shards)

    def _profile_stage(
        self, stage: Stage, partials: list[Partial], record: StageRecord
    ) -> list[Partial]:
        shared = self._values.shared
        start = time.perf_counter()
        partials = self._run_stage(stage, partials, record)
        jax.block_until_ready([shared.get(var) for var in stage.outputs])
        record.seconds = time.perf_counter() - start
        record.count([shared[var] for var in stage.shared], partials)
        return partials

    def _run_server(self, stage: Stage, partials: list[Partial]) -> None:
        values = self._values
        target = self._target
        if partials and target is not None:
            partials = jax.tree.map(lambda x: feeds.on_device(x, target.device), partials)
        lengths = {var: values.lengths(var, _SERVER) for var in stage.sequences}
        rows = [strategy.rows(var.type_signature, int(n[0])) for var, n in lengths.items()]
        kernels = self._plan.kernels(stage, target)
        kernels.await_compiling()
        shared = values.shared_inputs(stage, target)
        tensors, written = kernels.run(Layout(tuple(rows)), shared, partials)
        values.shared.update(zip(stage.tensors, tensors))
        for var, arrays in zip(stage.sequences, written):
            values.shared[var] = feeds.sequence_column(var.type_signature, arrays, lengths[var])

    def _result(self, variables: Vars, type_spec: fl.Type) -> Value:
        """Gathers the values of the result's variables, in columnar form."""
        if structs.is_per_client(type_spec):
            leaves = zip(structs.flatten(variables), structs.leaf_types(type_spec.member))
            found = [self._column(var, leaf_type) for var, leaf_type in leaves]
            return Clients(type_spec.member, self._values.count, found)
        if isinstance(variables, Var):
            return self._values.shared[variables]
        return tuple(map(self._result, variables, structs.member(type_spec)))

    def _column(self, var: Var, leaf_type: fl.Type) -> Column:
        """Returns a per-client result. It is a shared value, an input or a stage's output."""
        values = self._values
        if var in values.shared:
            repeated = [columns.to_rows(values.shared[var])] * values.count
            return columns.column_of(repeated, leaf_type)
        if var in values.columns and not remote.source_of(values.columns[var]):
            column = values.columns[var]
        elif values.count == 0:
            return columns.column_of([], leaf_type)
        else:
            column = self._shards.column(var, self._xp)
        return dataclasses.replace(column, type_signature=leaf_type)
