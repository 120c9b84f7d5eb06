"""Execution contexts: where a call of a computation goes."""

import asyncio
import contextlib
import inspect
import threading
from typing import Any, Self

from federated_language import framework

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


class _ProcessDefault(framework.SyncContext):
    """`federated_language` keeps a default for each thread; this one follows the process's."""

    context: Any = LocalContext(Runtime())

    def invoke(self, comp: Any, arg: Any) -> Any:
        return self.context.invoke(comp, arg)


_process_default = _ProcessDefault()


def install_default() -> None:
    if isinstance(framework.get_context_stack().current, framework.RuntimeErrorContext):
        framework.set_default_context(_process_default)


def set_default(context: LocalContext) -> None:
    _process_default.context = context
    framework.set_default_context(_process_default)


def current() -> Any:
    context = framework.get_context_stack().current
    if context is _process_default or isinstance(context, framework.RuntimeErrorContext):
        return _process_default.context
    return context


def current_runtime() -> Runtime:
    context = current()
    return (context if isinstance(context, _Installable) else _process_default.context)._runtime
