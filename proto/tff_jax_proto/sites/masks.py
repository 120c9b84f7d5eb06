"""Masks that cancel in a sum, after Bonawitz et al. (2017), with keys that are used once.

Each pair of sites agrees on a stream of numbers, which one adds and the other subtracts. The first
site also adds a *lock*, whose key it gives up only once the server has all the values. Without
that, an attempt that broke off halfway would give half a total, to subtract from the next one's.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding

from tff_jax_proto.schemas.sites_pb2 import SignedKey
from tff_jax_proto.sites import kits, wire
from tff_jax_proto.sites.rings import Ring

KEY_BYTES = 32
_SIGNATURE = ec.ECDSA(hashes.SHA256())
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
        piece = ring.encoded(numbers[place]) if masks else numbers[place]
        for mask in masks:
            mask.apply(piece, ring)
        yield ring.packed(piece)


class Attempt:
    """One site's part in one attempt at a stage's sums."""

    def __init__(self, kit: kits.Kit, digest: str, step: int) -> None:
        self._kit, self._purpose = kit, purpose(digest, step)
        self._secret = x25519.X25519PrivateKey.generate()
        key = self._secret.public_key().public_bytes_raw()
        self.signed = SignedKey(
            certificate=kit.certificate.public_bytes(Encoding.DER),
            key=key,
            signature=kit.key.sign(self._purpose + key, _SIGNATURE),
        )

    def agree(self, given: Sequence[SignedKey]) -> tuple[list[str], list[Mask], bytes | None]:
        """Who takes part, this site's masks, and the lock's key if it is this site's."""
        own = self._kit.name
        keys = dict(sorted((signer(x, self._kit.authority, self._purpose), x.key) for x in given))
        if len(keys) < len(given) or keys.get(own) != self.signed.key:
            raise wire.Refusal("The mask keys lack this site's own, or have a site twice.")
        everyone = hashlib.sha256(b"".join(keys.values())).digest()
        masks = [
            Mask(self._shared(key, everyone), np.add if own < name else np.subtract)
            for name, key in keys.items()
            if name != own
        ]
        lock = os.urandom(KEY_BYTES) if own == min(keys) else None
        return list(keys), [*masks, Mask(lock, np.add)] if lock else masks, lock

    def _shared(self, key: bytes, everyone: bytes) -> bytes:
        secret = self._secret.exchange(x25519.X25519PublicKey.from_public_bytes(key))
        return HKDF(hashes.SHA256(), KEY_BYTES, everyone, self._purpose).derive(secret)


def purpose(digest: str, step: int) -> bytes:
    return f"tff-jax mask key {digest} {step} ".encode()


def signer(signed: SignedKey, authority: x509.Certificate, purpose: bytes) -> str:
    """The site that made this key for this purpose."""
    try:
        certificate = x509.load_der_x509_certificate(signed.certificate)
        kits.verify_site(certificate, authority)
        public: Any = certificate.public_key()
        public.verify(signed.signature, purpose + signed.key, _SIGNATURE)
        # Some keys would make any secret zero.
        key = x25519.X25519PublicKey.from_public_bytes(signed.key)
        x25519.X25519PrivateKey.generate().exchange(key)
    except (InvalidSignature, x509.InvalidVersion, ValueError):
        raise wire.Refusal("A mask key is not signed by a site of this authority.") from None
    return kits.name_in(certificate)
