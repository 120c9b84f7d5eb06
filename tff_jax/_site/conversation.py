"""A site's side of one connection. All that leaves the site is sent from here."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from tff_jax._site.approvals import Approvals, Policy
from tff_jax._site.company import Company
from tff_jax._site.journal import Journal
from tff_jax._site.process import MAX_PROGRAMS, Child
from tff_jax_proto.schemas import sites_pb2
from tff_jax_proto.schemas.sites_pb2 import Item, Message, Outcome
from tff_jax_proto.sites import kits, masks, rings, rosters, status, wire
from tff_jax_proto.sites.circles import Circle
from tff_jax_proto.sites.wire import EMPTY, Refusal

_REQUESTS = "offer make_deal_key deal compute make_key collect upload unlock".split()


class Host(Protocol):
    kit: kits.Kit
    policy: Policy
    approvals: Approvals
    journal: Journal
    tell: Callable[[str], None]


@dataclasses.dataclass
class _Computed:
    """A step's values, and how far their collection has got. Each key in it is used once."""

    request: sites_pb2.Compute
    circle: Circle
    outcome: Outcome
    values: list[tuple[Item, np.ndarray]]
    attempt: masks.Attempt | None = None
    agreement: masks.Agreement | None = None
    gate_key: bytes = b""
    lock: bytes | None = None  # Sealed with the gate's key.

    def sums(self) -> Iterator[tuple[int, np.ndarray]]:
        """The way and the numbers of each."""
        return (
            (item.way, rings.numbers_in(x)) for item, x in self.values if item.way in rings.SUMS
        )

    def names(self, are_masked: bool) -> list[str]:
        return [item.name for item, _ in self.values if (item.way in rings.MASKED) == are_masked]


