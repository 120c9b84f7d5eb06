"""One attempt to collect what the sites have computed. Sums are added up as they arrive."""

import threading
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_jax_executor.plan.graph import Var
from tff_jax_executor.values import buffers, tensors
from tff_jax_executor.workers.sites.hub import Connection, Hub
from tff_jax_executor.workers.sites.outline import Output
from tff_jax_proto.schemas.sites_pb2 import (
    Collect,
    Deal,
    Item,
    Message,
    Outcome,
    SignedKey,
    Upload,
)
from tff_jax_proto.sites import masks, rings, statistics, status, wire
from tff_jax_proto.sites.circles import Rules
from tff_jax_proto.sites.rings import Ring

_FAILURES = {
    Outcome.DATA: "the program failed on the data",
    Outcome.RANGE: (
        "a value is out of the masked sum's range, or of a secure sum's. Scale or clip it; in "
        "training, lower the learning rate"
    ),
    Outcome.CHANGED: "the data has changed since this run began. Begin another run",
}


class Collected(NamedTuple):
    totals: dict[Var, np.ndarray]
    plain: dict[str, dict[Var, np.ndarray]]  # By site, for all that took part.


class _Total:
    def __init__(self, numbers: np.ndarray, way: int, ring: Ring) -> None:
        """`numbers` are zeros, which become the result."""
        self._numbers = numbers
        self._ring = ring
        self._is_masked = way in rings.MASKED
        self._sum = np.zeros(numbers.size, ring.added) if self._is_masked else numbers
        self._adding = threading.Lock()

    def add(self, connection: Connection) -> None:
        for place in self._ring.pieces(len(self._sum)):
            piece, sent = self._sum[place], self._ring.sent
            numbers = np.frombuffer(wire.frame(connection, len(piece) * sent.itemsize), sent)
            with self._adding, np.errstate(all="ignore"):
                piece += numbers

    def finish(self, lock: masks.Mask | None) -> None:
        if not self._is_masked:
            return
        for place in self._ring.pieces(len(self._sum)):
            if lock:
                lock.apply(self._sum[place], self._ring)
            with np.errstate(over="ignore"):
                self._numbers[place] = self._ring.decoded(self._sum[place])


def deal(hub: Hub, present: list[Connection]) -> bool:
    """Has these sites share a secret, unless just they have one. Returns whether all stayed."""
    members = frozenset(present)
    if all(each.deal == members for each in present):
        return True
    for each in present:
        each.deal = None
    keys = _keys(hub, present, Message(make_deal_key=wire.EMPTY))
    if keys is None:
        return False
    first, *others = present
    sealed = {first: b""}

    def ask(connection: Connection) -> None:
        request = Deal(keys=keys, sealed=sealed[connection])
        answer = connection.ask(Message(deal=request), "dealt").dealt.sealed
        if connection is first:
            if list(map(len, answer)) != [masks.KEY_BYTES] * len(others):
                raise wire.Broken("sent a malformed key")
            sealed.update(zip(others, answer))

    if not hub.each([first], ask) or len(hub.each(others, ask)) < len(others):
        return False
    for each in present:
        each.deal = members
    return True


