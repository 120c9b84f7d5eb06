"""How a traced stage reads the rows of a column."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_jax_executor.values.examples import Gather
from tff_jax_executor.values.stores import Packed, Part


def pick(array: Any, index: Any) -> Any:
    if isinstance(array, Gather):
        return jnp.take(array.examples, pick(array.indexes, index), axis=0, mode="clip")
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: Any, rows: Any, index: Any) -> Any:
    """`array` with `rows` written from `index` on."""
    return lax.dynamic_update_slice_in_dim(array, rows, index, 0, allow_negative_indices=False)


class Rows(NamedTuple):
    """One sequence. Its length is a Python integer only where it is known while tracing."""

    packed: Packed
    start: Any
    length: Any

    @classmethod
    def of(cls, part: Part, length: Any) -> "Rows":
        return cls(Packed((part,)), np.int32(0), length)

    @property
    def is_empty(self) -> bool:
        return not self.packed.parts or (isinstance(self.length, int) and self.length == 0)

    def read(self, index: Any, function: Callable[[list[Any]], Any]) -> Any:
        """Calls `function` on the tensors of an element, tracing it for each kind of element."""
        parts, part_kinds, kinds, positions = self.packed
        row = self.start + index
        position = row if positions is None else pick(positions, row)

        def branch(part: Part) -> Callable[[], Any]:
            return lambda: function([None if a is None else pick(a, position) for a in part])

        if len(parts) == 1:
            return branch(parts[0])()
        return lax.switch(jnp.argmax(part_kinds == pick(kinds, row)), list(map(branch, parts)))


class Feed(NamedTuple):
    """A column, for the clients of one chunk."""

    packed: Packed
    starts: Any
    lengths: Any  # `None` for tensors, and an integer if it is static.

    def at(self, client: Any) -> Any:
        start = pick(self.starts, client)
        if self.lengths is None:
            return Rows(self.packed, start, 1).read(0, lambda tensors: tensors[0])
        length = self.lengths if isinstance(self.lengths, int) else pick(self.lengths, client)
        return Rows(self.packed, start, length)
