"""One gRPC call in both directions, as a channel that any thread can use and close."""

import contextlib
import queue
import threading
from collections.abc import Iterator

import grpc

from tff_jax_proto.sites import wire

# These stay the same in every protocol, so that two parties can find out that theirs differ.
SERVICE = "tff_jax.sites.v1.Server"
METHOD = "Join"
OPTIONS = [
    ("grpc.max_receive_message_length", wire.MAX_FRAME_BYTES),
    # A fixed window, since gRPC's own would let each connection buffer a whole model.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * wire.CHUNK_BYTES),
    ("grpc.http2.max_frame_size", wire.CHUNK_BYTES),
    # Pings keep a firewall's mapping alive, and show that a machine is gone.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]
POLL_SECONDS = 0.1


class Stream:
    def __init__(self) -> None:
        self.incoming: Iterator[bytes] = iter(())
        self.closed = threading.Event()
        self._frames = queue.Queue[bytes](1)

    def outgoing(self) -> Iterator[bytes]:
        """For gRPC to take."""
        while not self.closed.is_set():
            with contextlib.suppress(queue.Empty):
                yield self._frames.get(timeout=POLL_SECONDS)

    def send(self, frame: bytes) -> None:
        while not self.closed.is_set():
            with contextlib.suppress(queue.Full):
                return self._frames.put(frame, timeout=POLL_SECONDS)
        raise wire.Broken("closed the connection")

    def receive(self) -> bytes:
        try:
            return next(self.incoming)
        except (grpc.RpcError, StopIteration):
            raise wire.Broken("closed the connection") from None
