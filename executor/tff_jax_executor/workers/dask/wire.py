"""Values as they travel to a worker: arrays alone, with none of the user's classes.

Data that outlives a call is sent once, and travels as a `Resident` from then on.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_jax_executor.plan.graph import Var
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.examples import Batches, Examples
from tff_jax_executor.values.stores import ArrayStore, ListStore


@dataclasses.dataclass(frozen=True)
class Resident:
    """Stands for data that the worker already has."""

    place: int  # In the shard's list of residents.


@dataclasses.dataclass(frozen=True)
class SentColumn:
    """A `Column` without its type, which the receiver knows from the plan."""

    store: Any  # A `Resident`, a `_SentRows`, or a store itself.
    starts: np.ndarray
    lengths: np.ndarray | None


class _SentRows(NamedTuple):
    """The rows that a column takes from a `ListStore`."""

    types: Any
    leaves: list[Any]  # For each tensor of a row: its arrays, or a `_SentBatches`.


class _SentBatches(NamedTuple):
    """Batches as indexes into examples that the worker already has."""

    examples: Resident
    indexes: np.ndarray


class Parcel:
    """Hides its content from Dask, which would search it for keys and tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __sizeof__(self) -> int:
        """Its bytes, which Dask weighs against the gain of moving a task to another worker."""
        # Resident data has its arrays in `parts` or in `array`. Anything else is a pytree of them.
        arrays = getattr(self.content, "parts", getattr(self.content, "array", self.content))
        return 64 + sum(x.nbytes for x in jax.tree.leaves(arrays) if isinstance(x, np.ndarray))


# Makes a store or examples resident. It returns `None` if the workers can't read them.
Keep = Callable[[ArrayStore | Examples], Resident | None]


def pack(value: Any, keep: Keep) -> Any:
    """A tensor or a column in the form in which it travels."""
    if not isinstance(value, Column):
        return np.asarray(value)
    store = value.store
    if isinstance(store, ArrayStore):
        return SentColumn(keep(store), value.starts, value.lengths)

    assert isinstance(store, ListStore)
    rows = value.rows()
    lengths = value.lengths
    starts = np.arange(len(rows)) if lengths is None else np.cumsum(lengths) - lengths
    leaves = [_packed_rows(items, rows, keep) for items in store.leaves]
    return SentColumn(_SentRows(store.types, leaves), starts, lengths)


def whole(column: Column) -> SentColumn:
    """Packs a column that a worker made, with all its store, to stay or to go to the driver."""
    return SentColumn(column.store, column.starts, column.lengths)


def unpack(sent: Any, var: Var, residents: Sequence[Any]) -> Any:
    """The inverse of `pack` and `whole`. `residents` has the data that each `Resident` means."""
    if not isinstance(sent, SentColumn):
        return sent
    store = sent.store
    if isinstance(store, Resident):
        store = residents[store.place]
    elif isinstance(store, _SentRows):
        store = ListStore(store.types, [_unpacked_rows(leaf, residents) for leaf in store.leaves])
    return Column(var.type_signature, store, sent.starts, sent.lengths)


def _packed_rows(items: Any, rows: np.ndarray, keep: Keep) -> Any:
    if isinstance(items, list):
        return [np.asarray(items[row]) for row in rows.tolist()]
    if isinstance(items, Batches) and (resident := keep(items.examples)):
        return _SentBatches(resident, items.indexes[rows])
    return np.asarray(items[rows])


def _unpacked_rows(sent: Any, residents: Sequence[Any]) -> Any:
    if isinstance(sent, _SentBatches):
        return Batches(residents[sent.examples.place], sent.indexes)
    return sent
