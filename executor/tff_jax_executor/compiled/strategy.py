"""Chooses how a client stage runs on a device: in what sizes, and looped or vectorized."""

import math
from collections.abc import Sequence

import federated_language as fl

from tff_jax_executor.compiled import cohort, feeds
from tff_jax_executor.compiled.kernels import Layout
from tff_jax_executor.compiled.stages import Stage
from tff_jax_executor.devices import Device
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.stores import ListStore
from tff_jax_proto import structs

_GPU_CHUNK_BYTES = 256 << 20
_SPARE_CLIENT_BYTES = 1 << 20


def chunk_bytes(device: Device | None) -> int:
    """How much host data one call of a stage takes."""
    return feeds.SPARE_BYTES if device is None or device.platform == "cpu" else _GPU_CHUNK_BYTES


def group_bytes(device: Device) -> int:
    """The working memory that a vectorized group of clients may use."""
    if device.platform == "cpu":
        return 0
    return (device.memory_stats() or {}).get("bytes_limit", 4 << 30) // 4


def choose(
    stage: Stage,
    inputs: Sequence[Column],
    clients: int,
    max_length: int,
    device: Device,
    group_size: int | None,
) -> Layout:
    """The layout for chunks of up to `clients` clients."""
    staged = [c for c in inputs if c.lengths is None and isinstance(c.store, ListStore)]
    per_client = sum(column.store.row_bytes() for column in staged)
    per_client += sum(_output_bytes(var.type_signature, max_length) for var in stage.outputs)
    spare = min(_SPARE_CLIENT_BYTES // max(per_client, 1), cohort.MAX_CLIENTS)
    capacity = feeds.bucket(clients, spare)
    budget = None if group_size else group_bytes(device)
    max_group = 1 if budget == 0 else min(group_size or cohort.MAX_CLIENTS, feeds.bucket(clients))
    capacity = -(-capacity // max_group) * max_group  # Whole groups.
    return Layout(max_length, capacity, max_group, budget)


def _output_bytes(type_spec: fl.Type, max_length: int) -> int:
    if isinstance(type_spec, fl.SequenceType):
        return max_length * sum(_output_bytes(t, 1) for t in structs.leaf_types(type_spec.element))
    if not fl.array_shape_is_fully_defined(type_spec.shape):
        return _SPARE_CLIENT_BYTES
    return math.prod(type_spec.shape) * type_spec.dtype.itemsize
