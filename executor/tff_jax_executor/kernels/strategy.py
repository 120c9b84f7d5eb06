"""Chooses how a client stage runs on a device: in what sizes, and looped or vectorized.

Each choice follows from the call's own arguments and settings, so that runs repeat exactly.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import federated_language as fl

from tff_jax_executor.kernels import cohort
from tff_jax_executor.kernels.footprints import Footprint
from tff_jax_executor.kernels.kernels import Layout
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values.buffers import bucket
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Target
from tff_jax_executor.values.stores import ListStore

_CPU_CHUNK_BYTES, _GPU_CHUNK_BYTES = 8 << 20, 256 << 20
_GPU_SPARE_BYTES = 256 << 10
_SPARE_OUTPUT_BYTES = 1 << 20
# A group that works on this much keeps a GPU busy. Where lengths differ, a larger one would only
# make more clients wait for the longest.
_BUSY_BYTES = 12 << 30
_MAX_PADDING = 0.1  # Of the clients, where they take several groups.
# Each size of group is compiled, so there are few. Most cohorts that people choose are among them.
_GROUP_SIZES = (
    *(1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32, 40, 50, 64, 80),
    *(100, 128, 160, 200, 256, 320, 400, 512, 640, 800, 1024),
)


class Grouping(NamedTuple):
    """What a context knows about the groups that it wants."""

    size: int | None = None  # The user's limit.
    usual_cohort: int | None = None  # Groups are made for it, whatever size a call's cohort has.


def chunk_bytes(target: Target | None) -> int:
    """How much host data one call of a stage takes."""
    return _CPU_CHUNK_BYTES if target is None or target.is_cpu else _GPU_CHUNK_BYTES


def spare_bytes(target: Target) -> int:
    """The least room for a chunk's host data. On the CPU, what is never written costs nothing."""
    return _CPU_CHUNK_BYTES if target.is_cpu else _GPU_SPARE_BYTES


def group_bytes(target: Target) -> int:
    """The working memory that a vectorized group may use. A CPU runs its clients in a loop."""
    return target.memory // 2


def vectorizes(target: Target | None, grouping: Grouping) -> bool:
    return target is not None and (grouping.size > 1 if grouping.size else group_bytes(target) > 0)


def capacity(stage: Stage, inputs: Sequence[Column], clients: int) -> int:
    """The room for chunks of up to `clients` clients."""
    staged = [c for c in inputs if c.lengths is None and isinstance(c.store, ListStore)]
    per_client = sum(column.store.row_bytes() for column in staged)
    per_client += sum(_bytes(var.type_signature) for var in stage.tensors)
    return bucket(clients, min(_SPARE_OUTPUT_BYTES // max(per_client, 1), cohort.MAX_CLIENTS))


def rows(type_spec: fl.SequenceType, count: int) -> int:
    """The room for `count` elements that a stage gives out."""
    return bucket(count, _SPARE_OUTPUT_BYTES // max(_bytes(type_spec.element), 64))


def _bytes(type_spec: fl.Type) -> int:
    if isinstance(type_spec, fl.StructType):
        return sum(map(_bytes, type_spec))
    if not fl.array_shape_is_fully_defined(type_spec.shape):
        return _SPARE_OUTPUT_BYTES
    return math.prod(type_spec.shape) * type_spec.dtype.itemsize


def even_group(clients: int, limit: int, *, exact: bool = False) -> int:
    """The size of group, at most `limit`, that leaves few places empty.

    If `exact`, the same number of clients will come again, so the size need not be a usual one.
    """
    if clients <= limit:
        return clients if exact else min(next(n for n in _GROUP_SIZES if n >= clients), limit)
    sizes = range(limit, max(limit // 2, min(limit, 2)) - 1, -1)
    usual_first = sorted(sizes, key=lambda n: not (exact or n == limit or n in _GROUP_SIZES))
    size = min(usual_first, key=lambda n: max(-clients % n, clients * _MAX_PADDING))
    return math.ceil(clients / math.ceil(clients / size)) if exact else size


def grouped(
    layout: Layout,
    clients: int,
    limit: int | None,
    target: Target,
    grouping: Grouping,
    measure: Callable[[Layout], Footprint],
) -> tuple[Layout, Footprint]:
    """`layout` with groups for so many `clients`. They fit the memory, unless the user chose."""

    def attempt(limit: int) -> tuple[Layout, Footprint]:
        group = even_group(clients, limit, exact=grouping.usual_cohort is not None)
        footprint = measure(layout._replace(group=group)) if group > 1 else Footprint()
        if group == 1 or footprint.refusal:
            return layout._replace(ragged=False), footprint
        return layout._replace(group=group), footprint

    chosen, footprint = attempt(grouping.size or limit or cohort.MAX_CLIENTS)
    budget = min(group_bytes(target), _BUSY_BYTES) if layout.ragged else group_bytes(target)
    if grouping.size or footprint.bytes <= budget:
        return chosen, footprint
    return attempt(max(chosen.group * budget // footprint.bytes, 1))
