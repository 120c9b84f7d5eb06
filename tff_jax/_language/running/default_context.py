"""The context that a thread uses when it has entered none. Installing it imports no JAX."""

import functools
from collections.abc import Callable
from typing import Any

from federated_language import framework


class _ProcessDefault(framework.SyncContext):
    """`federated_language` keeps a default for each thread; this one follows the process's."""

    create: Callable[[], framework.SyncContext]

    @functools.cached_property
    def context(self) -> framework.SyncContext:
        return self.create()

    def invoke(self, comp: framework.ConcreteComputation, arg: Any) -> Any:
        return self.context.invoke(comp, arg)


DEFAULT = _ProcessDefault()


def install(create: Callable[[], framework.SyncContext]) -> None:
    """`create` makes the default when it is first needed, unless one is chosen before."""
    DEFAULT.create = create
    if isinstance(framework.get_context_stack().current, framework.RuntimeErrorContext):
        framework.set_default_context(DEFAULT)


def choose(context: framework.SyncContext | framework.AsyncContext) -> None:
    """Makes `context` the default of every thread."""
    DEFAULT.context = context
    framework.set_default_context(DEFAULT)
