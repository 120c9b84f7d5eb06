"""Notices, while a round is traced, the settings in it that were measured on the clients' data.

An optimizer is a closure within a closure, so it can't be looked for. It reports itself instead.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_found = contextvars.ContextVar[set[str] | None]("measured", default=None)


@contextlib.contextmanager
def noticing() -> Iterator[set[str]]:
    """Gives a set that gets what is reported meanwhile."""
    found: set[str] = set()
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)


def report(setting: str) -> None:
    """`setting` says what was measured, and how a private run can do without it."""
    found = _found.get()
    if found is not None:
        found.add(setting)
