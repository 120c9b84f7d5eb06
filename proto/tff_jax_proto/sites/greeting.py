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

# The keys in gRPC's metadata.
_PROTOCOL_KEY = "tff-jax-protocol"
_NONCE_KEY = "tff-jax-nonce"
_PEOPLE_KEY = "tff-jax-people"
_SITES_KEY = "tff-jax-sites"


class Hello(NamedTuple):
    """What a site says as it dials, in gRPC's metadata."""

    nonce: str  # The server signs it, to show that it has its key now.
    rules: Rules

    @classmethod
    def of(cls, rules: Rules) -> "Hello":
        """Makes a greeting with a new nonce."""
        return cls(secrets.token_hex(16), rules)

    def metadata(self) -> list[tuple[str, str]]:
        """Returns the greeting as gRPC sends it."""
        return [
            (_PROTOCOL_KEY, str(PROTOCOL)),
            (_NONCE_KEY, self.nonce),
            (_PEOPLE_KEY, str(self.rules.people)),
            (_SITES_KEY, str(self.rules.sites)),
        ]


def heard(metadata: Iterable[tuple[str, str | bytes]]) -> Hello | None:
    """Reads a site's greeting. Returns `None` if it is malformed, or of another protocol."""
    given = dict(metadata)
    try:
        protocol = given[_PROTOCOL_KEY]
        nonce = given[_NONCE_KEY]
        rules = Rules(int(given[_PEOPLE_KEY]), int(given[_SITES_KEY]))
    except (KeyError, ValueError):
        return None
    if protocol != str(PROTOCOL) or not rules.are_sound:
        return None
    return Hello(str(nonce), rules)


def welcome(server: kits.Kit, roster: Roster, site: str, hello: Hello) -> Welcome:
    """Returns the server's answer to a site's greeting."""
    return Welcome(
        protocol=PROTOCOL,
        roster=roster,
        certificate=server.certificate.public_bytes(Encoding.DER),
        signature=server.key.sign(_challenge(site, hello), rosters.SIGNATURE),
    )


def server_in(welcome: Welcome, site: str, hello: Hello) -> str:
    """Checks a welcome, and returns the fingerprint of the server's certificate.

    TLS has seen that certificate too, but gRPC doesn't show it to the side that dials.
    """
    try:
        certificate = x509.load_der_x509_certificate(welcome.certificate)
    except (ValueError, x509.InvalidVersion):
        raise wire.Broken("sent a malformed certificate") from None
    if not rosters.has_signed(certificate, _challenge(site, hello), welcome.signature):
        raise wire.Broken("sent a certificate whose key it doesn't have")
    return kits.fingerprint(certificate)


def _challenge(site: str, hello: Hello) -> bytes:
    """Returns what the server signs. It names the site, so it serves no other's connection."""
    return f"tff-jax welcome {site} {hello.nonce}".encode()