def attempt(
    hub: Hub, present: list[Connection], outputs: Sequence[Output], rules: Rules
) -> Collected | None:
    """`None` if a site was dropped. The server then can't read any of the masked sums."""
    summed = [output for output in outputs if output.item.way in rings.SUMS]
    plain = [output.var for output in outputs if output.item.way not in rings.SUMS]
    is_masked = any(output.item.way in rings.MASKED for output in outputs)
    results = [buffers.aligned_zeros(*output.form(rules)) for output in summed]
    sums = [(output.item.way, rings.numbers_in(x)) for output, x in zip(summed, results)]

    found = _status(hub, present, sum(rings.is_scaled(x, way) for way, x in sums), rules)
    if found is None:
        return None
    if is_masked and found.key is None:
        raise wire.Refusal(
            f"The sites withhold this sum, because it has fewer than {rules.people} people, or "
            f"people from fewer than {rules.sites} sites. For a test or a validation set, hold "
            "out more rows."
        )
    own_rings = rings.of_each(sums, found.scales)
    totals = [_Total(numbers, way, ring) for (way, numbers), ring in zip(sums, own_rings)]

    def upload(connection: Connection) -> dict[Var, np.ndarray]:
        answer = connection.ask(Message(upload=Upload(scales=found.scales)), "values")
        fits = len(answer.tensors) == len(plain) and all(
            wire.dtype(x) == var.type_signature.dtype
            and tensors.fits_shape(tuple(x.shape), var.type_signature.shape)
            for x, var in zip(answer.tensors, plain)
        )
        if not fits:
            raise wire.Broken("sent values that don't fit the program")
        arrays = wire.arrays(connection, answer, buffers.aligned_empty)
        for total in totals:
            total.add(connection)
        return dict(zip(plain, arrays))

    def unlock(connection: Connection) -> masks.Mask:
        sealed = connection.ask(Message(unlock=wire.EMPTY), "lock").lock
        return masks.Mask(masks.xor(sealed, found.key or b""), np.subtract)

    if len(uploads := hub.each(present, upload)) < len(present):
        return None
    lock = hub.each(present[:1], unlock).get(present[0]) if is_masked else None
    if is_masked and not lock:
        return None
    for total in totals:
        total.finish(lock)
    values = {output.var: _restored(output, x, rules) for output, x in zip(summed, results)}
    return Collected(values, {connection.name: own for connection, own in uploads.items()})


def _keys(hub: Hub, present: list[Connection], request: Message) -> list[SignedKey] | None:
    """A fresh key of each site, or `None` if one was dropped."""

    def ask(connection: Connection) -> SignedKey:
        key = connection.ask(request, "key").key
        try:  # Or the other sites would refuse the sum.
            is_its_own = masks.signer(key, connection.roster) == connection.name
        except wire.Refusal:
            is_its_own = False
        if not is_its_own:
            raise wire.Broken("sent a mask key that it has not signed")
        return key

    keys = hub.each(present, ask)
    return list(keys.values()) if len(keys) == len(present) else None


def _status(hub: Hub, present: list[Connection], scaled: int, rules: Rules) -> status.Status | None:
    """`None` if a site was dropped. It raises an error if any has failed."""
    keys = _keys(hub, present, Message(make_key=wire.EMPTY))
    if keys is None:
        return None
    numbers = np.zeros(status.size(scaled, len(present), rules), np.int64)
    total = _Total(numbers, Item.MASKED_SUM, rings.of(numbers, Item.MASKED_SUM))

    def ask(connection: Connection) -> None:
        connection.ask(Message(collect=Collect(keys=keys)), "status")
        total.add(connection)

    if len(hub.each(present, ask)) < len(present):
        return None
    total.finish(None)
    found = status.read(numbers, scaled, len(present))
    if min(found.outcomes) < 0 or sum(found.outcomes) != len(present):
        raise wire.Refusal(
            "The sites' masks don't cancel. Install the same version of tff-jax everywhere."
        )
    for failure, cause in _FAILURES.items():
        if count := found.outcomes[failure]:
            raise wire.Refusal(
                f"At {count} of the sites, {cause}. Only its operator is told which site it is, "
                "and why, since that could give the data away."
            )
    return found


def _restored(output: Output, total: np.ndarray, rules: Rules) -> np.ndarray:
    """The total of protected statistics in the program's type. Any other is that already."""
    if output.item.protection not in statistics.PROTECTED:
        return total
    spec = output.var.type_signature
    values = statistics.decoded(output.item.protection, total, spec.shape)
    if values is None:
        warnings.warn(
            f"The metric {output.var.name.split('.')[1]} is NaN wherever one of its counts has "
            f"fewer than {rules.people} people, or people from fewer than {rules.sites} sites; "
            "or where the examples' weights are far from 1.",
            stacklevel=1,
        )
        return np.full(spec.shape, np.nan, spec.dtype)
    return values.astype(spec.dtype)
