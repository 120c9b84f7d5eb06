"""Talks to a Dask scheduler, and turns every way of losing it into a clear error in good time."""

import concurrent.futures
import contextlib
import os
import platform
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import dask
import distributed
from distributed.scheduler import heartbeat_interval

from tff_jax_executor.workers.dask import tasks

Future = Any  # Dask's, which has no type annotations.
# Given the live workers' addresses, makes sure that each has a copy of what a task needs.
Supply = Callable[[Collection[str]], None]

_POLL_SECONDS = 0.5
_PAUSE_SECONDS = 2.5  # A longer gap between two polls counts as a pause of this process.
_MISSED_HEARTBEATS = 6  # The fewest by which a worker counts as frozen, however short the timeout.
_LOST = OSError, concurrent.futures.CancelledError, distributed.client.ClosedClientError
_RESUME = "A training run resumes from its checkpoint once the cluster is back."


class _Heartbeat(NamedTuple):
    """A worker's latest sign of life."""

    stamp: float  # By the scheduler's clock.
    noticed_at: float  # By this process's clock.


class Connection:
    """A Dask client that waits at most `timeout` seconds for a scheduler or for any worker."""

    def __init__(self, client: distributed.Client, timeout: float) -> None:
        self._client = client
        self.timeout = timeout
        self._address = getattr(client.scheduler, "address", "?")
        self._checked: set[str] = set()  # The workers whose versions need no more checking.
        self._heartbeats: dict[str, _Heartbeat] = {}
        self._polled_at = time.monotonic()
        self._awake_since = self._polled_at

    def threads(self) -> dict[str, int]:
        """The live workers' addresses, with their numbers of threads. Waits for there to be one."""
        deadline = time.monotonic() + self.timeout
        while True:
            with self._reaching_scheduler():
                threads = self._call(self._client.scheduler.ncores)
            if threads:
                self._check_versions([worker for worker in threads if worker not in self._checked])
                return dict(sorted(threads.items()))
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"The Dask cluster at {self._address} has had no workers for "
                    f"{self.timeout:g} seconds. Start some, or allow a longer timeout. {_RESUME}"
                )
            time.sleep(_POLL_SECONDS / 5)

    def all_can_read(self, path: Path, workers: list[str]) -> bool:
        """Whether the file is on a file system that all these workers see."""
        answers = self._ask(workers, os.access, str(path), os.R_OK)
        return bool(answers) and all(answer is True for answer in answers.values())

    def submit(self, function: Callable[..., Any], *args: Any, near: str | None = None) -> Future:
        """Starts a task. It runs on the worker `near`, unless that one dies or falls behind."""
        key = f"tff_jax_{function.__name__}-{uuid.uuid4().hex}"
        place = {"workers": [near], "allow_other_workers": True} if near else {}
        return self._submit(function, *args, key=key, **place)

    def copy(self, original: Future, worker: str) -> Future:
        """Copies a resident value to `worker`, under the key at which its tasks will look."""
        key = tasks.key_of_copy(original.key, worker)
        return self._submit(tasks.hold, original, key=key, workers=[worker])

    def wait_briefly(self, future: Future) -> bool:
        """Waits a moment for a task, and returns whether it is done."""
        with self._reaching_scheduler(), contextlib.suppress(TimeoutError):
            with self._client.as_current():
                distributed.wait([future], _POLL_SECONDS)
            return True
        self._drop_frozen()
        return False

    def results(self, futures: Sequence[Future], supply: Supply | None = None) -> list[Any]:
        """Waits for the tasks, and returns their results or raises the first error.

        If a task finds no copy of a resident value, it calls `supply` and runs the task again.
        """
        return [self._result(future, supply) for future in futures]

    def _result(self, future: Future, supply: Supply | None) -> Any:
        while True:
            if not self.wait_briefly(future):
                self.threads()  # It raises an error if no worker is left to finish the task.
            elif future.status != "error":
                # Fetching can time out too, if the worker that has the result dies just now.
                with self._reaching_scheduler(), contextlib.suppress(TimeoutError, tasks.Absent):
                    return self._call(self._fetch, future)
                self._drop_frozen()
                self.threads()
            elif supply and isinstance(future.exception(), tasks.Absent):
                supply(self.threads())
                with self._reaching_scheduler():
                    self._client.retry([future])
            else:
                _raise_error_of(future)

    async def _fetch(self, future: Future) -> Any:
        return await self._client.gather(future, asynchronous=True)

    def _submit(self, function: Callable[..., Any], *args: Any, **options: Any) -> Future:
        # Large arguments are sent on purpose; `tasks.hold` says why.
        quiet = dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
        with quiet, self._reaching_scheduler():
            return self._client.submit(function, *args, **options)

    def _call(self, coroutine: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Runs one of Dask's coroutines to its end, or raises `TimeoutError`."""
        return self._client.sync(coroutine, *args, **options, callback_timeout=self.timeout)

    @contextlib.contextmanager
    def _reaching_scheduler(self) -> Iterator[None]:
        """Turns each way of losing the scheduler into one `ConnectionError`."""
        try:
            if self._client.status != "running":
                raise OSError(f"the client is {self._client.status}")
            yield
        except _LOST as error:
            raise ConnectionError(
                f"Lost the Dask scheduler at {self._address} ({str(error) or 'no answer'}). "
                f"{_RESUME}"
            ) from error

    def _drop_frozen(self) -> None:
        """Removes from the cluster each worker that has been silent for too long.

        Dask by itself would wait five minutes for such a worker, and hold up its shards as long.
        """
        scheduler = self._client.scheduler
        now = time.monotonic()
        # After a pause, which the scheduler may have had too, workers get a moment to be heard.
        if now - self._polled_at > _PAUSE_SECONDS:
            self._awake_since = now
        self._polled_at = now

        with self._reaching_scheduler():
            workers = self._call(scheduler.identity, n_workers=-1)["workers"]
            interval = heartbeat_interval(len(workers))
            patience = max(self.timeout, _MISSED_HEARTBEATS * interval)
            has_listened = now - self._awake_since > 2 * interval
            for worker, about in workers.items():
                last = self._heartbeats.get(worker)
                if last is None or last.stamp != about["last_seen"]:
                    self._heartbeats[worker] = _Heartbeat(about["last_seen"], now)
                elif has_listened and now - last.noticed_at > patience:
                    reason = f"tff-jax-silent-{time.time()}"
                    self._call(scheduler.unregister, address=worker, stimulus_id=reason)

    def _ask(self, workers: list[str], function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Calls `function` on each worker, and returns their answers or exceptions by address.

        A worker that is gone or frozen is left out.
        """
        try:
            self._drop_frozen()  # So that the wait below counts towards a frozen worker's time.
            answers = self._client.run(
                function, *args, workers=workers, on_error="return", callback_timeout=self.timeout
            )
        except OSError:
            return {}
        return {worker: x for worker, x in answers.items() if not isinstance(x, OSError)}

    def _check_versions(self, workers: list[str]) -> None:
        """Raises an error if a worker has other versions than this process.

        It runs only the standard library there, since the worker may lack this package.
        """
        if not workers:
            return
        self._checked.update(workers)  # One that gives no answer is checked by its own tasks.
        answers = {"Python": self._ask(workers, platform.python_version)}
        if not answers["Python"]:
            return
        for package in tasks.PACKAGES:
            answers[package] = self._ask(workers, metadata.version, package)
        for worker in workers:
            if all(worker in by_worker for by_worker in answers.values()):
                theirs = {name: by_worker[worker] for name, by_worker in answers.items()}
                self._checked.discard(worker)  # If it fails, the next call must fail too.
                tasks.require_compatible(worker, theirs, tasks.versions())
                self._checked.add(worker)


def _raise_error_of(future: Future) -> NoReturn:
    error = future.exception()
    if isinstance(error, distributed.KilledWorker):
        raise RuntimeError(
            f"Several workers died while running one shard, last {error.last_worker.address}. "
            f"They may be short of memory; their logs will tell. {_RESUME}"
        ) from error
    raise error.with_traceback(future.traceback())
