"""Reads a play, whose speeches are paragraphs under a line `ROLE:`. Each role is a client."""

import collections
import re
from collections.abc import Iterator

from tff_jax.data._dataset import Piece
from tff_jax.data.readers import base, text
from tff_jax.data.readers.base import Options, Source

LENGTH = 80
_ROLE = re.compile(r"(?:\A|\n)\n([^\n:]{1,60}):$", re.MULTILINE)


def is_play(sample: str) -> bool:
    """Whether the start of a text has two speeches."""
    return len(_ROLE.findall(_tidy_lines(sample))) >= 2


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    """Yields each role's examples: `x` is `LENGTH` characters, and `y` the character after each."""
    with text.open_text(source.path, options.encoding) as file:
        _title, *roles_and_speeches = _ROLE.split(_tidy_lines(file.read()))
    speeches = collections.defaultdict(list)
    for role, speech in zip(roles_and_speeches[::2], roles_and_speeches[1::2]):
        speeches[role.strip()].append(speech.strip())
    for role in speeches:
        windows = _windows("\n".join(speeches[role]))
        x = [window[:-1] for window in windows]
        y = [window[1:] for window in windows]
        yield Piece({"x": x, "y": y}, [role])


def _tidy_lines(content: str) -> str:
    """Removes stray spaces, and adds an empty first line so that a text may begin with a role."""
    return "\n" + "\n".join(map(base.tidy, content.splitlines()))


def _windows(spoken: str) -> list[str]:
    """Cuts a text into windows of `LENGTH + 1` characters. The last overlaps the one before."""
    last_start = len(spoken) - LENGTH - 1
    if last_start < 0:
        return []
    starts = [*range(0, last_start, LENGTH), last_start]
    return [spoken[start : start + LENGTH + 1] for start in starts]
