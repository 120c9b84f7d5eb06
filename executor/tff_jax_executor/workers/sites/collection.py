"""One attempt to collect what the sites have computed. Sums are added up as they arrive."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_jax_executor.plan.graph import Var
from tff_jax_executor.values import buffers, tensors
from tff_jax_executor.workers.sites.hub import Connection, Hub
from tff_jax_executor.workers.sites.outline import Output
from tff_jax_proto.schemas.sites_pb2 import Collect, Item, Message, SignedKey
from tff_jax_proto.sites import masks, rings, wire


class Collected(NamedTuple):
    totals: dict[Var, np.ndarray]
    plain: dict[str, dict[Var, np.ndarray]]  # By site, for all that took part.


class _Total:
    def __init__(self, output: Output) -> None:
        spec, self._way = output.var.type_signature, output.item.way
        dtype = np.dtype(np.uint64) if self._way == Item.MASKED_RESIDUES else spec.dtype
        self._result = buffers.aligned_zeros(spec.shape, dtype)
        self._numbers = rings.numbers_in(self._result)
        self._ring, self._lock = rings.of(self._numbers, self._way), threading.Lock()
        is_masked = self._way in rings.MASKED
        self._sum = np.zeros(self._numbers.size, self._ring.added) if is_masked else self._numbers

    def add(self, connection: Connection) -> None:
        for place in self._ring.pieces(len(self._sum)):
            piece, sent = self._sum[place], self._ring.sent
            numbers = np.frombuffer(wire.frame(connection, len(piece) * sent.itemsize), sent)
            with self._lock, np.errstate(all="ignore"):
                piece += numbers

    def result(self, lock: masks.Mask | None) -> np.ndarray:
        if lock and self._way in rings.MASKED:
            for place in self._ring.pieces(len(self._sum)):
                lock.apply(self._sum[place], self._ring)
                with np.errstate(over="ignore"):
                    self._numbers[place] = self._ring.decoded(self._sum[place])
        return self._result


def attempt(
    hub: Hub, present: list[Connection], outputs: Sequence[Output], purpose: bytes
) -> Collected | None:
    """`None` if a site was dropped. The server then can't read any of the masked sums."""
    totals = {x.var: _Total(x) for x in outputs if x.item.way in rings.SUMS}
    plain = [x.var for x in outputs if x.var not in totals]
    is_masked = any(x.item.way in rings.MASKED for x in outputs)

    def make_key(connection: Connection) -> SignedKey:
        key = connection.ask(Message(make_key=wire.EMPTY), "key").key
        try:  # Or the other sites would refuse the sum.
            is_its_own = masks.signer(key, hub.kit.authority, purpose) == connection.name
        except wire.Refusal:
            is_its_own = False
        if not is_its_own:
            raise wire.Broken("sent a mask key that it has not signed")
        return key

    def upload(connection: Connection) -> dict[Var, np.ndarray]:
        answer = connection.ask(Message(collect=Collect(keys=keys.values())), "values")
        fits = len(answer.tensors) == len(plain) and all(
            wire.dtype(x) == var.type_signature.dtype
            and tensors.fits_shape(tuple(x.shape), var.type_signature.shape)
            for x, var in zip(answer.tensors, plain)
        )
        if not fits:
            raise wire.Broken("sent values that don't fit the program")
        arrays = wire.arrays(connection, answer, buffers.aligned_empty)
        for total in totals.values():
            total.add(connection)
        return dict(zip(plain, arrays))

    def unlock(connection: Connection) -> masks.Mask:
        key = connection.ask(Message(unlock=wire.EMPTY), "lock").lock
        if len(key) != masks.KEY_BYTES:
            raise wire.Broken("sent a malformed key")
        return masks.Mask(key, np.subtract)

    keys = hub.each(present, make_key) if is_masked else {}
    if is_masked and len(keys) < len(present):
        return None
    if len(uploads := hub.each(present, upload)) < len(present):
        return None
    lock = hub.each(present[:1], unlock).get(present[0]) if is_masked else None
    if is_masked and not lock:
        return None
    results = {var: total.result(lock) for var, total in totals.items()}
    return Collected(results, {connection.name: own for connection, own in uploads.items()})
