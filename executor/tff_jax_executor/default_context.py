"""The context that a thread uses when it has entered none. Installing it imports no JAX."""

from typing import Any

from federated_language import framework


class _ProcessDefault(framework.SyncContext):
    """`federated_language` keeps a default for each thread; this one follows the process's."""

    chosen: Any = None

    @property
    def context(self) -> Any:
        if self.chosen is None:
            from tff_jax_executor.contexts import LocalContext
            from tff_jax_executor.runtime import Runtime

            self.chosen = LocalContext(Runtime())
        return self.chosen

    def invoke(self, comp: Any, arg: Any) -> Any:
        return self.context.invoke(comp, arg)


DEFAULT = _ProcessDefault()


def install() -> None:
    if isinstance(framework.get_context_stack().current, framework.RuntimeErrorContext):
        framework.set_default_context(DEFAULT)


def choose(context: framework.SyncContext) -> None:
    DEFAULT.chosen = context
    framework.set_default_context(DEFAULT)
