"""What the rule for one of PyTorch's operators may need beside its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

Sizes = Sequence[int]
Result = Any  # An array, or a tuple of them, as the operator gives.
Rules = dict[str, Callable[..., Result]]


class Context(NamedTuple):
    node: Any  # Of PyTorch's graph.
    key: Callable[[], jax.Array]
    # Given axes of the first argument: where it has real examples, if those lie along one of them.
    real: Callable[[Sizes], jax.Array | None]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result, or of the first of several."""
        result = self.node.meta["val"]
        return tuple((result[0] if isinstance(result, tuple | list) else result).shape)
