"""Keeps programs, client data and held arrays on the workers from round to round."""

import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tff_jax_executor.workers.dask import tasks
from tff_jax_executor.workers.dask.connection import Connection, Future
from tff_jax_executor.workers.dask.wire import Parcel


class _Entry(NamedTuple):
    original: Future | None  # What the driver sent. `None` if the value can't be resident.
    copies: dict[str, Future]  # By worker.

    @property
    def is_lost(self) -> bool:
        return self.original is not None and self.original.status in ("cancelled", "error")


class Residents:
    """The values that stay on the workers. The driver sends each once, and workers pass it on.

    Every worker then holds it under a key of its own, because Dask drops the extra copies of a key
    a few seconds after their last use. A task gets only the value's name, and finds the copy where
    it runs. If the value were a dependency, another copy would follow each task that moves.

    Each value has an *owner*, an object in this process. When the owner is garbage collected, so
    are the futures, and Dask then frees the copies.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._entries = weakref.WeakKeyDictionary[Any, _Entry]()

    def name(self, owner: Any, content: Callable[[], Any], workers: Collection[str]) -> str | None:
        """Makes sure that the workers have `content()`, and returns the name that tasks find it by.

        If `content()` is `None`, nothing is sent and the name is `None`.
        """
        with self._lock:
            entry = self._entries.get(owner)
            if entry is None or entry.is_lost:
                value = content()
                original = self._connection.submit(tasks.hold, Parcel(value)) if value else None
                entry = _Entry(original, copies={})
                self._entries[owner] = entry
        self.spread(owner, workers)
        return entry.original.key if entry.original else None

    def spread(self, owner: Any, workers: Collection[str]) -> None:
        """Waits until every live worker has a copy. `workers` are those last known to be alive."""
        with self._lock:
            original, copies = self._entries[owner]
            if original is None:
                return
            while True:
                for gone in copies.keys() - workers:
                    del copies[gone]
                for worker in workers:
                    if worker not in copies or copies[worker].status == "cancelled":
                        copies[worker] = self._connection.copy(original, worker)
                    elif copies[worker].status == "error":
                        self._connection.results([copies.pop(worker)])  # It raises that error.
                pending = [copy for copy in copies.values() if copy.status != "finished"]
                if not pending:
                    return
                self._connection.wait_briefly(pending[0])
                workers = self._connection.threads()
