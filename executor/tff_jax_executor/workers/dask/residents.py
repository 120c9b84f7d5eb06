"""Keeps programs and client data on the workers from round to round."""

import threading
import weakref
from collections.abc import Callable, Container
from typing import Any

from tff_jax_executor.workers.dask import tasks
from tff_jax_executor.workers.dask.connection import Connection, Future
from tff_jax_executor.workers.dask.wire import Parcel


class Residents:
    """The driver sends each thing once, and workers pass it among themselves.

    Every worker then holds it under a key of its own, because Dask drops the extra copies of a key
    a few seconds after their last use.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        # For each owner, the future that was sent and each worker's own.
        self._held: weakref.WeakKeyDictionary[Any, tuple[Future, dict[str, Future]]]
        self._held = weakref.WeakKeyDictionary()

    def at(
        self, worker: str, owner: Any, content: Callable[[], Any], alive: Container[str]
    ) -> Future | None:
        """`content()` at `worker`, for as long as `owner` lives here. `None` stays `None`."""
        submit = self._connection.submit
        with self._lock:
            sent, copies = self._held.get(owner, (None, {}))
            if owner not in self._held or (sent and sent.status in ("cancelled", "error")):
                made = content()
                sent, copies = self._held[owner] = made and submit(tasks.hold, Parcel(made)), {}
            if sent and (worker not in copies or copies[worker].status in ("cancelled", "error")):
                for gone in [address for address in copies if address not in alive]:
                    del copies[gone]
                copies[worker] = submit(tasks.hold, sent, near=worker)
            return sent and copies[worker]
