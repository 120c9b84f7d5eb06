"""The asynchronous executor, for `federated_language`'s `Executor` interface."""

from tff_jax_executor.api import XlaExecutor, XlaValue, to_representation_for_type

__all__ = ["XlaExecutor", "XlaValue", "to_representation_for_type"]
