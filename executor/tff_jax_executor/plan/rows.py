"""How a traced stage reads and writes the rows of a column."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from tff_jax_executor.modules import groups
from tff_jax_executor.modules.groups import Active, Tensors
from tff_jax_executor.values.examples import Gather
from tff_jax_executor.values.stores import Packed, Part

Index = Any  # An int32 scalar, traced or known.


def pick(array: Any, index: Index) -> Any:
    if isinstance(array, Gather):
        return jnp.take(array.examples, pick(array.indexes, index), axis=0, mode="clip")
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: Any, rows: jax.Array, index: Index) -> Any:
    """`array` with `rows` written from `index` on."""
    return lax.dynamic_update_slice_in_dim(array, rows, index, 0, allow_negative_indices=False)


@custom_vmap
def put_shared(array: Any, row: jax.Array, index: Index) -> Any:
    """`array` with `row` at `index`, unless that is past its end.

    The clients of a group all write to the one array.
    """
    return array.at[index].set(row, mode="drop")


@put_shared.def_vmap
def _put_for_group(
    size: int, varies: Sequence[bool], array: Any, row: jax.Array, index: Index
) -> Any:
    return array.at[jnp.broadcast_to(index, size)].set(row, mode="drop"), False


class Rows(NamedTuple):
    """One sequence. Its length is a Python integer only where it is known while tracing."""

    packed: Packed
    start: Index
    length: Index

    @classmethod
    def of(cls, part: Part, length: Any) -> "Rows":
        return cls(Packed((part,)), np.int32(0), length)

    @property
    def is_empty(self) -> bool:
        return not self.packed.parts or (isinstance(self.length, int) and self.length == 0)

    def first(self) -> Tensors:
        """The first element, of a sequence whose elements are of one kind."""
        positions = self.packed.positions
        position = self.start if positions is None else pick(positions, self.start)
        return _row(self.packed.parts[0], position)

    def read(
        self,
        index: Index,
        function: Callable[[Tensors, Active], Tensors],
        like: Tensors,
        active: Active,
    ) -> Tensors:
        """Calls `function` on the tensors of an element, tracing it for each kind of element.

        `like` has the shapes of its results.
        """
        parts, part_kinds, kinds, positions = self.packed
        row = self.start + index
        position = row if positions is None else pick(positions, row)

        def branch(part: Part, active: Active) -> Tensors:
            return function(_row(part, position), active)

        if len(parts) == 1:
            return branch(parts[0], active)
        branches = [functools.partial(branch, part) for part in parts]
        return groups.switch(jnp.argmax(part_kinds == pick(kinds, row)), branches, like, active)


def _row(part: Part, position: Index) -> Tensors:
    return [None if array is None else pick(array, position) for array in part]


class Feed(NamedTuple):
    """A column, for the clients of one chunk."""

    packed: Packed
    starts: Any  # `None` if each client has the row at its own place.
    lengths: Any  # `None` for tensors, and an integer if it is static.

    def at(self, client: Index) -> Any:
        start = client if self.starts is None else pick(self.starts, client)
        if self.lengths is None:
            return Rows(self.packed, start, 1).first()[0]
        length = self.lengths if isinstance(self.lengths, int) else pick(self.lengths, client)
        return Rows(self.packed, start, length)
