"""The process that has a site's data, and runs the programs. It is given no key."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from tff_jax._site.holdings import Holdings
from tff_jax._site.process import MAX_PROGRAMS, Pipe
from tff_jax._site.shelf import Shelf
from tff_jax._site.sources import Source
from tff_jax._support.checks import printable
from tff_jax_executor import api
from tff_jax_proto.schemas import sites_pb2
from tff_jax_proto.schemas.sites_pb2 import Message
from tff_jax_proto.sites import wire

_FAILED = "It failed on its data. Only its operator is told why, since that may quote the data."


class Worker:
    def __init__(self, holdings: Holdings, runs: Path) -> None:
        self._holdings, self._runs = holdings, runs
        self._programs: dict[str, tuple[api.SiteJob, list[Source]]] = {}
        self._held: dict[str, np.ndarray] = {}

    def answer(self, pipe: wire.Channel) -> None:
        message = wire.receive(pipe, "welcome", "offer", "compute")
        arrays = wire.arrays(pipe, message, api.SiteJob.empty)
        try:
            if wire.kind(message) == "offer":
                wire.send(pipe, Message(disclosure=self._offer(message.offer, arrays)))
            elif wire.kind(message) == "compute":
                wire.send(pipe, Message(values=wire.EMPTY), self._compute(message.compute, arrays))
            else:
                self._held.clear()
                wire.send(pipe, Message(done=wire.EMPTY))
        except wire.Broken:
            raise
        except Exception as error:
            wire.send(pipe, _refusal(error))

    def _offer(self, digest: str, arrays: list[np.ndarray]) -> sites_pb2.Disclosure:
        try:
            terms = sites_pb2.Terms.FromString(arrays[0].tobytes())
            sources = [Source(json.loads(about), self._holdings) for about in terms.sources]
            job = api.SiteJob(terms, arrays[1].tobytes())
            disclosure = job.disclosure([source.described() for source in sources])
        except wire.Refusal:
            raise
        except Exception as error:  # No data has been read, so the server may know.
            raise wire.Refusal(f"The program or its terms are malformed: {error!r}") from None
        if disclosure.ByteSize() > wire.MAX_FRAME_BYTES - 100:
            raise wire.Refusal("The program has too many values to show. Join small tensors.")
        self._programs[digest] = job, sources
        if len(self._programs) > MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return disclosure

    def _compute(self, request: sites_pb2.Compute, arrays: list[np.ndarray]) -> list[np.ndarray]:
        (job, sources), shelf = self._programs[request.digest], Shelf(self._runs, request.run)
        columns, memory = [], []
        if request.step == 0:
            columns = [
                x.columns(json.loads(own), shelf) for x, own in zip(sources, request.details)
            ]
            memory = shelf.memory(request.memory) if request.memory else []

        def own(given: sites_pb2.Input) -> api.Column | None:
            if given.HasField("source"):
                return columns[given.source][given.column]
            return Source.tensor(memory[given.column]) if memory else None

        leaving, kept = job.compute(request, arrays, self._held, own)
        if kept:
            shelf.keep(request.next_memory, kept)
        return leaving


def _refusal(error: Exception) -> Message:
    if isinstance(error, wire.Refusal):
        return Message(refusal=sites_pb2.Refusal(reason=printable(error)[:2000]))
    is_ours = isinstance(error, ValueError | OSError | ImportError)
    detail = printable(error if is_ours else repr(error))[:2000]
    return Message(refusal=sites_pb2.Refusal(reason=_FAILED, detail=detail))


def _end_with(parent: int) -> None:
    """A program that never ends would not notice that the pipe is closed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    signal.raise_signal(signal.SIGKILL)


def _show(message: object, *_: Any) -> None:
    print(f"Warning: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def serve(pipe: wire.Channel, runs: str, **files: Any) -> None:
    with contextlib.suppress(wire.Broken):
        try:
            holdings = Holdings(**files)
        except Exception as error:
            return wire.send(pipe, _refusal(error))
        wire.send(pipe, Message(disclosure=sites_pb2.Disclosure(inputs=holdings.summary())))
        worker = Worker(holdings, Path(runs))
        while True:
            worker.answer(pipe)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    warnings.showwarning = _show  # type: ignore[assignment]
    serve(Pipe(Connection(int(sys.argv[1]))), **json.loads(sys.argv[2]))
