"""Prints users' text as text: a terminal would obey the control characters in it."""

from typing import Any

import click

_MAX_ERROR = 900


def printable(text: Any) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def one_line(text: Any) -> str:
    line = printable(" ".join(str(text).split()))
    return line if len(line) <= _MAX_ERROR else f"{line[:600]} ... {line[-300:]}"


def say(text: Any) -> None:
    click.echo(printable(text))
