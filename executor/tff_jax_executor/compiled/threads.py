"""Runs shares on this machine: on threads, one for each core or device."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import jax
import numpy as np

from tff_jax_executor import devices
from tff_jax_executor.compiled import cohort, feeds, strategy
from tff_jax_executor.compiled.cohort import Chunk, Share
from tff_jax_executor.compiled.graph import Var
from tff_jax_executor.compiled.kernels import Layout, Partial
from tff_jax_executor.compiled.plans import Plan
from tff_jax_executor.compiled.report import StageRecord
from tff_jax_executor.compiled.stages import Stage
from tff_jax_executor.compiled.values import Values
from tff_jax_executor.devices import Device
from tff_jax_executor.values.columns import Column
from tff_jax_proto.dimensions import ShapeError

# Runs one share on a device. It should return early, with anything, once the event is set.
Task = Callable[[Share, Device | None, threading.Event], Partial]


class Threads:
    """The calling thread is the first. Under a trace it is the only one, with no device."""

    def __init__(self, each: Sequence[Device | None], group_size: int | None = None) -> None:
        self.devices, self.device, self.group_size = list(each), each[0], group_size

    @classmethod
    def filling(cls, given: Sequence[Device], group_size: int | None) -> "Threads":
        """A thread for each device, or for each core if the only device is the CPU."""
        is_cpu = len(given) == 1 and given[0].platform == "cpu"
        return cls([*given] * (devices.core_count() if is_cpu else 1), group_size)

    def divide(self, plan: Plan, values: Values) -> "LocalShares":
        return LocalShares(self, plan, values, np.arange(values.count))

    def run(self, task: Task, shares: Sequence[Share]) -> list[Partial]:
        """The result of each share, in order."""
        stop = threading.Event()

        def work(share: Share, device: Device) -> Partial:
            try:
                with jax.enable_x64(True):  # The setting is per thread.
                    return task(share, device, stop)
            except BaseException:
                stop.set()
                raise

        pool = _pool(len(self.devices))
        others = [pool.submit(work, *pair) for pair in zip(shares[1:], self.devices[1:])]
        try:
            mine = [task(share, self.device, stop) for share in shares[:1]]
            return mine + [future.result() for future in others]
        finally:
            stop.set()


class LocalShares:
    def __init__(self, threads: Threads, plan: Plan, values: Values, numbers: np.ndarray) -> None:
        """`numbers` are the clients' places in the whole cohort, for errors."""
        self._threads, self._plan, self._values, self._numbers = threads, plan, values, numbers
        inputs = {
            var: column
            for var, column in values.columns.items()
            if any(var in stage.per_client for stage in plan.stages)
        }
        size, static = strategy.chunk_bytes(threads.device), threads.device is None
        self._shares = cohort.divide(
            inputs, values.count, len(threads.devices), size, static=static
        )
        self._largest = max((len(c.clients) for share in self._shares for c in share), default=0)

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        shared = {}
        for device in dict.fromkeys(self._threads.devices[: len(self._shares)]):
            inputs = self._values.shared_inputs(stage, device)
            shared[device] = inputs if device is None else jax.device_put(inputs, device)

        def run_share(share: Share, device: Device | None, stop: threading.Event) -> Partial:
            merge = self._plan.kernels(stage, device).merge
            total: Partial = []
            for chunk in share:
                if stop.is_set():
                    break
                partial = self._run_chunk(stage, chunk, shared[device], device, record)
                total = merge(Layout(), shared[device], [total, partial]) if total else partial
            return total

        if record:
            sizes = [sum(len(chunk.clients) for chunk in share) for share in self._shares]
            record.shares = list(zip(sizes, self._threads.devices))
        return self._threads.run(run_share, self._shares)

    def _run_chunk(
        self,
        stage: Stage,
        chunk: Chunk,
        shared: Sequence[Any],
        device: Device | None,
        record: StageRecord | None,
    ) -> Partial:
        start, clients, values = time.perf_counter(), chunk.clients, self._values
        inputs = [chunk.stored.get(v) or values.columns[v].take(clients) for v in stage.per_client]
        max_length, group_size = values.max_length(stage, clients), self._threads.group_size
        if device is None:
            layout = Layout(max_length, len(clients))
        else:
            layout = strategy.choose(stage, inputs, self._largest, max_length, device, group_size)
        fed = [
            feeds.feed(column, chunk.kinds.get(var, (0,)), layout.capacity, device)
            for var, column in zip(stage.per_client, inputs)
        ]
        packed = time.perf_counter()
        try:
            run = self._plan.kernels(stage, device).run
            outputs, partial, group = run(layout, shared, fed, np.int32(len(clients)))
        except ShapeError as error:
            raise ShapeError(f"At client {self._numbers[clients].min()}: {error}") from None
        if device is not None:
            group.block_until_ready()  # Or every chunk's data would be staged at once.
        for var, part in zip(stage.outputs, outputs):
            stride = len(part[0]) // layout.capacity if part else 0
            chunk.stored[var] = feeds.output_column(
                var.type_signature, part, len(clients), stride, values.lengths(var, clients)
            )
        if record:
            record.chunks.append((int(group), packed - start, time.perf_counter() - packed))
        return partial

    def column(self, var: Var, xp: Any) -> Column:
        pieces = [(chunk.clients, chunk.stored[var]) for share in self._shares for chunk in share]
        return feeds.join(pieces, self._threads.device, xp)


@functools.cache
def _pool(workers: int) -> futures.ThreadPoolExecutor:
    """Threads start on demand, and all contexts share them."""
    return futures.ThreadPoolExecutor(workers, thread_name_prefix="tff-jax")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
