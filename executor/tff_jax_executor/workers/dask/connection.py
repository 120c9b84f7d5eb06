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
from typing import Any

import dask
import distributed
from distributed.scheduler import heartbeat_interval

from tff_jax_executor.workers.dask import tasks

Future = Any
Supply = Callable[[Collection[str]], None]

_POLL_SECONDS, _PAUSE_SECONDS = 0.5, 2.5
_LEAST_BEATS = 6  # That a worker must miss to count as frozen, however short the timeout.
_LOST = OSError, concurrent.futures.CancelledError, distributed.client.ClosedClientError
_RESUME = "A training run resumes from its checkpoint once the cluster is back."


class Connection:
    def __init__(self, client: distributed.Client, timeout: float) -> None:
        self._client, self._timeout = client, timeout
        self._address = getattr(client.scheduler, "address", "?")
        self._checked: set[str] = set()
        self._polled = self._awake = time.monotonic()
        self._heartbeats: dict[str, tuple[float, float]] = {}  # Each worker's last, and when seen.

    @contextlib.contextmanager
    def _reaching_scheduler(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise OSError(f"the client is {self._client.status}")
            yield
        except _LOST as error:
            raise ConnectionError(
                f"Lost the Dask scheduler at {self._address} ({str(error) or 'no answer'}). "
                f"{_RESUME}"
            ) from error

    def threads(self) -> dict[str, int]:
        """The live workers' addresses, with their numbers of threads. Waits for there to be one."""
        deadline = time.monotonic() + self._timeout
        while True:
            with self._reaching_scheduler():
                cores = self._client.scheduler.ncores
                found = self._client.sync(cores, callback_timeout=self._timeout)
            if found:
                self._check_versions([worker for worker in found if worker not in self._checked])
                return dict(sorted(found.items()))
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"The Dask cluster at {self._address} has had no workers for "
                    f"{self._timeout:g} seconds. Start some, or allow a longer timeout. {_RESUME}"
                )
            time.sleep(_POLL_SECONDS / 5)

    def _drop_frozen(self) -> None:
        """Dask would wait five minutes for a silent worker, and hold its shares that long."""
        scheduler, now = self._client.scheduler, time.monotonic()
        # After a pause, which the scheduler may have shared, workers get a moment to be heard.
        if now - self._polled > _PAUSE_SECONDS:
            self._awake = now
        self._polled = now
        with self._reaching_scheduler():
            found = self._client.sync(
                scheduler.identity, n_workers=-1, callback_timeout=self._timeout
            )
            workers = found["workers"]
            interval = heartbeat_interval(len(workers))
            patience = max(self._timeout, _LEAST_BEATS * interval)
            for worker, about in workers.items():
                beat, since = self._heartbeats.get(worker, (None, now))
                if beat != about["last_seen"]:
                    self._heartbeats[worker] = about["last_seen"], now
                elif now - since > patience and now - self._awake > 2 * interval:
                    why = {"address": worker, "stimulus_id": f"tff-jax-silent-{time.time()}"}
                    self._client.sync(scheduler.unregister, **why, callback_timeout=self._timeout)

    def _ask(self, workers: list[str], function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Each worker's answer or exception. One that is gone or frozen is left out."""
        try:
            self._drop_frozen()  # So that this wait counts towards its time.
            answers = self._client.run(
                function, *args, workers=workers, on_error="return", callback_timeout=self._timeout
            )
        except OSError:
            return {}
        return {worker: x for worker, x in answers.items() if not isinstance(x, OSError)}

    def _check_versions(self, workers: list[str]) -> None:
        """Uses only the standard library there, since a worker may lack this package."""
        if workers:
            self._checked.update(workers)  # One that gives no answer is checked by its tasks.
            answers = {"Python": self._ask(workers, platform.python_version)}
            for name in tasks.PACKAGES if answers["Python"] else ():
                answers[name] = self._ask(workers, metadata.version, name)
            for worker in set.intersection(*map(set, answers.values())):
                self._checked.discard(worker)
                theirs = {name: each[worker] for name, each in answers.items()}
                tasks.require_compatible(worker, theirs, tasks.versions())
                self._checked.add(worker)

    def all_can_read(self, path: Path, workers: list[str]) -> bool:
        answers = self._ask(workers, os.access, str(path), os.R_OK)
        return bool(answers) and all(answer is True for answer in answers.values())

    def submit(self, function: Callable[..., Any], *args: Any, near: str | None = None) -> Future:
        """`near` is only a preference: the task moves if that worker dies or falls behind."""
        key = f"tff_jax_{function.__name__}-{uuid.uuid4().hex}"
        place = {"workers": [near], "allow_other_workers": True} if near else {}
        return self._submit(function, *args, key=key, **place)

    def copy(self, held: Future, worker: str) -> Future:
        """What `tasks.hold` holds, under the key at which `worker` will look for it."""
        return self._submit(tasks.hold, held, key=tasks.own_key(held.key, worker), workers=[worker])

    def _submit(self, function: Callable[..., Any], *args: Any, **options: Any) -> Future:
        quiet = dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"})
        with quiet, self._reaching_scheduler():
            return self._client.submit(function, *args, **options)

    def is_done(self, future: Future) -> bool:
        """Waits a moment for it."""
        with self._reaching_scheduler(), contextlib.suppress(TimeoutError):
            with self._client.as_current():
                distributed.wait([future], _POLL_SECONDS)
            return True
        self._drop_frozen()
        return False

    def results(self, futures: Sequence[Future], supply: Supply | None = None) -> list[Any]:
        """If a task finds no copy of what it needs, `supply` gets the workers and it runs again."""
        return [self._result(future, supply) for future in futures]

    async def _fetch(self, future: Future) -> Any:
        return await self._client.gather(future, asynchronous=True)

    def _result(self, future: Future, supply: Supply | None) -> Any:
        while True:
            if not self.is_done(future):
                self.threads()
            elif future.status != "error":
                # Fetching waits too, if the worker that has the result dies just now.
                with self._reaching_scheduler(), contextlib.suppress(TimeoutError, tasks.Absent):
                    return self._client.sync(self._fetch, future, callback_timeout=self._timeout)
                self._drop_frozen()
                self.threads()
            elif supply and isinstance(future.exception(), tasks.Absent):
                supply(self.threads())
                with self._reaching_scheduler():
                    self._client.retry([future])
            else:
                break
        error = future.exception()
        if isinstance(error, distributed.KilledWorker):
            raise RuntimeError(
                f"Several workers died while running one share, last {error.last_worker.address}. "
                f"They may be short of memory; their logs will tell. {_RESUME}"
            ) from error
        raise error.with_traceback(future.traceback())
