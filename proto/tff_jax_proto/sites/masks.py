"""Masks that cancel in a sum, after Bonawitz et al. (2017), with keys that are used once.

Each pair of sites agrees on a stream of numbers, which one adds and the other subtracts. The first
site also adds a *lock*, whose key it gives up only once the server has all the values. Without
that, an attempt that broke off halfway would give half a total, to subtract from the next one's.
That key is sealed with the key of a gate, which `status.py` describes.
"""

import hashlib
import hmac
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import x25519
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding

from tff_jax_proto.schemas.sites_pb2 import Roster, SignedKey
from tff_jax_proto.sites import kits, rosters, wire
from tff_jax_proto.sites.rings import Ring

KEY_BYTES = 32
_ZEROS = memoryview(bytes(wire.CHUNK_BYTES))


class Mask:
    def __init__(self, key: bytes, operation: Callable[..., Any]) -> None:
        """`operation` is `np.add` or `np.subtract`."""
        # With a processor's AES instructions, this is four times as fast as ChaCha20.
        self._stream = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()
        self._operation = operation

    def apply(self, piece: np.ndarray, ring: Ring) -> None:
        """In place, with the stream's next numbers."""
        noise = self._stream.update(_ZEROS[: len(piece) * ring.sent.itemsize])
        self._operation(piece, np.frombuffer(noise, ring.sent), out=piece)


def frames(numbers: np.ndarray, ring: Ring, masks: Sequence[Mask]) -> Iterator[bytes]:
    for place in ring.pieces(len(numbers)):
        piece = ring.encoded(numbers[place])
        for mask in masks:
            mask.apply(piece, ring)
        yield ring.packed(piece)


class Agreement(NamedTuple):
    """The keys that one site shares with each of the others."""

    own: str
    keys: dict[str, bytes]
    name: str  # Of this agreement. It is the same at each site, and is never that of another.

    @property
    def sites(self) -> list[str]:
        return sorted([self.own, *self.keys])

    def masks(self, use: bytes) -> list[Mask]:
        """They cancel only among sites that give the same `use`."""
        return [
            Mask(hmac.digest(key, use, "sha256"), np.add if self.own < site else np.subtract)
            for site, key in self.keys.items()
        ]


class Attempt:
    """One site's part in one agreement on keys."""

    def __init__(self, kit: kits.Kit, purpose: bytes) -> None:
        self._kit = kit
        self._secret = x25519.X25519PrivateKey.generate()
        key = self._secret.public_key().public_bytes_raw()
        self.signed = SignedKey(
            certificate=kit.certificate.public_bytes(Encoding.DER),
            key=key,
            purpose=purpose,
            signature=kit.key.sign(_statement(purpose, key), rosters.SIGNATURE),
        )

    def agree(self, given: Sequence[SignedKey], roster: Roster) -> Agreement:
        own = self._kit.name
        keys = dict(sorted((signer(each, roster), each.key) for each in given))
        if len(keys) < len(given) or keys.get(own) != self.signed.key:
            raise wire.Refusal("The mask keys lack this site's own, or have a site twice.")
        if any(each.purpose != self.signed.purpose for each in given):
            raise wire.Refusal(
                "Another site's mask key is for another program, run, round or roster, or for "
                "other broadcast values. The server must send every site the same."
            )
        everyone = hashlib.sha256(b"".join(keys.values())).digest()
        shared = {site: self._shared(key, everyone) for site, key in keys.items() if site != own}
        return Agreement(own, shared, everyone.hex())

    def _shared(self, key: bytes, everyone: bytes) -> bytes:
        secret = self._secret.exchange(x25519.X25519PublicKey.from_public_bytes(key))
        return HKDF(hashes.SHA256(), KEY_BYTES, everyone, self.signed.purpose).derive(secret)


def purpose(*parts: str | bytes | int) -> bytes:
    """A hash of all that a key is for."""
    return hashlib.sha256(repr(parts).encode()).digest()


def signer(signed: SignedKey, roster: Roster) -> str:
    """The site of the roster that made this key."""
    refusal = wire.Refusal("A mask key is not signed by a site of the roster.")
    try:
        certificate = x509.load_der_x509_certificate(signed.certificate)
        # Some keys would make any secret zero.
        key = x25519.X25519PublicKey.from_public_bytes(signed.key)
        x25519.X25519PrivateKey.generate().exchange(key)
        name = kits.name_in(certificate)
    except (x509.InvalidVersion, ValueError):
        raise refusal from None
    is_listed = roster.sites.get(name) == kits.fingerprint(certificate)
    statement = _statement(signed.purpose, signed.key)
    if not (is_listed and rosters.has_signed(certificate, statement, signed.signature)):
        raise refusal
    return name


def _statement(purpose: bytes, key: bytes) -> bytes:
    return b"tff-jax mask key " + key + purpose


def xor(first: bytes, second: bytes) -> bytes:
    """Seals a key with another that is used once, or unseals it."""
    if len(first) != KEY_BYTES or len(second) != KEY_BYTES:
        raise wire.Broken("sent a malformed key")
    return bytes(a ^ b for a, b in zip(first, second))
