"""Keeps programs, client data and held arrays on the workers from round to round."""

import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

from tff_jax_executor.workers.dask import tasks
from tff_jax_executor.workers.dask.connection import Connection, Future
from tff_jax_executor.workers.dask.wire import Parcel


class Residents:
    """The driver sends each thing once, and workers pass it among themselves.

    Every worker then holds it under a key of its own, because Dask drops the extra copies of a key
    a few seconds after their last use. A task gets only its name and finds the copy where it runs;
    as a dependency, another copy would follow a task that moves.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        # For each owner, the future that was sent and each worker's own.
        self._held: weakref.WeakKeyDictionary[Any, tuple[Future, dict[str, Future]]]
        self._held = weakref.WeakKeyDictionary()

    def name(self, owner: Any, content: Callable[[], Any], workers: Collection[str]) -> str | None:
        """Puts `content()` at `workers` for as long as `owner` lives here, unless it is `None`."""
        with self._lock:
            sent, _ = self._held.get(owner, (None, {}))
            if owner not in self._held or (sent and sent.status in ("cancelled", "error")):
                made = content()
                sent = made and self._connection.submit(tasks.hold, Parcel(made))
                self._held[owner] = sent, {}
        self.spread(owner, workers)
        return sent and sent.key

    def spread(self, owner: Any, workers: Collection[str]) -> None:
        """Waits until every live worker has a copy. `workers` are those last known."""
        with self._lock:
            sent, copies = self._held[owner]
            while sent:
                for gone in copies.keys() - workers:
                    del copies[gone]
                for worker in workers:
                    if worker not in copies or copies[worker].status == "cancelled":
                        copies[worker] = self._connection.copy(sent, worker)
                    elif copies[worker].status == "error":
                        self._connection.results([copies.pop(worker)])  # Raises that error.
                coming = [copy for copy in copies.values() if copy.status != "finished"]
                if not coming:
                    return
                self._connection.is_done(coming[0])
                workers = self._connection.threads()
