"""Execution contexts: where a call of a computation goes."""

import asyncio
import contextlib
import inspect
import threading
from typing import Any, Self

from federated_language import framework

from tff_jax_executor.default_context import DEFAULT
from tff_jax_executor.runtime import Runtime


class _Installable:
    """`with context:` makes it the current context of this thread."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._threads = threading.local()

    def __enter__(self) -> Self:
        stack = contextlib.ExitStack()
        stack.enter_context(framework.get_context_stack().install(self))
        vars(self._threads).setdefault("entered", []).append(stack)
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.entered.pop().close()


class LocalContext(_Installable, framework.SyncContext):
    """Runs on the calling thread, so it needs no event loop and disturbs none."""

    def invoke(self, comp: Any, arg: Any) -> Any:
        return self._runtime.invoke(comp, arg)


class AsyncLocalContext(_Installable, framework.AsyncContext):
    async def invoke(self, comp: Any, arg: Any) -> Any:
        if inspect.isawaitable(arg):
            arg = await arg
        return await asyncio.to_thread(self._runtime.invoke, comp, arg)


def current() -> Any:
    context = framework.get_context_stack().current
    if context is DEFAULT or isinstance(context, framework.RuntimeErrorContext):
        return DEFAULT.context
    return context


def current_runtime() -> Runtime:
    context = current()
    return (context if isinstance(context, _Installable) else DEFAULT.context)._runtime
