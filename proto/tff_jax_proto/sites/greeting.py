"""How a connection begins: each side names its protocol, and the server shows whose key it has."""

import secrets
from collections.abc import Iterable
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tff_jax_proto.schemas.sites_pb2 import Roster, Welcome
from tff_jax_proto.sites import kits, rosters, wire
from tff_jax_proto.sites.circles import Rules

# Raise it whenever a message, a mask, a ring or a survey's answer changes its bytes or its meaning.
# `tests/proto/sites/test_protocol.py` notices that.
PROTOCOL = 2

_KEYS = "tff-jax-protocol", "tff-jax-nonce", "tff-jax-people", "tff-jax-sites"


class Hello(NamedTuple):
    """What a site says as it dials, in gRPC's metadata."""

    nonce: str
    rules: Rules

    @classmethod
    def of(cls, rules: Rules) -> "Hello":
        return cls(secrets.token_hex(16), rules)

    def metadata(self) -> list[tuple[str, str]]:
        return list(zip(_KEYS, map(str, [PROTOCOL, self.nonce, *self.rules])))


def heard(metadata: Iterable[tuple[str, str | bytes]]) -> Hello | None:
    """Returns `None` for a site of another protocol."""
    given = dict(metadata)
    try:
        protocol, nonce, people, sites = (given[key] for key in _KEYS)
        rules = Rules(int(people), int(sites))
    except (KeyError, ValueError):
        return None
    return Hello(str(nonce), rules) if protocol == str(PROTOCOL) and rules.are_sound else None


def welcome(server: kits.Kit, roster: Roster, site: str, hello: Hello) -> Welcome:
    return Welcome(
        protocol=PROTOCOL,
        roster=roster,
        certificate=server.certificate.public_bytes(Encoding.DER),
        signature=server.key.sign(_challenge(site, hello), rosters.SIGNATURE),
    )


def server_in(welcome: Welcome, site: str, hello: Hello) -> str:
    """The fingerprint of the server's certificate, which gRPC doesn't tell the side that dials."""
    try:
        certificate = x509.load_der_x509_certificate(welcome.certificate)
    except (ValueError, x509.InvalidVersion):
        raise wire.Broken("sent a malformed certificate") from None
    if not rosters.has_signed(certificate, _challenge(site, hello), welcome.signature):
        raise wire.Broken("sent a certificate whose key it doesn't have")
    return kits.fingerprint(certificate)


def _challenge(site: str, hello: Hello) -> bytes:
    """With the site's name in it, one site can't have the server sign for another's connection."""
    return f"tff-jax welcome {site} {hello.nonce}".encode()
