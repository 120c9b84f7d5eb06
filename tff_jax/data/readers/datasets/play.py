"""A play, in which each speech starts a paragraph with a line `ROLE:`. Each role is a client."""

import collections
import re
from collections.abc import Iterator

from tff_jax.data._dataset import Piece
from tff_jax.data.readers import base, text
from tff_jax.data.readers.base import Options, Source

LENGTH = 80
_ROLE = re.compile(r"(?:\A|\n)\n([^\n:]{1,60}):$", re.MULTILINE)


def is_play(sample: str) -> bool:
    return len(_ROLE.findall(_even(sample))) >= 2


def _even(content: str) -> str:
    return "\n" + "\n".join(map(base.tidy, content.splitlines()))


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    """`x` is `LENGTH` characters, and `y` the character after each. A role's last window overlaps
    the one before, and a role with less than one window has no examples."""
    with text.open_text(source.path, options.encoding) as file:
        _, *parts = _ROLE.split(_even(file.read()))
    speeches = collections.defaultdict(list)
    for role, speech in zip(parts[::2], parts[1::2]):
        speeches[role.strip()].append(speech.strip())
    for role, own in speeches.items():
        said = "\n".join(own)
        last = len(said) - LENGTH - 1
        starts = [*range(0, last, LENGTH), last] if last >= 0 else []
        windows = [said[start : start + LENGTH + 1] for start in starts]
        yield Piece({"x": [w[:-1] for w in windows], "y": [w[1:] for w in windows]}, [role])
