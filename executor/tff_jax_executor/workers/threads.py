"""Runs shares on this machine: on threads, one for each core or device."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from types import ModuleType

import jax
import numpy as np

from tff_jax_executor.kernels import cohort, feeds, strategy
from tff_jax_executor.kernels.cohort import Share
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
from tff_jax_executor.workers.report import StageRecord
from tff_jax_proto.dimensions import ShapeError

# Runs one share on a target. It should return early, with anything, once the event is set.
Task = Callable[[Share, Target | None, threading.Event], Partial]


class Threads:
    """The calling thread is the first. Under a trace it is the only one, with no target."""

    are_sites = False

    def __init__(self, each: Sequence[Target | None], grouping: Grouping | None = None) -> None:
        self.targets, self.target, self.grouping = list(each), each[0], grouping or Grouping()

    @classmethod
    def filling(cls, given: Sequence[Target], grouping: Grouping) -> "Threads":
        """A thread for each device, or for each core if the only device is the CPU."""
        is_cpu = len(given) == 1 and given[0].is_cpu
        return cls([*given] * (devices.core_count() if is_cpu else 1), grouping)

    def divide(self, plan: Plan, values: Values) -> "LocalShares":
        return LocalShares(self, plan, values, np.arange(values.count))

    def run(self, task: Task, shares: Sequence[Share]) -> list[Partial]:
        """The result of each share, in order."""
        stop = threading.Event()

        def work(share: Share, target: Target | None) -> Partial:
            try:
                with jax.enable_x64(True):  # The setting is per thread.
                    return task(share, target, stop)
            except BaseException:
                stop.set()
                raise

        pool = _pool(len(self.targets))
        others = [pool.submit(work, *pair) for pair in zip(shares[1:], self.targets[1:])]
        try:
            mine = [task(share, self.target, stop) for share in shares[:1]]
            return mine + [future.result() for future in others]
        finally:
            stop.set()


class LocalShares:
    def __init__(self, threads: Threads, plan: Plan, values: Values, numbers: np.ndarray) -> None:
        """`numbers` are the clients' places in the whole cohort, for errors."""
        self._threads, self._plan, self._values, self._numbers = threads, plan, values, numbers
        read = {var for stage in plan.stages for var in stage.per_client}
        inputs = {var: column for var, column in values.columns.items() if var in read}
        target, workers, most = threads.target, len(threads.targets), cohort.MAX_CLIENTS
        if strategy.vectorizes(target, threads.grouping) and values.count > most:
            most = cohort.even_chunk(values.count, workers)  # A short one would be mostly padding.
        room, static = strategy.chunk_bytes(target), target is None
        self._shares = cohort.divide(inputs, values.count, workers, room, most, static)

    def _runner(self, stage: Stage, target: Target | None) -> ChunkRunner:
        grouping, workers = self._threads.grouping, len(self._threads.targets)
        largest = usual = max(len(chunk.clients) for share in self._shares for chunk in share)
        if grouping.usual_cohort and all(len(share) == 1 for share in self._shares):
            usual = cohort.even_chunk(grouping.usual_cohort, workers)
        else:
            grouping = grouping._replace(usual_cohort=None)
        kernels, values = self._plan.kernels(stage, target), self._values
        shared = values.shared_inputs(stage, target)
        largest = max(largest, usual)
        return ChunkRunner(stage, kernels, target, grouping, values, shared, largest, usual)

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        targets = self._threads.targets[: len(self._shares)]
        runners = {target: self._runner(stage, target) for target in dict.fromkeys(targets)}

        def run_share(share: Share, target: Target | None, stop: threading.Event) -> Partial:
            runner = runners[target]
            total: Partial = []
            for chunk in share:
                if stop.is_set():
                    break
                try:
                    partial = runner.run(chunk, record.chunks if record else None)
                except ShapeError as error:
                    client = self._numbers[chunk.clients].min()
                    raise ShapeError(f"At client {client}: {error}") from None
                merge = runner.kernels.merge
                total = merge(Layout(), runner.shared, [total, partial]) if total else partial
            return total

        if record:
            sizes = [sum(len(chunk.clients) for chunk in share) for share in self._shares]
            record.shares = [(n, target and target.device) for n, target in zip(sizes, targets)]
        return self._threads.run(run_share, self._shares)

    def column(self, var: Var, xp: ModuleType) -> Column:
        pieces = [(chunk.clients, chunk.stored[var]) for share in self._shares for chunk in share]
        target = self._threads.target
        return feeds.join(pieces, target and target.device, xp)


@functools.cache
def _pool(workers: int) -> futures.ThreadPoolExecutor:
    """Threads start on demand, and all contexts share them."""
    return futures.ThreadPoolExecutor(workers, thread_name_prefix="tff-jax")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
