"""Runs the stages of a program on one call's arguments."""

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
from tff_jax_executor.workers.interface import Shares, Workers
from tff_jax_executor.workers.report import StageRecord
from tff_jax_proto import structs

_ONE = np.zeros(1, np.int64)  # The server, as a cohort of one.


class Run:
    """One call."""

    def __init__(
        self, plan: Plan, num_clients: int, workers: Workers, keep_on_device: bool
    ) -> None:
        self._plan, self._workers, self._target = plan, workers, workers.target
        self._xp = jnp if keep_on_device or self._target is None else np  # Joins clients' results.
        constants = plan.placed_constants(self._target)
        self._values = Values(num_clients, dict(plan.graph.constants), {}, constants)

    def __call__(self, argument: Value, records: list[StageRecord] | None) -> Value:
        graph, shared = self._plan.graph, self._values.shared
        if graph.parameter is not None:
            self._bind(graph.parameter, argument)
        partials: list[Partial] = []
        for stage in self._plan.stages:
            record, start = None if records is None else StageRecord(stage), time.perf_counter()
            if stage.at_clients:
                partials = self._shares.run(stage, record)
            else:
                self._run_server(stage, partials if stage.aggregates else [])
            if record and records is not None:
                jax.block_until_ready([shared.get(var) for var in stage.outputs])
                record.seconds = time.perf_counter() - start
                record.count([shared[var] for var in stage.shared], partials)
                records.append(record)
        for name, offender in graph.checks:
            arithmetic.raise_for_offender(name, shared[offender])
        return self._result(graph.result, self._plan.result_type)

    def _bind(self, variables: Vars, value: Value) -> None:
        if isinstance(value, Clients):
            self._values.columns.update(zip(structs.flatten(variables), value.columns))
        elif isinstance(variables, Var):
            self._values.shared[variables] = value
        else:
            for pair in zip(variables, value):
                self._bind(*pair)

    @functools.cached_property
    def _shares(self) -> Shares:
        index = self._plan.graph.client_index
        if index in self._plan.client_inputs:
            numbers: Any = np.arange(self._values.count, dtype=np.int32)
            self._values.columns[index] = Column.of_tensors(index.type_signature, numbers)
        return self._workers.divide(self._plan, self._values)

    def _run_server(self, stage: Stage, partials: list[Partial]) -> None:
        values, target = self._values, self._target
        if partials and target is not None:
            partials = jax.tree.map(lambda x: feeds.on_device(x, target.device), partials)
        lengths = {var: values.lengths(var, _ONE) for var in stage.sequences}
        rows = [strategy.rows(var.type_signature, int(own[0])) for var, own in lengths.items()]
        run = self._plan.kernels(stage, target).run
        tensors, written = run(Layout(tuple(rows)), values.shared_inputs(stage, target), partials)
        values.shared.update(zip(stage.tensors, tensors))
        for (var, own), arrays in zip(lengths.items(), written):
            values.shared[var] = feeds.sequence_column(var.type_signature, arrays, own)

    def _result(self, variables: Vars, type_spec: fl.Type) -> Value:
        if structs.is_per_client(type_spec):
            leaves = zip(structs.flatten(variables), structs.leaf_types(type_spec.member))
            found = [self._column(*leaf) for leaf in leaves]
            return Clients(type_spec.member, self._values.count, found)
        if isinstance(variables, Var):
            return self._values.shared[variables]
        return tuple(map(self._result, variables, structs.member(type_spec)))

    def _column(self, var: Var, leaf: fl.Type) -> Column:
        values = self._values
        if var in values.shared:
            return columns.column_of([columns.to_rows(values.shared[var])] * values.count, leaf)
        if var in values.columns and not remote.source_of(values.columns[var]):
            column = values.columns[var]
        elif values.count == 0:
            return columns.column_of([], leaf)
        else:
            column = self._shares.column(var, self._xp)
        return dataclasses.replace(column, type_signature=leaf)
