"""Values that stay on a device from one call to the next, as the rows of a few arrays.

A series of calls reads its arguments from rows and writes its results to other rows, in place. The
caller chooses the rows, so it can keep any earlier value for as long as it likes.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_jax_executor.values import arguments, buffers, held, results
from tff_jax_executor.values.devices import Target
from tff_jax_proto import structs

SPARE_ROW = 0  # Padding reads this row and writes to it, so it holds no value.
_MOST_SENT_BYTES = 512 << 20


class Pool:
    """Room for so many values of one type.

    Attributes:
        type_signature: That type.
        names: The path of each of its leaves.
        make_another: Makes an empty pool of the same form. It doesn't keep this one alive.
        size: The number of rows, with the spare one.
        arrays: By the number of a leaf in the type, that leaf of every row.
        fixed: By its number, each leaf that all rows have in common, such as a frozen weight.
        copies: By its number, a row that is also in arrays of its own.
    """

    def __init__(
        self, type_spec: fl.Type, size: int, target: Target, fixed: Collection[int] = ()
    ) -> None:
        self.type_signature = type_spec
        self.names = structs.leaf_names(type_spec)
        self.make_another = functools.partial(Pool, type_spec, size, target, fixed)
        self.size = size
        self.fixed: dict[int, Any] = dict.fromkeys(fixed)
        shapes = {
            number: jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype)
            for number, leaf in enumerate(structs.leaf_types(type_spec))
            if number not in fixed
        }
        self.arrays: dict[int, Any] = _zeros(shapes, target)
        self.copies: dict[int, dict[int, Any]] = {}
        self._target = target
        self._to_python = results.converter(type_spec, tensor=lambda tensor: tensor)

    def part(self, *paths: str) -> "Part":
        """Returns the fields at these paths, such as "weights.params", or else the whole value."""
        names = self.names
        if not paths:
            return Part(self, tuple(range(len(names))))
        leaves = [
            number
            for path in paths
            for number, name in enumerate(names)
            if f"{name}.".startswith(f"{path}.")
        ]
        return Part(self, tuple(leaves))

    def write(self, leaves: Sequence[int], rows: np.ndarray, columns: Sequence[Any]) -> None:
        """Stores each of `columns`, which has one leaf of several values, in these rows."""
        self.copies = {}
        stacked = {}
        for leaf, column in zip(leaves, columns, strict=True):
            if leaf not in self.fixed:
                stacked[leaf] = np.stack(column)
            elif held.of(column[0]):
                self.fixed[leaf] = column[0]
            else:
                with jax.enable_x64(True):
                    self.fixed[leaf] = jax.device_put(np.array(column[0]), self._target.device)
        if self._is_on_the_host:
            for leaf, values in stacked.items():
                self.arrays[leaf] = np.require(self.arrays[leaf], requirements="W")
                self.arrays[leaf][rows] = values
        else:
            with jax.enable_x64(True):
                self.arrays = _with_rows(self.arrays, rows, stacked)

    def value(self, row: int) -> Any:
        """Returns a copy of one row, in its Python containers. On an accelerator it stays there."""
        with jax.enable_x64(True):
            if row in self.copies:
                found = self.copies[row]
            elif self._is_on_the_host:
                found = {leaf: np.array(np.asarray(x)[row])[()] for leaf, x in self.arrays.items()}
            else:
                found = _row(self.arrays, np.int32(row))
            return self._assembled(found | self.fixed)

    def fetch(self, rows: np.ndarray) -> list[Any]:
        """Returns the values in these rows, with NumPy's arrays."""
        with jax.enable_x64(True):
            if self._is_on_the_host:
                found = {leaf: np.asarray(x)[rows] for leaf, x in self.arrays.items()}
            else:  # Each number of rows is compiled, so there are few such numbers.
                padded = np.resize(rows, buffers.bucket(len(rows)))
                found = jax.device_get(_rows(self.arrays, padded))
            return [
                self._assembled({leaf: x[place] for leaf, x in found.items()} | self.fixed)
                for place in range(len(rows))
            ]

    @property
    def _is_on_the_host(self) -> bool:
        """Whether NumPy can read the arrays where they are, which compiles nothing."""
        return self._target.is_cpu or all(isinstance(x, np.ndarray) for x in self.arrays.values())

    def _assembled(self, leaves: dict[int, Any]) -> Any:
        in_order = (leaves[number] for number in range(len(leaves)))
        return self._to_python(structs.unflatten(self.type_signature, in_order))


def _zeros(shapes: dict[int, jax.ShapeDtypeStruct], target: Target) -> dict[int, Any]:
    """Makes a pool's arrays. Sending small ones from the host is quicker than compiling."""
    total = sum(each.size * each.dtype.itemsize for each in shapes.values())
    if target.is_cpu or total <= _MOST_SENT_BYTES:
        return jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes)
    with jax.enable_x64(True):
        return target.jit(lambda: jax.tree.map(jnp.zeros_like, shapes))()


@jax.jit
def _row(arrays: dict[int, Any], row: Any) -> dict[int, Any]:
    return {leaf: lax.dynamic_index_in_dim(x, row, keepdims=False) for leaf, x in arrays.items()}


@jax.jit
def _rows(arrays: dict[int, Any], rows: Any) -> dict[int, Any]:
    return {leaf: x[rows] for leaf, x in arrays.items()}


@jax.jit
def _with_rows(arrays: dict[int, Any], rows: Any, values: dict[int, Any]) -> dict[int, Any]:
    return arrays | {leaf: arrays[leaf].at[rows].set(x) for leaf, x in values.items()}


class Part(NamedTuple):
    """Some leaves of a pool's values."""

    pool: Pool
    leaves: tuple[int, ...]

    @property
    def names(self) -> list[str]:
        """The path of each leaf."""
        return [self.pool.names[leaf] for leaf in self.leaves]

    def at(self, rows: Any) -> "PoolRows":
        return PoolRows(self, np.asarray(rows, np.int32))

    def write(self, rows: Any, values: Sequence[Any], type_spec: fl.Type) -> None:
        """Stores Python values in these rows. `type_spec` is a type with this part's leaves."""
        read = [structs.flatten(arguments.ingest(value, type_spec)) for value in values]
        if read:
            self.pool.write(self.leaves, np.asarray(rows, np.int32), list(zip(*read)))


class PoolRows(NamedTuple):
    """Where the calls of a series find one argument, or leave one result.

    A value at the server has a row for each call. One at the clients has a row for each client of
    each call.
    """

    part: Part
    rows: np.ndarray
