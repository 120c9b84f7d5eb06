"""Decides which sites take part in a call, and waits for those that are needed."""

import functools
import logging
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_jax_executor.workers.sites.hub import Connection, Hub
from tff_jax_proto.schemas.sites_pb2 import Message, Roster
from tff_jax_proto.sites import streams, wire

_log = logging.getLogger("tff_jax")
_QUIET_SECONDS = 10  # Of waiting, before the user is told for whom.


class Offer(NamedTuple):
    digest: str
    terms: bytes
    program: bytes


class Attendance:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._excused: set[tuple[str, str]] = set()  # Who wasn't waited for again, and why not.
        self._left_out: set[str] = set()
        self._unapproved: dict[str, str] = {}

    def gather(
        self, offer: Offer, names: Sequence[str], needed: int, deadline: float
    ) -> list[Connection]:
        """Those that are ready to run the program.

        It waits for any that are needed; and once, for each that has yet to connect or approve.
        """
        hub, ready, tell_at = self._hub, set[Connection](), time.monotonic() + _QUIET_SECONDS
        while True:
            connected = hub.connected(names)
            unasked = [each for each in connected if each not in ready]
            answers = hub.each(unasked, functools.partial(_offer, offer, hub.roster()))
            ready.update(connection for connection, agrees in answers.items() if agrees)
            present = [c for c in connected if c in ready and not c.closed.is_set()]
            self._unapproved = {c.name: offer.digest for c, agrees in answers.items() if not agrees}
            missing = [name for name in names if name not in {c.name for c in present}]
            fresh = (n for n in missing if n in self._unapproved or not hub.absence(n))
            awaited = {(name, self._why(name)) for name in fresh} - self._excused
            is_late = time.monotonic() > deadline
            if len(present) >= needed and (is_late or not awaited):
                self._excused |= awaited
                return present
            if is_late:
                raise self.too_few(names, present, needed)
            if time.monotonic() > tell_at:
                tell_at, left = np.inf, deadline - time.monotonic()
                _log.warning("Waiting up to %.0f s: %s.", left, self._reasons(missing))
            time.sleep(streams.POLL_SECONDS)

    def too_few(self, names: Sequence[str], present: list[Connection], needed: int) -> OSError:
        missing = [name for name in names if name not in {c.name for c in present}]
        return ConnectionError(
            f"This needs {needed} of the sites, and {self._reasons(missing)}. See to those, or "
            "raise the timeout, and try again. A run goes on from its last round. To do without a "
            "site, give --min-sites to the server and to each of the others."
        )

    def note(self, names: Sequence[str], present: Sequence[str]) -> None:
        """Warns of each absence once."""
        self._left_out.difference_update(present)
        for name in sorted(set(names) - set(present) - self._left_out):
            self._left_out.add(name)
            warnings.warn(
                f"Going on without the site {name}, which {self._why(name)}.", stacklevel=2
            )

    def _why(self, name: str) -> str:
        if name in self._unapproved:
            return f"has not approved the program {self._unapproved[name]}"
        return self._hub.absence(name) or f"has not connected to {self._hub.kit.address}"

    def _reasons(self, names: Sequence[str]) -> str:
        alike: dict[str, list[str]] = {}
        for name in names:
            alike.setdefault(self._why(name), []).append(name)
        return "; ".join(
            f"{', '.join(own)} {_plural(why) if len(own) > 1 else why}"
            for why, own in alike.items()
        )


def _plural(why: str) -> str:
    verb, _, rest = why.partition(" ")
    return f"{ {'has': 'have', 'was': 'were'}.get(verb, verb) } {rest}"


def _offer(offer: Offer, roster: Roster, connection: Connection) -> bool:
    """Whether the site has approved it."""
    message = Message(offer=offer.digest, roster=None if roster == connection.roster else roster)
    connection.roster = roster
    answer = connection.ask(message, "done", "unapproved", "unknown")
    if wire.kind(answer) == "unknown":
        arrays = [np.frombuffer(content, np.uint8) for content in (offer.terms, offer.program)]
        answer = connection.ask(message, "done", "unapproved", arrays=arrays)
    return wire.kind(answer) == "done"
