"""How a traced stage reads and writes the rows of a column. `values.stores` defines the terms."""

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
    """Returns `array[index]`."""
    if isinstance(array, Gather):
        return jnp.take(array.examples, pick(array.indexes, index), axis=0, mode="clip")
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def put(array: Any, rows: jax.Array, index: Index) -> Any:
    """Returns `array` with `rows` written from `index` on."""
    return lax.dynamic_update_slice_in_dim(array, rows, index, 0, allow_negative_indices=False)


@custom_vmap
def put_shared(array: Any, row: jax.Array, index: Index) -> Any:
    """Returns `array` with `row` at `index`, or unchanged if that is past its end.

    Under `vmap`, all the clients of a group write to the one array, and don't get a copy each.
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
        """Makes a sequence of the first `length` rows of `part`."""
        return cls(Packed((part,)), np.int32(0), length)

    @property
    def is_empty(self) -> bool:
        return not self.packed.parts or (isinstance(self.length, int) and self.length == 0)

    def first(self) -> Tensors:
        """Returns the first element, of a sequence whose elements are all of one kind."""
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
        """Calls `function` on the tensors of the element at `index`, and returns its results.

        The function is traced once for each kind of element. `like` has the shapes of its results.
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
    """A column as an argument of a compiled stage, for the clients of one chunk."""

    packed: Packed
    starts: Any  # Each client's first row, or `None` if client `i` has row `i`.
    lengths: Any  # Each client's length, one integer if it is static, or `None` for tensors.
    first: Any = None  # If the chunk is only some of these clients, the place of its first.

    @classmethod
    def of_rows(cls, array: Any) -> "Feed":
        """Makes a feed of tensors, in which client `i` has row `i` of `array`."""
        return cls(Packed(((array,),)), None, None)

    def after(self, count: Index) -> "Feed":
        """Returns the feed without its first `count` clients."""
        return self._replace(first=count if self.first is None else self.first + count)

    def at(self, client: Index) -> Any:
        """Returns one client's tensor, or its sequence as `Rows`."""
        if self.first is not None:
            client = self.first + client
        start = client if self.starts is None else pick(self.starts, client)
        if self.lengths is None:
            return Rows(self.packed, start, 1).first()[0]
        length = self.lengths if isinstance(self.lengths, int) else pick(self.lengths, client)
        return Rows(self.packed, start, length)
