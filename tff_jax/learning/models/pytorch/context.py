"""What the rule for one of PyTorch's operators may need beside its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

Sizes = Sequence[int]
Result = Any  # An array, or a tuple of them, as the operator gives.
Rules = dict[str, Callable[..., Result]]  # By the operator's name.


class Context(NamedTuple):
    """The first argument of each rule that is in a table `IN_CONTEXT`.

    Attributes:
        node: The operator's node in PyTorch's graph.
        key: Returns a random key for this node.
        real: Takes axes of the operator's first argument. If the batch's examples lie along one of
            them, it returns a mask that is false for the padding, and otherwise `None`.
    """

    node: Any
    key: Callable[[], jax.Array]
    real: Callable[[Sizes], jax.Array | None]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the operator's result, or of the first of several."""
        result = self.node.meta["val"]
        return tuple((result[0] if isinstance(result, tuple | list) else result).shape)
