"""Runs a client stage on one chunk, which is as many of a shard's clients as one XLA call takes.

A run stages the chunk's data as arrays, chooses how many clients to vectorize together, calls the
compiled stage, and keeps its outputs in the chunk.
"""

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChunkRunner:
    """Runs one stage of one call on one device, a chunk at a time."""

    stage: Stage
    kernels: Kernels
    target: Target | None
    grouping: Grouping
    values: Values
    shared: Tensors  # The stage's inputs that are the same for all clients.
    # The number of clients in the call's largest chunk. Every chunk gets room for so many, so
    # that one compiled program serves them all.
    largest_chunk: int
    usual_chunk: int  # The number of clients for which the size of a group is chosen.

    def run(self, chunk: Chunk, records: list[ChunkRecord] | None) -> Partial:
        """Returns the chunk's partial aggregate, and leaves its other outputs in `chunk.stored`."""
        started = time.perf_counter()
        stage = self.stage
        output_lengths = [self.values.lengths(var, chunk.clients) for var in stage.sequences]
        layout, inputs = self._staged(chunk, output_lengths)

        staged = time.perf_counter()
        layout, footprint, (tensors, sequences, partial) = self._call(layout, inputs)

        count = len(chunk.clients)
        for var, array in zip(stage.tensors, tensors):
            chunk.stored[var] = feeds.tensor_column(var.type_signature, array, count)
        for var, arrays, lengths in zip(stage.sequences, sequences, output_lengths):
            chunk.stored[var] = feeds.sequence_column(var.type_signature, arrays, lengths)

        if records is not None:
            from_host = [x for x in jax.tree.leaves(inputs) if not isinstance(x, jax.Array)]
            record = ChunkRecord(
                clients=count,
                group=layout.group,
                footprint=footprint,
                sent=[array.nbytes for array in from_host],
                staging=staged - started,
                running=time.perf_counter() - staged,
            )
            records.append(record)
        return partial

    def _staged(self, chunk: Chunk, output_lengths: list[np.ndarray]) -> tuple[Layout, Inputs]:
        """The static sizes to compile for, and the chunk's data as the kernel's arguments."""
        stage = self.stage
        target = self.target
        columns = [
            chunk.stored.get(var) or self.values.columns[var].take(chunk.clients)
            for var in stage.per_client
        ]

        rows = [max(int(lengths.sum()), 1) for lengths in output_lengths]
        capacity = len(chunk.clients)
        if target is not None:  # Spare room lets the next cohort use the same compiled program.
            rows = [strategy.rows(var.type_signature, n) for var, n in zip(stage.sequences, rows)]
            capacity = strategy.capacity(stage, columns, self.largest_chunk)

        fed = [
            feeds.feed(column, chunk.kinds.get(var, (0,)), capacity, target)
            for var, column in zip(stage.per_client, columns)
        ]
        starts = [feeds.padded(np.cumsum(each) - each, capacity) for each in output_lengths]
        inputs = ChunkInputs(fed, starts, np.int32(len(chunk.clients)))
        is_ragged = strategy.vectorizes(target, self.grouping) and any(
            np.ptp(column.lengths) for column in columns if column.lengths is not None
        )
        layout = Layout(tuple(rows), capacity, ragged=is_ragged)
        if target is None or target.is_cpu:
            return layout, inputs
        return layout, transfers.bundle(inputs)

    def _call(self, ungrouped: Layout, inputs: Inputs) -> tuple[Layout, Footprint, Any]:
        """Calls the kernel. Returns the layout that it chose, its footprint, and the results.

        If a group of vectorized clients runs out of memory, it tries again with half as many.
        """
        kernels = self.kernels
        target = self.target
        if target is None:
            return ungrouped, Footprint(), kernels.run(ungrouped, self.shared, inputs)

        def measure(layout: Layout) -> Footprint:
            return kernels.footprint(layout, self.shared, inputs)

        layout = ungrouped
        footprint = Footprint()
        if strategy.vectorizes(target, self.grouping):
            layout, footprint = strategy.grouped(
                ungrouped, self.usual_chunk, kernels.largest_group, target, self.grouping, measure
            )

        # On the CPU, only as many threads run at once as fit in memory.
        limit: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if target.is_cpu:
            limit = kernels.concurrency_limit(layout, self.shared, inputs)
        try:
            with limit, kernels.pool_lock:
                results = kernels.run(layout, self.shared, inputs)
                # The results all finish together, so it is enough to wait for one. Without the
                # wait, every chunk would be staged at once.
                jax.block_until_ready(jax.tree.leaves(results)[:1])
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            if layout.group == 1 or self.grouping.size:
                raise budget.explained(error, layout.group) from error
            _log.warning("A group of %d clients ran out of memory; halving it.", layout.group)
            kernels.largest_group = layout.group // 2
            return self._call(ungrouped, inputs)
        return layout, footprint, results
