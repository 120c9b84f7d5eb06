"""Columns that only stand for values, which are at real sites."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import numpy as np

from tff_jax_executor.values.columns import Clients, Column, Value
from tff_jax_executor.values.stores import Store
from tff_jax_proto import structs
from tff_jax_proto.sites.circles import Rules

AWAY = (
    "These values are at the sites, and can't be read here. Pass them to a federated computation, "
    "inside the `with` of the sites' context and outside jax.jit and jax.grad."
)


@dataclasses.dataclass(eq=False)
class Source:
    """Something that each of these sites makes from its data."""

    sites: Sequence[str]
    about: dict[str, Any]  # As JSON. A site approves it together with the program.
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of this call alone.
    run: str = ""  # In one run, a site's data must not change.
    needs_all: bool = False
    answered: Sequence[str] = ()  # Those that took part, once a call has used it.
    rules: Rules = dataclasses.field(default_factory=Rules)  # The strictest of theirs.


@dataclasses.dataclass(eq=False, kw_only=True)
class Memory(Source):
    """What the sites kept in a run's earlier calls."""

    tokens: Sequence[int]  # Each names a site's memory. One with 0 gets the `first`.
    first: Sequence[np.ndarray]
    is_renewed: bool  # By the call's results for each client.


class _AtSites(Store):
    def __init__(self, types: list[fl.TensorType], source: Source, place: int) -> None:
        self.types, self.source, self.place = types, source, place
        self.shapes, self.kinds = [tuple(t.shape for t in types)], None

    def row(self, index: int) -> list[Any]:
        raise TypeError(AWAY)

    def reordered(self, order: tuple[int, ...]) -> Store:
        return _AtSites([self.types[i] for i in order], self.source, self.place)


def column(leaf: fl.Type, source: Source, place: int) -> Column:
    is_sequence, starts = isinstance(leaf, fl.SequenceType), np.arange(len(source.sites))
    store = _AtSites(structs.leaf_types(leaf.element if is_sequence else leaf), source, place)
    return Column(leaf, store, starts, np.ones_like(starts) if is_sequence else None)


def clients(member: fl.Type, source: Source, places: Sequence[int] | None) -> Clients:
    leaves = structs.leaf_types(member)
    pairs = zip(leaves, range(len(leaves)) if places is None else places)
    return Clients(member, len(source.sites), [column(leaf, source, at) for leaf, at in pairs])


def source_of(column: Column) -> Source | None:
    return column.store.source if isinstance(column.store, _AtSites) else None


def place_of(column: Column) -> int:
    """Among its source's columns."""
    assert isinstance(column.store, _AtSites)
    return column.store.place


def tokens_of(value: Clients) -> list[int] | None:
    """For results that stayed at the sites."""
    source = source_of(value.columns[0])
    return list(source.tokens) if isinstance(source, Memory) else None


def refuse(value: Value) -> None:
    if type(value) is tuple:
        for child in value:
            refuse(child)
    elif isinstance(value, Clients) and any(map(source_of, value.columns)):
        raise TypeError(AWAY)
