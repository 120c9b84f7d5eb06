"""The gRPC server that sites dial, and the connections that they keep to it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from typing import Any, TypeVar

import grpc
from cryptography import x509

from tff_jax_proto.schemas.sites_pb2 import Message, Roster
from tff_jax_proto.sites import authority, greeting, kits, streams, wire
from tff_jax_proto.sites.circles import MOST_SITES, Rules

T = TypeVar("T")
_GRACE_SECONDS = 1  # For the sites to see an orderly end, which their gRPC doesn't log.


class Connection(streams.Stream):
    def __init__(self, certificate: x509.Certificate, cancel: Callable[[], None]) -> None:
        super().__init__()
        self.name, self.fingerprint = kits.name_in(certificate), kits.fingerprint(certificate)
        self.cancel, self.is_replaced = cancel, False
        self.ending = "closed the connection"  # What the site did, once it is closed.
        self.held: set[str] = set()  # The values that it has been sent for good.
        self.rules = Rules()  # Those that the site asks for.
        self.roster = Roster()  # The last that it was told.
        self.deal: frozenset[Connection] | None = None  # Those that share its secret.
        self.progress: tuple[object, int] = None, 0  # The call that it is in, and its next step.

    def ask(self, message: Message, *kinds: str, arrays: Any = ()) -> Message:
        wire.send(self, message, arrays)
        answer = wire.receive(self, *kinds, "refusal")
        if wire.kind(answer) == "refusal":
            reason = "".join(c if c.isprintable() else "?" for c in answer.refusal.reason[:800])
            raise wire.Refusal(f"The site {self.name} refused. {reason}")
        return answer


class Hub:
    def __init__(self, kit: str, listen: str | None, timeout: float) -> None:
        self.kit, self.timeout = kits.Kit(kit, kits.SERVER), timeout
        self.address = listen or self.kit.address
        authority.host_in(self.address)
        self._connections: dict[str, Connection] = {}
        self._lock, self._server = threading.Lock(), None

    def start(self) -> None:
        # Without that option, a second server would share the port and get some of the sites.
        options = [*streams.OPTIONS, ("grpc.so_reuseport", 0)]
        method = grpc.stream_stream_rpc_method_handler(self._serve)
        handler = grpc.method_handlers_generic_handler(streams.SERVICE, {streams.METHOD: method})
        self._serving = futures.ThreadPoolExecutor(2 * MOST_SITES, "tff-jax-hub")
        self._talking = futures.ThreadPoolExecutor(MOST_SITES, "tff-jax-site")
        server, pems = grpc.server(self._serving, [handler], options=options), self.kit.pems
        own = [(pems[kits.KEY], pems[kits.CERTIFICATE])]
        credentials = grpc.ssl_server_credentials(own, pems[kits.TRUSTED], require_client_auth=True)
        try:
            server.add_secure_port(self.address, credentials)
        except RuntimeError:
            raise OSError(
                f"Can't listen at {self.address}. End the server that is there; or if that is no "
                "address of this machine, give one with --listen or listen=, such as 0.0.0.0:PORT."
            ) from None
        server.start()
        self._server = server

    def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            with self._lock:
                for connection in self._connections.values():
                    connection.closed.set()
            server.stop(_GRACE_SECONDS).wait()
            self._talking.shutdown()
            self._serving.shutdown()
            self._connections.clear()

    def _serve(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        (pem,) = context.auth_context()["x509_pem_cert"]
        connection = Connection(x509.load_pem_x509_certificate(pem), context.cancel)
        connection.incoming, name = frames, connection.name
        connection.roster = self.roster()
        if connection.roster.sites.get(name) != connection.fingerprint:
            reason = (
                f"The site {name} was removed, or has a newer kit, or is unknown to the server."
            )
            context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        hello = greeting.heard(context.invocation_metadata())
        if hello is None:
            connection.ending = "has another version of tff-jax, whose protocol differs"
            connection.closed.set()
            with self._lock:
                self._connections.setdefault(name, connection)
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "The protocols differ.")
            return
        if not context.add_callback(connection.closed.set):
            return
        connection.rules = hello.rules
        welcome = greeting.welcome(self.kit, connection.roster, name, hello)
        yield Message(welcome=welcome).SerializeToString()
        with self._lock:
            old, self._connections[name] = self._connections.get(name), connection
        if old:  # A site that has restarted may be back before its old connection is seen to end.
            old.is_replaced = True
            old.closed.set()
        yield from connection.outgoing()
        if connection.is_replaced:
            context.abort(grpc.StatusCode.ABORTED, f"Another process has connected as {name}.")

    def roster(self) -> Roster:
        """The one in the kit, which may change while the server runs."""
        return self.kit.roster() or Roster()

    def connected(self, names: Collection[str]) -> list[Connection]:
        """In the order of their names."""
        if not self._server:
            raise RuntimeError("The sites' context is closed. Use it in a `with` statement.")
        admitted = self.kit.sites()
        with self._lock:
            found = [self._connections[n] for n in sorted(names) if n in self._connections]
        for connection in found:
            if admitted.get(connection.name) != connection.fingerprint:
                self._drop(connection, "was removed")
        return [connection for connection in found if not connection.closed.is_set()]

    def absence(self, name: str) -> str | None:
        """Why a site is gone. `None` for one that is here, or has yet to come."""
        if name not in self.kit.sites():
            return "was removed"
        connection = self._connections.get(name)
        return connection.ending if connection and connection.closed.is_set() else None

    def each(
        self, connections: list[Connection], talk: Callable[[Connection], T]
    ) -> dict[Connection, T]:
        """Talks to all at once. One that breaks the protocol, or isn't done in time, is dropped."""
        talks = {each: self._talking.submit(talk, each) for each in connections}
        try:
            futures.wait(talks.values(), self.timeout)
        finally:
            late = [connection for connection, future in talks.items() if not future.done()]
            for connection in late:
                self._drop(connection, f"gave no answer in {self.timeout:g} s")
        answers, errors = {}, []
        for connection, future in talks.items():
            if (error := future.exception()) is None and connection not in late:
                answers[connection] = future.result()
            elif isinstance(error, wire.Broken) and connection not in late:
                self._drop(connection, str(error))
            elif error and connection not in late:
                errors.append(error)
        for error in errors:
            raise error
        return answers

    def _drop(self, connection: Connection, why: str) -> None:
        connection.ending = why
        connection.closed.set()
        connection.cancel()
