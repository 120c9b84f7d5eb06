"""Shortens lists and values for messages."""

from collections.abc import Iterable

_LISTED = 8
_LONGEST_VALUE = 28


def some(items: Iterable[str], most: int = _LISTED) -> str:
    """Joins the first few items, and says how many more there are."""
    items = list(items)
    listed = ", ".join(items[:most])
    if len(items) > most:
        return f"{listed} and {len(items) - most:,} more"
    return listed


def quoted(value: object) -> str:
    """Returns the `repr` of a value, with a long text cut short."""
    if isinstance(value, str) and len(value) > _LONGEST_VALUE:
        return repr(f"{value[: _LONGEST_VALUE - 3]}...")
    return repr(value)
