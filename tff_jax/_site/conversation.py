"""A site's side of one connection. All that leaves the site is sent from here."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import numpy as np

from tff_jax._site.approvals import Approvals, Policy
from tff_jax._site.journal import Journal
from tff_jax._site.process import MAX_PROGRAMS, Child
from tff_jax_proto.schemas import sites_pb2
from tff_jax_proto.schemas.sites_pb2 import Item, Message
from tff_jax_proto.sites import kits, masks, rings, wire
from tff_jax_proto.sites.wire import EMPTY, Refusal


class Host(Protocol):
    kit: kits.Kit
    policy: Policy
    approvals: Approvals
    journal: Journal
    tell: Callable[[str], None]


@dataclasses.dataclass
class _Computed:
    digest: str
    step: int
    values: list[tuple[Item, np.ndarray]]
    attempt: masks.Attempt | None = None
    lock: bytes | None = None


class Conversation:
    def __init__(self, site: Host, server: wire.Channel, child: Child) -> None:
        self._site, self._server, self._child = site, server, child
        self._computed: _Computed | None = None
        self._ask_child(Message(welcome=EMPTY), "done")

    def answer(self) -> None:
        """The server's next message."""
        message = wire.receive(self._server, "offer", "compute", "make_key", "collect", "unlock")
        try:
            if wire.kind(message) == "offer":
                return wire.send(self._server, self._offer(message))
            if wire.kind(message) == "compute":
                return wire.send(self._server, self._compute(message))
            if not self._computed:
                raise wire.Broken("sent a message that is out of turn")
            if wire.kind(message) == "collect":
                return self._collect(self._computed, message.collect)
            if wire.kind(message) == "unlock":
                return wire.send(self._server, self._unlock(self._computed))
            attempt = masks.Attempt(self._site.kit, self._computed.digest, self._computed.step)
            self._computed.attempt, self._computed.lock = attempt, None
            return wire.send(self._server, Message(key=attempt.signed))
        except Refusal as refusal:
            reason = " ".join(str(refusal).split())[:2000]
            self._site.journal.write("refused", reason=reason)
            self._site.tell(f"Refused: {reason}")
            wire.send(self._server, Message(refusal=sites_pb2.Refusal(reason=reason)))

    def _offer(self, message: Message) -> Message:
        digest, programs = message.offer, self._child.programs
        if arrays := wire.arrays(self._server, message):
            if len(arrays) != 2 or wire.digest(*(x.tobytes() for x in arrays)) != digest:
                raise wire.Broken("sent a program under another's digest")
            if digest not in programs:
                answer, _ = self._ask_child(Message(offer=digest), "disclosure", arrays)
                programs[digest] = answer.disclosure
                if len(programs) > MAX_PROGRAMS:
                    del programs[next(iter(programs))]
        if digest not in programs:
            return Message(unknown=EMPTY)
        is_approved = self._site.approvals.is_approved(digest, programs[digest])
        return Message(done=EMPTY) if is_approved else Message(unapproved=EMPTY)

    def _compute(self, message: Message) -> Message:
        self._computed, request = None, message.compute
        disclosure = self._child.programs.get(request.digest)
        if not (disclosure and self._is_approved(request.digest, disclosure)):
            raise wire.Broken("asked to run a program that is not approved")
        if request.step >= len(disclosure.steps):
            raise wire.Broken("asked for a step that the program lacks")
        self._child.is_busy = True
        self._child.send(message.SerializeToString())
        for frame in wire.frames(self._server, message.tensors):
            self._child.send(frame)
        values = zip(disclosure.steps[request.step].items, self._answer("values")[1], strict=True)
        self._computed = _Computed(request.digest, request.step, list(values))
        return Message(done=EMPTY)

    def _is_approved(self, digest: str, disclosure: sites_pb2.Disclosure) -> bool:
        try:
            return self._site.approvals.is_approved(digest, disclosure)
        except Refusal:
            return False

    def _collect(self, computed: _Computed, request: sites_pb2.Collect) -> None:
        attempt, computed.attempt = computed.attempt, None  # A key is used once.
        masked = [item.name for item, _ in computed.values if item.way in rings.MASKED]
        if masked and not attempt:
            raise wire.Broken("asked for masked values without a fresh key")
        sites, own, lock = attempt.agree(request.keys) if masked and attempt else ([], [], None)
        if masked and len(sites) < self._site.policy.min_sites:
            raise Refusal(
                f"It masks a sum only among {self._site.policy.min_sites} sites or more, and this "
                f"one has {len(sites)}. Give the server that as --min-sites."
            )
        plain = [array for item, array in computed.values if item.way not in rings.SUMS]
        sums = [
            (item, rings.numbers_in(x)) for item, x in computed.values if item.way in rings.SUMS
        ]
        for item, numbers in sums:
            _check_range(item, numbers, len(sites))
        self._site.journal.write(
            "sent",
            program=computed.digest,
            step=computed.step,
            masked=masked,
            among=sites,
            plain=[item.name for item, _ in computed.values if item.way not in rings.MASKED],
        )
        wire.send(self._server, Message(values=EMPTY), plain)
        for item, numbers in sums:
            ring = rings.of(numbers, item.way)
            for frame in masks.frames(numbers, ring, own if item.way in rings.MASKED else ()):
                self._server.send(frame)
        computed.lock = lock

    def _unlock(self, computed: _Computed) -> Message:
        if not computed.lock:
            raise wire.Broken("asked for a lock that this site doesn't hold")
        self._site.journal.write("unlocked", program=computed.digest, step=computed.step)
        self._computed = None  # These values are in a total now, and go into no other.
        return Message(lock=computed.lock)

    def _ask_child(
        self, message: Message, kind: str, arrays: list[np.ndarray] | None = None
    ) -> tuple[Message, list[np.ndarray]]:
        self._child.is_busy = True
        wire.send(self._child, message, arrays or ())
        return self._answer(kind)

    def _answer(self, kind: str) -> tuple[Message, list[np.ndarray]]:
        answer = wire.receive(self._child, kind, "refusal")
        arrays = wire.arrays(self._child, answer)
        self._child.is_busy = False
        if wire.kind(answer) == "refusal":
            if answer.refusal.detail:
                self._site.tell(f"Error: {' '.join(answer.refusal.detail.split())}")
            raise Refusal(answer.refusal.reason)
        return answer, arrays


def _check_range(item: Item, numbers: np.ndarray, sites: int) -> None:
    ring = rings.of(numbers, item.way)
    if not ring.holds(numbers, sites):
        raise Refusal(
            f"A value ({item.name}) is out of the masked sum's range: among {sites} sites, it must "
            f"be finite and below {ring.limit / sites:.3g} in size. Scale or clip it; in training, "
            "lower the learning rate."
        )
