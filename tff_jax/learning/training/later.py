"""Values that are still on the device, and are fetched only if someone reads them."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T", covariant=True)


class Later(Generic[_T]):
    """Stands for what `fetch` returns."""

    def __init__(self, fetch: Callable[[], _T]) -> None:
        self._fetch = fetch

    @functools.cached_property
    def value(self) -> _T:
        return self._fetch()


def now(value: _T | Later[_T]) -> _T:
    """Returns the value itself, whether or not it was left for later."""
    return value.value if isinstance(value, Later) else value


def is_at_hand(value: object) -> bool:
    """Whether `now` can give it without waiting for the device."""
    return not isinstance(value, Later) or "value" in vars(value)
