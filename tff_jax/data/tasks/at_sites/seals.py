"""Texts that the server can read only if two sites send the same one.

The sites derive a key from each text and from a secret that the server lacks, so it can't try a
guess. Each sends the text under that key, and one point of a line whose value at zero is the key.
Two points give the line, and one says nothing. This follows STAR (Davidson et al., 2022).
"""

import collections
import hashlib
from collections.abc import Iterable, Iterator

from tff_jax_proto.sites.circles import Circle

_PRIME = 2**127 - 1
_KEY_BYTES = 16
_X_BYTES = 7
_MIN_LENGTH = 64  # Texts are padded to this, or to the next power of two, to hide their lengths.

# An item is one of these two bytes, a tag that tells which key it belongs to, and its content.
_POINT = b"p"
_CIPHERTEXT = b"t"
_TAG_BYTES = 8


def sealed(text: str, circle: Circle) -> list[bytes]:
    """Returns the two items that a site lists for a text: its point, and the encrypted text.

    The text must not end in a space, since it is padded with those.
    """

    def derive(purpose: str, size: int) -> int:
        return int.from_bytes(circle.derived(f"seal {purpose} {text}", size))

    key = derive("key", 2 * _KEY_BYTES) % _PRIME
    slope = 0  # Where the rules ask for only one site, one point must give the key.
    if circle.rules.sites_of_a_text > 1:
        slope = derive("slope", 2 * _KEY_BYTES) % _PRIME
    x = derive(f"point {circle.place}", _X_BYTES) | 1  # It is never zero, where the key is.
    y = (key + slope * x) % _PRIME
    point = x.to_bytes(_X_BYTES) + y.to_bytes(_KEY_BYTES)
    plaintext = text.encode()
    padded = plaintext.ljust(max(_MIN_LENGTH, 1 << len(plaintext).bit_length()))
    return [_POINT + _tag(key) + point, _CIPHERTEXT + _tag(key) + _xor_with_stream(padded, key)]


def opened(items: Iterable[bytes]) -> Iterator[str]:
    """Yields the texts that can be read from all the sites' items together."""
    points_by_tag = collections.defaultdict(list)
    ciphertexts = {}
    for item in items:
        tag = item[1 : 1 + _TAG_BYTES]
        content = item[1 + _TAG_BYTES :]
        if item.startswith(_POINT):
            x = int.from_bytes(content[:_X_BYTES])
            y = int.from_bytes(content[_X_BYTES:])
            points_by_tag[tag].append((x, y))
        else:
            ciphertexts[tag] = content
    for tag, points in points_by_tag.items():
        key = _intercept(points)
        if _tag(key) == tag:  # Too few points give a wrong key.
            yield _xor_with_stream(ciphertexts[tag], key).rstrip(b" ").decode()


def _intercept(points: list[tuple[int, int]]) -> int:
    """Returns the value at zero of the line through the points. With one point it is level."""
    (x, y), *others = points
    if not others:
        return y
    other_x, other_y = others[0]
    slope = (other_y - y) * pow(other_x - x, -1, _PRIME)
    return (y - slope * x) % _PRIME


def _tag(key: int) -> bytes:
    return hashlib.sha256(b"tag" + key.to_bytes(_KEY_BYTES)).digest()[:_TAG_BYTES]


def _xor_with_stream(content: bytes, key: int) -> bytes:
    """Encrypts or decrypts. A key serves only one text, so its stream needs no nonce."""
    stream = hashlib.shake_256(b"stream" + key.to_bytes(_KEY_BYTES)).digest(len(content))
    return bytes(a ^ b for a, b in zip(content, stream))
