"""Lets an asynchronous call read its argument when it is made, and not when it is awaited."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


def read_now(read: Callable[[], Any], run: Callable[[Any], Result]) -> Coroutine[Any, Any, Result]:
    """Calls `read` at once, and returns a coroutine that calls `run` on its value, on a thread.

    An error from either is raised by the `await`.
    """
    try:
        return asyncio.to_thread(run, read())
    except Exception as error:
        return _raise(error)


async def _raise(error: Exception) -> Any:
    raise error
