"""Texts that the server can read only if enough sites send the same one.

The sites derive a key from each text and from a secret that the server lacks, so it can't try a
guess. Each sends the text under that key, and one point of a line that passes through the key. Two
points give the line, and one says nothing. This follows STAR (Davidson et al., 2022).
"""

import collections
import hashlib
from collections.abc import Iterable, Iterator

from tff_jax_proto.sites.circles import Circle

_PRIME = 2**127 - 1
_TAG_BYTES = 8
_X_BYTES = 7
_KEY_BYTES = 16
_SHORTEST = 64  # Texts are padded to this, or to the next power of two, to hide their lengths.
_POINT = b"p"
_TEXT = b"t"


def sealed(text: str, circle: Circle) -> list[bytes]:
    """Two items for a sketch."""

    def number(purpose: str, size: int) -> int:
        return int.from_bytes(circle.derived(f"seal {purpose} {text}", size))

    key = number("key", 2 * _KEY_BYTES) % _PRIME
    slope = number("slope", 2 * _KEY_BYTES) % _PRIME if circle.rules.sites_of_a_text > 1 else 0
    x = number(f"point {circle.place}", _X_BYTES) | 1  # The key itself is at zero.
    y = (key + slope * x) % _PRIME
    content = text.encode()
    padded = content.ljust(max(_SHORTEST, 1 << len(content).bit_length()))
    point = x.to_bytes(_X_BYTES) + y.to_bytes(_KEY_BYTES)
    return [_POINT + _tag(key) + point, _TEXT + _tag(key) + _crypted(padded, key)]


def opened(items: Iterable[bytes]) -> Iterator[str]:
    """The texts that can be read among all the sites' items. None may end in a space."""
    points = collections.defaultdict(list)
    texts = {}
    for item in items:
        tag = item[1 : 1 + _TAG_BYTES]
        content = item[1 + _TAG_BYTES :]
        if item.startswith(_POINT):
            x = int.from_bytes(content[:_X_BYTES])
            y = int.from_bytes(content[_X_BYTES:])
            points[tag].append((x, y))
        else:
            texts[tag] = content
    for tag, own in points.items():
        key = _at_zero(own)
        if _tag(key) == tag:
            yield _crypted(texts[tag], key).rstrip(b" ").decode()


def _at_zero(points: list[tuple[int, int]]) -> int:
    """Where the line through the points begins. That through one point is taken to be level."""
    (x, y), *others = points
    if not others:
        return y
    other_x, other_y = others[0]
    slope = (other_y - y) * pow(other_x - x, -1, _PRIME)
    return (y - slope * x) % _PRIME


def _tag(key: int) -> bytes:
    return hashlib.sha256(b"tag" + key.to_bytes(_KEY_BYTES)).digest()[:_TAG_BYTES]


def _crypted(content: bytes, key: int) -> bytes:
    stream = hashlib.shake_256(b"stream" + key.to_bytes(_KEY_BYTES)).digest(len(content))
    return bytes(a ^ b for a, b in zip(content, stream))
