"""The classes of execution context, and how a call finds the current one."""

import contextlib
import inspect
import threading
from collections.abc import Coroutine
from typing import Any, Self

from federated_language import framework

from tff_jax._language.running.default_context import DEFAULT
from tff_jax_executor import api


class _Installable:
    """`with context:` makes it the current context of this thread."""

    def __init__(self, runtime: api.Runtime) -> None:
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

    def invoke(self, comp: framework.ConcreteComputation, arg: Any) -> Any:
        return self._runtime.invoke(comp, arg)


class AsyncLocalContext(_Installable, framework.AsyncContext):
    """Gives an awaitable for each call. An argument may be an awaitable too."""

    def invoke(self, comp: framework.ConcreteComputation, arg: Any) -> Coroutine[Any, Any, Any]:
        if inspect.isawaitable(arg):
            return self._invoke_later(comp, arg)
        return self._runtime.invoke_later(comp, arg)

    async def _invoke_later(self, comp: framework.ConcreteComputation, arg: Any) -> Any:
        return await self.invoke(comp, await arg)


def current() -> framework.SyncContext | framework.AsyncContext:
    """The context that this thread has entered, or else the default of the process."""
    context = framework.get_context_stack().current
    if context is DEFAULT or isinstance(context, framework.RuntimeErrorContext):
        return DEFAULT.context
    return context


def series(computation: framework.ConcreteComputation) -> api.Series | None:
    """A way to make many calls of `computation` in one launch, if the current context has one."""
    is_ours = isinstance(current(), LocalContext)
    return current_runtime().series(computation) if is_ours else None


def current_runtime() -> api.Runtime:
    """The runtime of the current context. If that isn't one of ours, it is the default's."""
    context = current()
    if not isinstance(context, _Installable):
        context = DEFAULT.context
    return context._runtime
