"""Prints users' text as text: a terminal would obey the control characters in it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from tff_jax._support.checks import printable
from tff_jax_proto.files import is_stream

_MAX_ERROR = 2000


def one_line(text: object) -> str:
    """Joins a message's lines, and leaves out the middle of a very long one."""
    line = printable(" ".join(str(text).split()))
    return line if len(line) <= _MAX_ERROR else f"{line[:1500]} ... {line[-500:]}"


def say(text: object) -> None:
    click.echo(printable(text))


def tell_written(out: Path, text: str) -> None:
    """Reports on a written file. If that is a stream, the text goes to stderr, apart from it."""
    click.echo(printable(text), err=is_stream(out))


def table(lines: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yields aligned lines, with the first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    for name, *cells in lines:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
