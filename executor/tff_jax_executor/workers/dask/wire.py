"""Values as they travel to a worker: arrays alone, with none of the user's classes.

Data that outlives a call is sent once, and travels as a `Resident` from then on.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tff_jax_executor.plan.graph import Var
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.examples import Batches, Examples
from tff_jax_executor.values.stores import ArrayStore, ListStore


@dataclasses.dataclass(frozen=True)
class Resident:
    place: int  # Among the share's residents.


@dataclasses.dataclass(frozen=True)
class SentColumn:
    store: Any
    starts: np.ndarray
    lengths: np.ndarray | None


class Parcel:
    """Hides its content from Dask, which would search it for keys and tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __sizeof__(self) -> int:
        """Dask weighs this against the gain of moving a task to another worker."""
        arrays = getattr(self.content, "parts", getattr(self.content, "array", self.content))
        return 64 + sum(x.nbytes for x in jax.tree.leaves(arrays) if isinstance(x, np.ndarray))


# Makes a store or examples resident. `None` means that the workers can't read them.
Keep = Callable[[ArrayStore | Examples], Resident | None]


def pack(value: Any, keep: Keep) -> Any:
    if not isinstance(value, Column):
        return np.asarray(value)
    store = value.store
    if isinstance(store, ArrayStore):
        return SentColumn(keep(store), value.starts, value.lengths)
    assert isinstance(store, ListStore)
    rows, lengths = value.rows(), value.lengths
    starts = np.arange(len(rows)) if lengths is None else np.cumsum(lengths) - lengths
    leaves = [_take(items, rows, keep) for items in store.leaves]
    return SentColumn((store.types, leaves), starts, lengths)


def _take(items: Any, rows: np.ndarray, keep: Keep) -> Any:
    if isinstance(items, list):
        return [np.asarray(items[row]) for row in rows.tolist()]
    if isinstance(items, Batches) and (resident := keep(items.examples)):
        return resident, items.indexes[rows]
    return np.asarray(items[rows])


def unpack(sent: Any, var: Var, residents: Sequence[Any]) -> Any:
    if not isinstance(sent, SentColumn):
        return sent
    store = sent.store
    if isinstance(store, Resident):
        store = residents[store.place]
    elif isinstance(store, tuple):
        types, items = store
        leaves = [Batches(residents[x[0].place], x[1]) if type(x) is tuple else x for x in items]
        store = ListStore(types, leaves)
    return Column(var.type_signature, store, sent.starts, sent.lengths)


def whole(column: Column) -> SentColumn:
    """A column that a worker made, to stay there or to go to the driver."""
    return SentColumn(column.store, column.starts, column.lengths)
