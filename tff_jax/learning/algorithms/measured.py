"""Finds the settings of a round that were measured on the clients' data.

A suggested learning rate is such a setting, and a private run's epsilon would not cover it. The
rate is hidden in an optimizer's closures, so the optimizer reports it while the round is traced.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_found = contextvars.ContextVar[set[str] | None]("measured", default=None)


@contextlib.contextmanager
def noticing() -> Iterator[set[str]]:
    """Gives a set that collects what is reported inside the `with` block."""
    found: set[str] = set()
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)


def report(setting: str) -> None:
    """Reports a setting. The text says what was measured, and how a private run does without."""
    found = _found.get()
    if found is not None:
        found.add(setting)
