"""Runs the shares of a client stage side by side: on threads, one for each core or device."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

import jax

from tff_jax_executor import devices
from tff_jax_executor.devices import Device

Share = TypeVar("Share")
Result = TypeVar("Result")

# Runs one share on a device. It should return early, with anything, once the event is set.
Task = Callable[[Share, Device | None, threading.Event], Result]


class Workers:
    """The calling thread is the first worker. Under a trace it is the only one, with no device."""

    def __init__(self, given: Sequence[Device] | None) -> None:
        self.devices: list[Device | None] = [None] if given is None else list(given)
        if given is not None and len(given) == 1 and given[0].platform == "cpu":
            self.devices *= devices.core_count()

    def run(self, task: Task[Share, Result], shares: Sequence[Share]) -> list[Result]:
        """The result of each share, in order."""
        stop = threading.Event()

        def work(share: Share, device: Device) -> Result:
            try:
                with jax.enable_x64(True):  # The setting is per thread.
                    return task(share, device, stop)
            except BaseException:
                stop.set()
                raise

        pool = _pool(len(self.devices))
        others = [pool.submit(work, *pair) for pair in zip(shares[1:], self.devices[1:])]
        try:
            mine = [task(share, self.devices[0], stop) for share in shares[:1]]
            return mine + [future.result() for future in others]
        finally:
            stop.set()


@functools.cache
def _pool(workers: int) -> futures.ThreadPoolExecutor:
    """Threads start on demand, and all contexts share them."""
    return futures.ThreadPoolExecutor(workers, thread_name_prefix="tff-jax")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
