"""Whom a site deals with on one connection: the server, the roster, and the sites of a call."""

import hmac
import os
from collections.abc import Sequence

from tff_jax._site.approvals import Policy
from tff_jax._site.journal import Journal
from tff_jax_proto.schemas import sites_pb2
from tff_jax_proto.schemas.sites_pb2 import Roster, SignedKey
from tff_jax_proto.sites import kits, masks, rosters, wire
from tff_jax_proto.sites.circles import Circle, Rules
from tff_jax_proto.sites.wire import Refusal

_NEW_KIT = "Have the authority run `tff-jax provision`, and give the server its new kit.json."


class Company:
    def __init__(self, kit: kits.Kit, policy: Policy, journal: Journal, server: str) -> None:
        """`server` is the fingerprint of the certificate whose key the server has."""
        self._kit = kit
        self._policy = policy
        self._journal = journal
        self._server = server
        self._presented = Roster()
        self._attempt: masks.Attempt | None = None
        self._secret = b""
        self._sites: list[str] = []
        self._last_use = (0, 0)

    def hear(self, roster: Roster) -> None:
        """Takes the server's roster, and keeps it if the authority has signed it as a newer one.

        A kit of version 1 has no roster, and keeps the first that it sees.
        """
        self._presented = roster
        own = self._kit.roster()
        is_signed = rosters.is_signed(roster, self._kit.authority)
        is_newer = is_signed and (own is None or roster.serial > own.serial)
        is_first = own is None and not roster.serial and roster.server == self._server
        if is_newer or is_first:
            self._journal.write("roster", serial=roster.serial, sites=sorted(roster.sites))
            kits.write_settings(self._kit.folder, self._kit.address, roster)

    def roster(self) -> Roster:
        """The one in the kit. It refuses a server that goes by another."""
        own = self._kit.roster()
        if own is None or rosters.digest(own) != rosters.digest(self._presented):
            is_older = own is not None and own.serial > self._presented.serial
            problem = "is older than its own" if is_older else "is not the one that it knows"
            raise Refusal(f"The server's roster {problem}. {_NEW_KIT}")
        if own.server != self._server:
            raise Refusal("The server's key has been replaced. Start the server with its new kit.")
        return own

    def deal_key(self) -> SignedKey:
        purpose = masks.purpose("deal", rosters.digest(self.roster()))
        self._attempt = masks.Attempt(self._kit, purpose)
        return self._attempt.signed

    def deal(self, deal: sites_pb2.Deal) -> list[bytes]:
        """Takes the sites' secret. The first site draws it, and returns it sealed for the rest."""
        attempt = self._attempt
        self._attempt = None  # A key is used once.
        if attempt is None:
            raise wire.Broken("asked for a deal without a fresh key")
        agreement = attempt.agree(deal.keys, self.roster())
        first, *others = agreement.sites
        is_first = first == agreement.own
        if is_first:
            self._secret = os.urandom(masks.KEY_BYTES)
        else:
            self._secret = masks.xor(deal.sealed, agreement.keys[first])
        self._sites = agreement.sites
        self._last_use = (0, 0)
        return [masks.xor(self._secret, agreement.keys[site]) for site in others if is_first]

    def circle(self, request: sites_pb2.Compute) -> Circle:
        """The sites of the last deal, with a secret that serves only this step."""
        use = request.turn, request.step
        if not self._secret or use <= self._last_use:
            raise wire.Broken("asked to compute without a fresh secret")
        self._last_use = use
        rules = Rules(request.rules.people, request.rules.sites)
        own = self._policy.rules
        if not (rules.are_sound and rules.people >= own.people and rules.sites >= own.sites):
            raise Refusal(f"It needs {own.people} people at {own.sites} sites behind a number.")
        secret = hmac.digest(self._secret, masks.purpose(request.digest, *use, *rules), "sha256")
        return Circle(secret, self._sites, self._sites.index(self._kit.name), rules)

    def check_enough(self, sites: Sequence[str]) -> None:
        """Refuses to mask a sum with too few others."""
        fewest = self._policy.min_sites
        missing = sorted(self.roster().sites.keys() - sites)
        if fewest is None and missing:
            raise Refusal(
                f"It masks a sum only among all the sites of its roster, and this one lacks "
                f"{', '.join(missing)}. To go on with fewer, start each site with --min-sites."
            )
        needed = max(fewest or Rules().sites, 2)
        if len(sites) < needed:
            raise Refusal(
                f"It masks a sum only among {needed} sites or more, and this one has {len(sites)}. "
                f"To allow that, start each site with --min-sites {len(sites)}."
            )
