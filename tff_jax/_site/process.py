"""Starts a site's child process, and has the pipe over which the two exchange messages."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tff_jax_proto.schemas.sites_pb2 import Disclosure
from tff_jax_proto.sites import wire

_Program = TypeVar("_Program")

_MAX_PROGRAMS = 32
# The variables that the child inherits. Any other may hold the operator's credentials.
_INHERITED = re.compile(
    "PATH|HOME|LANG|TMPDIR|LD_LIBRARY_PATH|XDG_CACHE_HOME|PYTHON.*"
    "|(LC|JAX|XLA|TFF_JAX|CUDA|NVIDIA|OMP|OPENBLAS|MALLOC)_.*"
)
_POLL_SECONDS = 0.1


class ProcessEnded(wire.Broken):
    """The process at the other end of a pipe has ended."""


class Pipe:
    """A `wire.Channel` to the other process. Only bytes go through it, so nothing is unpickled.

    Attributes:
        cancelled: Once it is set, `receive` stops waiting. The daemon has it set when the server's
            connection closes, so that a program that never ends can't keep the site.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.cancelled = threading.Event()

    def send(self, frame: bytes) -> None:
        try:
            self._connection.send_bytes(frame)
        except OSError:
            raise ProcessEnded from None

    def receive(self) -> bytes:
        try:
            while not self._connection.poll(_POLL_SECONDS):
                if self.cancelled.is_set():
                    raise wire.Broken("closed the connection")
            return self._connection.recv_bytes(wire.MAX_FRAME_BYTES)
        except wire.Broken:  # It is an `OSError` too.
            raise
        except (OSError, EOFError):
            raise ProcessEnded from None


class Child(Pipe):
    """A running child, as its parent sees it. `settings` are the arguments of `worker.serve`.

    Attributes:
        programs: What each program that the child has loaded would disclose, by its digest.
        is_busy: Whether the child owes an answer. At first it owes its summary of the data.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        parent_end, child_end = multiprocessing.Pipe()
        super().__init__(parent_end)
        descriptor = child_end.fileno()
        # With -P, no file in the current folder can pose as a module.
        command = [sys.executable, "-P", "-m", "tff_jax._site.child"]
        with child_end:
            self._process = subprocess.Popen(
                [*command, str(descriptor), json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env={name: x for name, x in os.environ.items() if _INHERITED.fullmatch(name)},
                start_new_session=True,  # So that it has no terminal, and gets no Ctrl-C.
            )
        self.programs: dict[str, Disclosure] = {}
        self.is_busy = True

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def remember_program(programs: dict[str, _Program], digest: str, program: _Program) -> None:
    """Adds a program, and forgets the oldest if there are too many.

    Both processes use this, so the parent always knows which programs the child still has.
    """
    programs[digest] = program
    if len(programs) > _MAX_PROGRAMS:
        oldest = next(iter(programs))
        del programs[oldest]
