"""The roster: the authority's signed list of the server and the sites, with a serial number."""

import hashlib
import json
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from tff_jax_proto.schemas.sites_pb2 import Roster

SIGNATURE = ec.ECDSA(hashes.SHA256())


def digest(roster: Roster) -> bytes:
    """Returns a hash of all of the roster but its signature."""
    content = ["tff-jax roster", roster.serial, roster.server, sorted(roster.sites.items())]
    return hashlib.sha256(json.dumps(content).encode()).digest()


def signed(roster: Roster, key: ec.EllipticCurvePrivateKey) -> Roster:
    """Returns a copy of the roster with the signature of `key`."""
    signature = key.sign(digest(roster), SIGNATURE)
    return Roster(
        serial=roster.serial, server=roster.server, sites=roster.sites, signature=signature
    )


def is_signed(roster: Roster, authority: x509.Certificate) -> bool:
    """Whether the authority has signed just this roster."""
    return has_signed(authority, digest(roster), roster.signature)


def has_signed(certificate: x509.Certificate, content: bytes, signature: bytes) -> bool:
    """Whether the owner of the certificate made this signature of the content."""
    public: Any = certificate.public_key()
    try:
        public.verify(signature, content, SIGNATURE)
    except (InvalidSignature, TypeError):  # A key of another kind takes other arguments.
        return False
    return True


def to_json(roster: Roster) -> dict[str, Any]:
    """Returns the roster as `kit.json` stores it."""
    return {
        "serial": roster.serial,
        "server": roster.server,
        "sites": dict(sorted(roster.sites.items())),
        "signature": roster.signature.hex(),
    }


def from_json(content: dict[str, Any]) -> Roster:
    """Reads what `to_json` gave, without checking the signature."""
    return Roster(
        serial=content["serial"],
        server=content["server"],
        sites=content["sites"],
        signature=bytes.fromhex(content["signature"]),
    )
