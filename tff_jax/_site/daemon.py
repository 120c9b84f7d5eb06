"""Keeps a site connected to its server, until it is stopped or turned away."""

import contextlib
import os
import re
import threading
from collections.abc import Callable
from typing import Any

import filelock
import grpc

from tff_jax._site.approvals import Approvals, Policy
from tff_jax._site.company import Company
from tff_jax._site.conversation import Conversation
from tff_jax._site.journal import Journal
from tff_jax._site.process import Child, Ended
from tff_jax_proto.schemas.sites_pb2 import Welcome
from tff_jax_proto.sites import authority, greeting, kits, streams, wire

_RETRY_SECONDS = 0.5
_DIALLING = [
    # With the shared pool, gRPC would wait ever longer between attempts.
    ("grpc.use_local_subchannel_pool", 1),
    # With its own retries, a call that is refused at once sometimes never ends.
    ("grpc.enable_retries", 0),
]
_LOOPBACK = "localhost", "127.0.0.1", "::1"
_UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate")
_OTHER_PROTOCOL = "It speaks another protocol. Install the same version of tff-jax on both."
_TURNED_AWAY = {
    grpc.StatusCode.PERMISSION_DENIED: "{} Ask for a new kit, or have the server get the newest.",
    grpc.StatusCode.ABORTED: "{} Use a kit in one place at a time.",
    grpc.StatusCode.UNIMPLEMENTED: _OTHER_PROTOCOL,
}


class Site:
    def __init__(
        self, kit: kits.Kit, files: dict[str, Any], policy: Policy, tell: Callable[[str], None]
    ) -> None:
        """`files` say where the data is, and how to read it."""
        self.kit, self.policy, self.tell, self.journal = kit, policy, tell, Journal(kit.folder)
        self.approvals = Approvals(kit.folder, policy, self.journal, tell)
        self._settings = files | {"name": kit.name, "runs": os.fspath(kit.folder / "runs")}
        self._stopped, self._call = threading.Event(), None
        self._child: Child | None = None
        self._obstacles = set[str]()

    def serve(self) -> None:
        try:
            lock = filelock.FileLock(self.kit.folder / ".lock", timeout=0).acquire()
        except filelock.Timeout:
            raise RuntimeError(f"Another site is using {self.kit.folder}. Stop it first.") from None
        with lock, contextlib.ExitStack() as stack:
            stack.callback(lambda: self._child.stop() if self._child else None)
            was_connected = True
            while not self._stopped.is_set():
                child = self._ready_child()
                if was_connected:
                    self.tell(f"Waiting for the server at {self.kit.address}")
                was_connected = self._connect(child)
                self._stopped.wait(_RETRY_SECONDS)

    def stop(self) -> None:
        """From another thread."""
        self._stopped.set()
        if self._call:
            self._call.cancel()

    def _ready_child(self) -> Child:
        old = self._child
        if old and not old.is_busy:
            return old
        if old:
            old.stop()
        child = self._child = Child(self._settings)
        try:
            answer = wire.receive(child, "disclosure", "refusal")
        except wire.Broken:
            raise RuntimeError("The process that reads the data has ended unexpectedly.") from None
        if wire.kind(answer) == "refusal":
            raise ValueError(answer.refusal.detail)
        if not old:
            self.tell("\n".join(answer.disclosure.inputs))
        child.is_busy = False
        return child

    def _connect(self, child: Child) -> bool:
        """Returns whether it got through, once the connection has ended."""
        pems, stream, is_welcome = self.kit.pems, streams.Stream(), False
        parts = pems[kits.TRUSTED], pems[kits.KEY], pems[kits.CERTIFICATE]
        options = [*streams.OPTIONS, *_DIALLING]
        if authority.host_in(self.kit.address) in _LOOPBACK:
            options.append(("grpc.enable_http_proxy", 0))
        credentials = grpc.ssl_channel_credentials(*parts)
        with grpc.secure_channel(self.kit.address, credentials, options) as channel:
            join = channel.stream_stream(f"/{streams.SERVICE}/{streams.METHOD}")
            hello = greeting.Hello.of(self.policy.rules)
            call = self._call = stream.incoming = join(stream.outgoing(), metadata=hello.metadata())
            call.add_done_callback(lambda _: stream.closed.set())
            child.cancelled = stream.closed
            try:
                welcome = wire.receive(stream, "welcome").welcome
                is_welcome = True
                company = self._company(welcome, hello)
                self.tell(f"Connected to {self.kit.address} as {self.kit.name}")
                conversation = Conversation(self, stream, child, company)
                while not self._stopped.is_set():
                    conversation.answer()
            except Ended:
                self.tell("The process that computes has ended, perhaps for lack of memory")
            except wire.Broken as problem:
                if call.done():
                    self._check_ending(call)
                if is_welcome:
                    is_large = call.done() and call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                    self.tell(f"The server {'sent too large a frame' if is_large else problem}")
                elif call.done():
                    self._note_obstacle(str(call.details())[:500])
            finally:
                call.cancel()
        return is_welcome

    def _company(self, welcome: Welcome, hello: greeting.Hello) -> Company:
        if welcome.protocol != greeting.PROTOCOL:
            raise ConnectionRefusedError(f"This site can't work with the server. {_OTHER_PROTOCOL}")
        server = greeting.server_in(welcome, self.kit.name, hello)
        company = Company(self.kit, self.policy, self.journal, server)
        company.hear(welcome.roster)
        return company

    def _note_obstacle(self, details: str) -> None:
        """Such as a name that doesn't resolve. A closed port is only a server that isn't up."""
        if details not in self._obstacles and "Connection refused" not in details:
            self._obstacles.add(details)
            self.tell(f"Not connected yet: {details}")

    def _check_ending(self, call: Any) -> None:
        details = str(call.details())[:500]
        if call.code() in _TURNED_AWAY:
            reason = _TURNED_AWAY[call.code()].format(details)
            raise ConnectionRefusedError(f"The server refused this site. {reason}")
        if call.code() == grpc.StatusCode.UNAVAILABLE and _UNTRUSTED.search(details):
            raise ConnectionRefusedError(
                f"What answers at {self.kit.address} has no certificate of this kit's server. The "
                "kit may be another authority's, or someone poses as the server. Check the kit."
            )
