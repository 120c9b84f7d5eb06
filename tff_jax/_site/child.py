"""The process that has a site's data, and runs the programs. It is given no key."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from tff_jax._site import leaving
from tff_jax._site.files import SiteFiles
from tff_jax._site.process import MAX_PROGRAMS, Pipe
from tff_jax._site.shelf import Changed, ClientStateStore
from tff_jax._site.sources import Source
from tff_jax._support.checks import printable
from tff_jax_executor import api
from tff_jax_proto.schemas import sites_pb2
from tff_jax_proto.schemas.sites_pb2 import Message, Outcome
from tff_jax_proto.sites import rings, wire
from tff_jax_proto.sites.circles import Circle, Rules

_FAILED = "It failed on its data. Only its operator is told why, since that may quote the data."


class Worker:
    def __init__(self, files: SiteFiles, runs: Path) -> None:
        self._files = files
        self._runs = runs
        self._programs: dict[str, tuple[api.SiteJob, list[Source]]] = {}
        self._held: dict[str, np.ndarray] = {}

    def answer(self, pipe: wire.Channel) -> None:
        message = wire.receive(pipe, "welcome", "offer", "compute")
        arrays = wire.arrays(pipe, message, api.SiteJob.empty)
        try:
            if wire.kind(message) == "offer":
                wire.send(pipe, Message(disclosure=self._offer(message.offer, arrays)))
            elif wire.kind(message) == "compute":
                outcome, values = self._compute(message.compute, arrays)
                wire.send(pipe, Message(outcome=outcome), values)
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
            sources = [Source(json.loads(about)) for about in terms.sources]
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

    def _compute(
        self, request: sites_pb2.Compute, arrays: list[np.ndarray]
    ) -> tuple[Outcome, list[np.ndarray]]:
        """It refuses, by name, only before it has looked at a row.

        Whether anything fails after that depends on the data, so the site then goes on with zeros,
        and the server learns only how many sites did.
        """
        job, sources = self._programs[request.digest]
        sent, broadcast = job.received(request, arrays, self._held)
        rules = Rules(request.rules.people, request.rules.sites)
        circle = Circle(request.circle.secret, request.circle.sites, request.circle.place, rules)
        shelf = ClientStateStore(self._runs, request.run)
        is_first = request.step == 0
        memory = shelf.memory(request.memory) if request.memory and is_first else []
        outputs = job.outputs(request.step)
        is_reread = bool(is_first and sources) and self._files.refresh()
        for source in sources if self._files.holdings else ():
            source.check(self._files.current(), circle)
        try:
            own = self._own_inputs(request, memory, shelf, circle)
            values, kept = job.compute(request.step, sent, own)
            if kept:
                shelf.keep(request.next_memory, kept)
            readers = [source.readership(self._files.current(), circle) for source in sources]
            readership = leaving.narrowest(readers)
            values = leaving.prepared(outputs, values, readership, circle)
        except Exception as error:
            is_plain = any(output.item.way not in rings.MASKED for output in outputs)
            if is_plain or (isinstance(error, wire.Refusal) and not (sources or request.run)):
                raise
            if job.terms.keeps:  # Or asking for this memory would show which site has failed.
                with contextlib.suppress(OSError, wire.Refusal):
                    shelf.keep(request.next_memory, [])
            outcome = Outcome(broadcast=broadcast, failure=_failure(error), detail=_detail(error))
            return outcome, [np.zeros(*output.form(rules)) for output in outputs]
        detail = "The data has changed, and was read again." if is_reread else ""
        return Outcome(broadcast=broadcast, people=readership.people, detail=detail), values

    def _own_inputs(
        self,
        request: sites_pb2.Compute,
        memory: list[np.ndarray],
        shelf: ClientStateStore,
        circle: Circle,
    ) -> Callable[[sites_pb2.Input], api.Column | None]:
        """Finds each input that the site has itself. Only a call's first step takes any."""
        _, sources = self._programs[request.digest]
        columns = [
            source.columns(self._files.current(), json.loads(details), shelf, circle)
            for source, details in zip(sources, request.details)
            if request.step == 0
        ]

        def own(given: sites_pb2.Input) -> api.Column | None:
            if given.HasField("source"):
                return columns[given.source][given.column]
            return Source.tensor(memory[given.column]) if memory else None

        return own


def _refusal(error: Exception) -> Message:
    if isinstance(error, wire.Refusal):
        return Message(refusal=sites_pb2.Refusal(reason=printable(error)[:2000]))
    return Message(refusal=sites_pb2.Refusal(reason=_FAILED, detail=_detail(error)))


def _detail(error: Exception) -> str:
    is_ours = isinstance(error, ValueError | OverflowError | OSError | ImportError)
    return printable(error if is_ours else repr(error))[:2000]


def _failure(error: Exception) -> Outcome.Failure:
    if isinstance(error, Changed):
        return Outcome.CHANGED
    return Outcome.RANGE if isinstance(error, OverflowError) else Outcome.DATA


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
            own = SiteFiles(**files)
        except Exception as error:
            return wire.send(pipe, _refusal(error))
        wire.send(pipe, Message(disclosure=sites_pb2.Disclosure(inputs=own.summary())))
        worker = Worker(own, Path(runs))
        while True:
            worker.answer(pipe)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    warnings.showwarning = _show  # type: ignore[assignment]
    serve(Pipe(Connection(int(sys.argv[1]))), **json.loads(sys.argv[2]))
