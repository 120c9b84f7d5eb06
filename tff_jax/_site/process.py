"""Starts a site's child, and is the channel to it."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from tff_jax_proto.sites import wire

MAX_PROGRAMS = 32  # The child forgets the one that came first, and so does the site.

# The rest of the environment may hold the operator's credentials.
_PASSED_ON = re.compile(
    "PATH|HOME|LANG|TMPDIR|LD_LIBRARY_PATH|XDG_CACHE_HOME|PYTHON.*"
    "|(LC|JAX|XLA|TFF_JAX|CUDA|NVIDIA|OMP|OPENBLAS|MALLOC)_.*"
)
_POLL_SECONDS = 0.1


class Ended(wire.Broken):
    """The process at the other end has."""


class Pipe:
    """Only bytes go through it, so nothing is unpickled."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.cancelled = threading.Event()  # Ends a wait for an answer.

    def send(self, frame: bytes) -> None:
        try:
            self._connection.send_bytes(frame)
        except OSError:
            raise Ended from None

    def receive(self) -> bytes:
        try:
            while not self._connection.poll(_POLL_SECONDS):
                if self.cancelled.is_set():
                    raise wire.Broken("closed the connection")
            return self._connection.recv_bytes(wire.MAX_FRAME_BYTES)
        except wire.Broken:
            raise
        except (OSError, EOFError):
            raise Ended from None


class Child(Pipe):
    def __init__(self, settings: dict[str, Any]) -> None:
        ours, theirs = multiprocessing.Pipe()
        super().__init__(ours)
        command = ["-P", "-m", "tff_jax._site.child", str(theirs.fileno()), json.dumps(settings)]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *command],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={name: x for name, x in os.environ.items() if _PASSED_ON.fullmatch(name)},
                start_new_session=True,  # So that it has no terminal, and gets no Ctrl-C.
            )
        self.programs: dict[str, Any] = {}  # The disclosure of each that it has.
        self.is_busy = True  # With a message, so that a broken connection leaves it out of step.

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
