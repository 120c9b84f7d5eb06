"""Runs shards on this machine, with a thread for each core or device."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from types import ModuleType

import jax
import numpy as np

from tff_jax_executor.kernels import cohort, feeds, strategy
from tff_jax_executor.kernels.cohort import Chunk
from tff_jax_executor.kernels.kernels import Layout, Partial
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.strategy import Grouping
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values import devices
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Target
from tff_jax_executor.workers.chunks import ChunkRunner
from tff_jax_executor.workers.report import ShardRecord, StageRecord
from tff_jax_proto.dimensions import ShapeError

# Runs one shard on a target. Once the event is set it should return early, with any value.
Task = Callable[[list[Chunk], Target | None, threading.Event], Partial]


class Threads:
    """Workers that are threads, one for each target. The calling thread is the first.

    Under a JAX trace the calling thread is the only one, and its target is `None`.
    """

    are_sites = False

    def __init__(self, targets: Sequence[Target | None], grouping: Grouping | None = None) -> None:
        self.targets = list(targets)
        self.target = targets[0]
        self.grouping = grouping or Grouping()

    @classmethod
    def filling(cls, targets: Sequence[Target], grouping: Grouping) -> "Threads":
        """Makes a thread for each device, or for each core if the only device is the CPU."""
        if len(targets) == 1 and targets[0].is_cpu:
            return cls([targets[0]] * devices.core_count(), grouping)
        return cls(targets, grouping)

    def divide(self, plan: Plan, values: Values) -> "LocalShards":
        return LocalShards(self, plan, values, np.arange(values.count))

    def run(self, task: Task, shards: Sequence[list[Chunk]]) -> list[Partial]:
        """Returns the result of `task` for each shard, in order. If one fails, the others stop."""
        stop = threading.Event()

        def in_pool(shard: list[Chunk], target: Target | None) -> Partial:
            try:
                with jax.enable_x64(True):  # The setting is per thread.
                    return task(shard, target, stop)
            except BaseException:
                stop.set()
                raise

        if not shards:
            return []
        pool = _pool(len(self.targets))
        others = [
            pool.submit(in_pool, shard, target)
            for shard, target in zip(shards[1:], self.targets[1:])
        ]
        try:
            first = task(shards[0], self.target, stop)
            return [first, *(future.result() for future in others)]
        finally:
            stop.set()


class LocalShards:
    """A cohort with a shard for each thread, and each shard cut into chunks.

    A Dask worker and a real site also run their own clients in this way, on one thread. So
    `positions` gives the clients' places in the whole cohort, by which errors name them.
    """

    def __init__(self, threads: Threads, plan: Plan, values: Values, positions: np.ndarray) -> None:
        self._threads = threads
        self._plan = plan
        self._values = values
        self._positions = positions

        read = {var for stage in plan.stages for var in stage.per_client}
        inputs = {var: column for var, column in values.columns.items() if var in read}
        target = threads.target
        thread_count = len(threads.targets)
        chunk_bytes = strategy.chunk_bytes(target)
        chunk_clients = cohort.MAX_CLIENTS
        if strategy.vectorizes(target, threads.grouping) and values.count > chunk_clients:
            # A short last chunk would be mostly padding.
            chunk_clients = cohort.even_chunk(values.count, thread_count)
        has_static_lengths = target is None
        self._shards = cohort.divide(
            inputs, values.count, thread_count, chunk_bytes, chunk_clients, has_static_lengths
        )

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        targets = self._threads.targets[: len(self._shards)]
        runners = {target: self._runner(stage, target) for target in dict.fromkeys(targets)}

        def run_shard(shard: list[Chunk], target: Target | None, stop: threading.Event) -> Partial:
            runner = runners[target]
            total: Partial = []
            for chunk in shard:
                if stop.is_set():
                    break
                try:
                    partial = runner.run(chunk, record.chunks if record else None)
                except ShapeError as error:
                    client = self._positions[chunk.clients].min()
                    raise ShapeError(f"At client {client}: {error}") from None
                if total:
                    total = runner.kernels.merge(Layout(), runner.shared, [total, partial])
                else:
                    total = partial
            return total

        if record:
            for shard, target in zip(self._shards, targets):
                clients = sum(len(chunk.clients) for chunk in shard)
                record.shards.append(ShardRecord(clients, target.device if target else None))
        return self._threads.run(run_shard, self._shards)

    def column(self, var: Var, xp: ModuleType) -> Column:
        pieces = [(chunk.clients, chunk.stored[var]) for shard in self._shards for chunk in shard]
        target = self._threads.target
        return feeds.join(pieces, target.device if target else None, xp)

    def _runner(self, stage: Stage, target: Target | None) -> ChunkRunner:
        grouping = self._threads.grouping
        largest = max(len(chunk.clients) for shard in self._shards for chunk in shard)
        if grouping.usual_cohort and all(len(shard) == 1 for shard in self._shards):
            usual = cohort.even_chunk(grouping.usual_cohort, len(self._threads.targets))
        else:  # The usual cohort says nothing about chunks that were cut to fit memory.
            usual = largest
            grouping = grouping._replace(usual_cohort=None)
        return ChunkRunner(
            stage=stage,
            kernels=self._plan.kernels(stage, target),
            target=target,
            grouping=grouping,
            values=self._values,
            shared=self._values.shared_inputs(stage, target),
            largest_chunk=max(largest, usual),
            usual_chunk=usual,
        )


@functools.cache
def _pool(size: int) -> futures.ThreadPoolExecutor:
    """The pool of this size that all contexts use. Its threads start on demand."""
    return futures.ThreadPoolExecutor(size, thread_name_prefix="tff-jax")


if hasattr(os, "register_at_fork"):  # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)
