"""Runs a client stage on one chunk: stages its data, chooses its groups, and keeps its outputs."""

import contextlib
import dataclasses
import logging
import time
from typing import Any

import jax
import numpy as np

from tff_jax_executor.kernels import budget, feeds, strategy, transfers
from tff_jax_executor.kernels.cohort import Chunk
from tff_jax_executor.kernels.footprints import Footprint
from tff_jax_executor.kernels.kernels import ChunkInputs, Inputs, Kernels, Layout, Partial
from tff_jax_executor.kernels.strategy import Grouping
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.modules.groups import Tensors
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values.devices import Target
from tff_jax_executor.workers.report import ChunkRecord

_log = logging.getLogger("tff_jax")


@dataclasses.dataclass(frozen=True)
class ChunkRunner:
    """One stage of one call, on one target."""

    stage: Stage
    kernels: Kernels
    target: Target | None
    grouping: Grouping
    values: Values
    shared: Tensors
    largest: int  # The clients in the call's largest chunk. All get its room, to share its code.
    usual: int  # The clients to make groups for.

    def run(self, chunk: Chunk, records: list[ChunkRecord] | None) -> Partial:
        start, stage = time.perf_counter(), self.stage
        lengths = [self.values.lengths(var, chunk.clients) for var in stage.sequences]
        layout, inputs = self._staged(chunk, lengths)
        staged = time.perf_counter()
        layout, footprint, (tensors, written, partial) = self._call(layout, inputs)
        count = len(chunk.clients)
        for var, array in zip(stage.tensors, tensors):
            chunk.stored[var] = feeds.tensor_column(var.type_signature, array, count)
        for var, arrays, own in zip(stage.sequences, written, lengths):
            chunk.stored[var] = feeds.sequence_column(var.type_signature, arrays, own)
        if records is not None:
            sent = [x.nbytes for x in jax.tree.leaves(inputs) if not isinstance(x, jax.Array)]
            seconds = staged - start, time.perf_counter() - staged
            records.append(ChunkRecord(count, layout.group, footprint, sent, *seconds))
        return partial

    def _staged(self, chunk: Chunk, lengths: list[np.ndarray]) -> tuple[Layout, Inputs]:
        stage, target, clients = self.stage, self.target, chunk.clients
        given = self.values.columns
        columns = [chunk.stored.get(v) or given[v].take(clients) for v in stage.per_client]
        rows = [max(int(own.sum()), 1) for own in lengths]
        capacity = len(clients)
        if target is not None:
            rows = [strategy.rows(v.type_signature, n) for v, n in zip(stage.sequences, rows)]
            capacity = strategy.capacity(stage, columns, self.largest)
        kinds = [chunk.kinds.get(var, (0,)) for var in stage.per_client]
        fed = [feeds.feed(column, own, capacity, target) for column, own in zip(columns, kinds)]
        starts = [feeds.padded(np.cumsum(own) - own, capacity) for own in lengths]
        inputs = ChunkInputs(fed, starts, np.int32(len(clients)))
        is_ragged = strategy.vectorizes(target, self.grouping) and any(
            np.ptp(column.lengths) for column in columns if column.lengths is not None
        )
        layout = Layout(tuple(rows), capacity, ragged=is_ragged)
        return layout, inputs if target is None or target.is_cpu else transfers.bundle(inputs)

    def _call(self, plain: Layout, inputs: Inputs) -> tuple[Layout, Footprint, Any]:
        kernels, shared, target = self.kernels, self.shared, self.target
        if target is None:
            return plain, Footprint(), kernels.run(plain, shared, inputs)

        def measure(layout: Layout) -> Footprint:
            return kernels.footprint(layout, shared, inputs)

        layout, footprint = plain, Footprint()
        if strategy.vectorizes(target, self.grouping):
            layout, footprint = strategy.grouped(
                plain, self.usual, kernels.largest_group, target, self.grouping, measure
            )
        room = kernels.room(layout, shared, inputs) if target.is_cpu else contextlib.nullcontext()
        try:
            with room, kernels.turn:
                results = kernels.run(layout, shared, inputs)
                # They all finish together. Without the wait, every chunk would be staged at once.
                jax.block_until_ready(jax.tree.leaves(results)[:1])
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            if layout.group == 1 or self.grouping.size:
                raise budget.explained(error, layout.group) from error
            _log.warning("A group of %d clients ran out of memory; halving it.", layout.group)
            kernels.largest_group = layout.group // 2
            return self._call(plain, inputs)
        return layout, footprint, results