class Conversation:
    def __init__(self, site: Host, server: wire.Channel, child: Child, company: Company) -> None:
        self._site = site
        self._server = server
        self._child = child
        self._company = company
        self._computed: _Computed | None = None
        self._history = b""  # A hash of all that the sites were to be sent alike in this call.
        self._ask_child(Message(welcome=sites_pb2.Welcome()), "done")

    def answer(self) -> None:
        """Answers the server's next message."""
        message = wire.receive(self._server, *_REQUESTS)
        try:
            if wire.kind(message) == "offer":
                return wire.send(self._server, self._offer(message))
            if wire.kind(message) == "make_deal_key":
                return wire.send(self._server, Message(key=self._company.deal_key()))
            if wire.kind(message) == "deal":
                dealt = sites_pb2.Dealt(sealed=self._company.deal(message.deal))
                return wire.send(self._server, Message(dealt=dealt))
            if wire.kind(message) == "compute":
                return wire.send(self._server, self._compute(message))
            if not self._computed:
                raise wire.Broken("sent a message that is out of turn")
            if wire.kind(message) == "make_key":
                return wire.send(self._server, self._make_key(self._computed))
            if wire.kind(message) == "collect":
                return self._collect(self._computed, message.collect)
            if wire.kind(message) == "upload":
                return self._upload(self._computed, message.upload)
            return wire.send(self._server, self._unlock(self._computed))
        except Refusal as refusal:
            reason = " ".join(str(refusal).split())[:2000]
            self._site.journal.write("refused", reason=reason)
            self._site.tell(f"Refused: {reason}")
            wire.send(self._server, Message(refusal=sites_pb2.Refusal(reason=reason)))

    def _offer(self, message: Message) -> Message:
        digest, programs = message.offer, self._child.programs
        arrays = wire.arrays(self._server, message)
        if message.HasField("roster"):
            self._company.hear(message.roster)
        self._company.roster()
        if arrays:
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
        try:
            circle = self._company.circle(request)
        except Refusal:
            wire.arrays(self._server, message)
            raise
        request.circle.CopyFrom(
            sites_pb2.Circle(secret=circle.secret, sites=circle.sites, place=circle.place)
        )
        self._child.is_busy = True
        self._child.send(message.SerializeToString())
        for frame in wire.frames(self._server, message.tensors):
            self._child.send(frame)
        answer, arrays = self._answer("outcome")
        outcome = answer.outcome
        if outcome.failure:
            self._site.journal.write("failed", program=request.digest, step=request.step)
            self._site.tell(f"Error: {' '.join(outcome.detail.split())}")
        elif outcome.detail:
            self._site.tell(outcome.detail)
        earlier = self._history if request.step else b""
        self._history = masks.purpose(earlier, request.run, *request.details, outcome.broadcast)
        values = zip(disclosure.steps[request.step].items, arrays, strict=True)
        self._computed = _Computed(request, circle, outcome, list(values))
        return Message(done=EMPTY)

    def _is_approved(self, digest: str, disclosure: sites_pb2.Disclosure) -> bool:
        try:
            return self._site.approvals.is_approved(digest, disclosure)
        except Refusal:
            return False

    def _make_key(self, computed: _Computed) -> Message:
        """The circle's secret stands for the program, the step, the turn and the rules."""
        roster = rosters.digest(self._company.roster())
        purpose = masks.purpose("mask", computed.circle.secret, self._history, roster)
        computed.attempt = masks.Attempt(self._site.kit, purpose)
        computed.agreement = None
        computed.lock = None
        return Message(key=computed.attempt.signed)

    def _collect(self, computed: _Computed, request: sites_pb2.Collect) -> None:
        attempt = computed.attempt
        computed.attempt = None
        if not attempt:
            raise wire.Broken("asked for masked values without a fresh key")
        agreement = attempt.agree(request.keys, self._company.roster())
        if computed.names(are_masked=True):
            self._company.check_enough(agreement.sites)
        if agreement.sites != computed.circle.sites:
            raise Refusal("The mask keys are not those of the sites that computed together.")
        scaled = [numbers for way, numbers in computed.sums() if rings.is_scaled(numbers, way)]
        own, computed.gate_key = status.part(
            computed.outcome, scaled, computed.circle, agreement.name
        )
        computed.agreement = agreement
        wire.send(self._server, Message(status=EMPTY))
        for frame in masks.frames(own, rings.of(own, Item.MASKED_SUM), agreement.masks(b"status")):
            self._server.send(frame)

    def _upload(self, computed: _Computed, request: sites_pb2.Upload) -> None:
        agreement = computed.agreement
        computed.agreement = None
        if not agreement:
            raise wire.Broken("asked for masked values without a fresh key")
        sums = list(computed.sums())
        own_rings = rings.of_each(sums, request.scales)
        # On other scales than the others', one site's numbers would stand out of the total.
        own = agreement.masks(masks.purpose(*(x.SerializeToString() for x in request.scales)))
        masked = computed.names(are_masked=True)
        lock = os.urandom(masks.KEY_BYTES) if masked and computed.circle.place == 0 else None
        if lock:
            own.append(masks.Mask(lock, np.add))
        self._site.journal.write(
            "sent",
            program=computed.request.digest,
            step=computed.request.step,
            masked=masked,
            among=agreement.sites if masked else [],
            plain=computed.names(are_masked=False),
        )
        plain = [array for item, array in computed.values if item.way not in rings.SUMS]
        wire.send(self._server, Message(values=EMPTY), plain)
        for (way, numbers), ring in zip(sums, own_rings):
            for frame in masks.frames(numbers, ring, own if way in rings.MASKED else ()):
                self._server.send(frame)
        computed.lock = lock and masks.xor(lock, computed.gate_key)

    def _unlock(self, computed: _Computed) -> Message:
        if not computed.lock:
            raise wire.Broken("asked for a lock that this site doesn't hold")
        request = computed.request
        self._site.journal.write("unlocked", program=request.digest, step=request.step)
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
