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

_CPU_CHUNK_BYTES = 8 << 20
_GPU_CHUNK_BYTES = 256 << 20
_GPU_SPARE_BYTES = 256 << 10
_SPARE_OUTPUT_BYTES = 1 << 20  # Outputs up to this size all get the same buffer.
# A group that works on this much keeps a GPU busy. Where lengths differ, a larger one would only
# make more clients wait for the longest.
_BUSY_BYTES = 12 << 30
_MAX_PADDING = 0.1  # The acceptable padding, as a fraction of clients who take several groups.
# Each size of group is compiled, so there are few. Most cohorts that people choose are among them.
_GROUP_SIZES = (
    *(1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 32, 40, 50, 64, 80),
    *(100, 128, 160, 200, 256, 320, 400, 512, 640, 800, 1024),
)


class Grouping(NamedTuple):
    """A context's settings for vectorizing clients."""

    size: int | None = None  # The user's limit on a group.
    usual_cohort: int | None = None  # If set, groups suit this size of cohort, and not each call's.


def chunk_bytes(target: Target | None) -> int:
    """Returns the most host data that one call of a stage takes."""
    return _CPU_CHUNK_BYTES if target is None or target.is_cpu else _GPU_CHUNK_BYTES


def spare_bytes(target: Target) -> int:
    """Returns the size of the smallest buffer for a chunk's host data.

    It can be large on the CPU, where memory that is never written costs nothing.
    """
    return _CPU_CHUNK_BYTES if target.is_cpu else _GPU_SPARE_BYTES


def group_bytes(target: Target) -> int:
    """Returns the working memory that a group may use. That is zero on a CPU, which loops."""
    return target.memory // 2


def vectorizes(target: Target | None, grouping: Grouping) -> bool:
    """Whether to run clients in groups: as the user asked, and otherwise on an accelerator."""
    if target is None:
        return False
    if grouping.size:
        return grouping.size > 1
    return group_bytes(target) > 0


def capacity(stage: Stage, inputs: Sequence[Column], clients: int) -> int:
    """Returns the `Layout.capacity` for chunks of up to `clients` clients."""
    staged = [c for c in inputs if c.lengths is None and isinstance(c.store, ListStore)]
    per_client = sum(column.store.row_bytes() for column in staged)
    per_client += sum(_bytes(var.type_signature) for var in stage.tensors)
    return bucket(clients, min(_SPARE_OUTPUT_BYTES // max(per_client, 1), cohort.MAX_CLIENTS))


def rows(type_spec: fl.SequenceType, count: int) -> int:
    """Returns the size of the buffer for `count` elements of an output sequence."""
    return bucket(count, _SPARE_OUTPUT_BYTES // max(_bytes(type_spec.element), 64))


def _bytes(type_spec: fl.Type) -> int:
    """Returns the size of a value. One of unknown shape counts as too large for spare rows."""
    if isinstance(type_spec, fl.StructType):
        return sum(map(_bytes, type_spec))
    if not fl.array_shape_is_fully_defined(type_spec.shape):
        return _SPARE_OUTPUT_BYTES
    return math.prod(type_spec.shape) * type_spec.dtype.itemsize


def even_group(clients: int, limit: int, *, exact: bool = False) -> int:
    """Returns a size of group, at most `limit`, that needs little padding for so many `clients`.

    If `exact`, the same number of clients will come again, so the size need not be a usual one.
    """
    if clients <= limit:
        if exact:
            return clients
        next_usual = next(size for size in _GROUP_SIZES if size >= clients)
        return min(next_usual, limit)

    def is_unusual(size: int) -> bool:
        return not (exact or size == limit or size in _GROUP_SIZES)

    def padding(size: int) -> float:
        return max(-clients % size, clients * _MAX_PADDING)  # All acceptable amounts tie.

    # A tie goes to the earlier candidate: a usual size, and then the larger.
    smallest = max(limit // 2, min(limit, 2))
    candidates = sorted(range(limit, smallest - 1, -1), key=is_unusual)
    best = min(candidates, key=padding)
    if not exact:
        return best
    groups = math.ceil(clients / best)
    return math.ceil(clients / groups)


def grouped(
    layout: Layout,
    clients: int,
    limit: int | None,
    target: Target,
    grouping: Grouping,
    measure: Callable[[Layout], Footprint],
) -> tuple[Layout, Footprint]:
    """Chooses a size of group, and returns `layout` with that size, and its footprint.

    Args:
        layout: The layout without groups.
        clients: The number of clients to make groups for.
        limit: A limit that running out of memory has taught, if any.
        target: The device, whose memory a group must fit unless the user chose the size.
        grouping: The context's settings.
        measure: Traces the stage with a layout.
    """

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
    # Memory is about proportional to the group, so one more attempt is enough.
    return attempt(max(chosen.group * budget // footprint.bytes, 1))
