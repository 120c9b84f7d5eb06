"""The text of `tff.explain` and `tff.profile`: a plan's stages, and where a run's time went."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax

from tff_jax_executor.kernels.footprints import Footprint
from tff_jax_executor.kernels.kernels import Partial
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.plan.stages import Stage, fixed_bytes, is_fixed
from tff_jax_executor.values import held
from tff_jax_executor.values.columns import Column, Value
from tff_jax_executor.values.devices import Device


class ChunkRecord(NamedTuple):
    """What one XLA call of a client stage did."""

    clients: int
    group: int  # How many of them were vectorized together.
    footprint: Footprint
    sent: list[int]  # The bytes of each array that came from the host.
    staging: float  # In seconds.
    running: float  # In seconds.


class ShardRecord(NamedTuple):
    """How large a shard was, and where it ran."""

    clients: int
    device: Device = None  # `None` if it ran in another process.


@dataclasses.dataclass
class StageRecord:
    """What one run of a stage did."""

    stage: Stage
    seconds: float = 0.0
    chunks: list[ChunkRecord] = dataclasses.field(default_factory=list)  # Those that ran here.
    shards: list[ShardRecord] = dataclasses.field(default_factory=list)
    broadcast_bytes: int = 0
    held_bytes: int = 0  # Of inputs that stay with the workers, and so are not broadcast.
    partial_bytes: int = 0
    elsewhere: str = "on the cluster"  # Where the shards ran, if not in this process.

    def count(self, shared: list[Value], partials: list[Partial]) -> None:
        """Notes the bytes of the inputs that all clients got, and of what came back."""
        for value in shared:
            if held.of(value):
                self.held_bytes += value.nbytes
            elif isinstance(value, Column):
                self.broadcast_bytes += len(value.rows()) * value.store.row_bytes()
            else:
                self.broadcast_bytes += value.nbytes
        self.partial_bytes = sum(array.nbytes for array in jax.tree.leaves(partials))


def describe(stage: Stage, number: int, record: StageRecord | None = None) -> list[str]:
    """The lines about one stage. With a `record`, they also say what a run of it did."""
    lines = [_heading(stage, number, record)]
    if not stage.at_clients:
        return lines
    lines += _describe_traffic(stage, record)
    if record and record.chunks:
        lines += _describe_chunks(record)
    elif record and record.shards:
        sent = _bytes(record.partial_bytes)
        lines.append(f"  {len(record.shards)} shards {record.elsewhere}, {sent} sent back")
    return lines


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _heading(stage: Stage, number: int, record: StageRecord | None) -> str:
    steps = [_tally(op.label for op in stage.ops)] if stage.ops else []
    aggregates = _tally(aggregate.label for aggregate in stage.aggregates)
    if aggregates and stage.at_clients:
        steps.append(f"fold {aggregates}")
    elif aggregates:
        steps.insert(0, f"merge {aggregates}")
    place = "clients" if stage.at_clients else "server"
    took = f", {milliseconds(record.seconds)}" if record else ""
    return f"Stage {number} at {place}{took}: {'; '.join(steps)}"


def _describe_traffic(stage: Stage, record: StageRecord | None) -> list[str]:
    """What goes to the clients and comes back: as it was measured, or else as the types say."""
    can_be_held = set(stage.steady) if fixed_bytes(stage.steady) >= held.LEAST_BYTES else set()
    if record:
        broadcast = _bytes(record.broadcast_bytes)
    else:
        broadcast = _size(var for var in stage.shared if var not in can_be_held)
    aggregated = _size(var for aggregate in stage.aggregates for var in aggregate.values)
    lines = [
        f"  {broadcast} broadcast; from each client, {aggregated} aggregated and "
        f"{_size(stage.outputs)} stored"
    ]
    if record and record.held_bytes:
        lines.append(f"  {_bytes(record.held_bytes)} are held where the clients run")
    elif can_be_held and not record:
        size = _size(can_be_held)
        lines.append(f"  {size} are returned unchanged; as frozen weights, they go once")
    return lines


def _describe_chunks(record: StageRecord) -> list[str]:
    """How the clients ran in this process."""
    chunks = record.chunks
    group_sizes = sorted({chunk.group for chunk in chunks if chunk.group > 1})
    ways = []
    if group_sizes:
        ways.append(f"vectorized in groups of {' and '.join(map(str, group_sizes))}")
    if any(chunk.group == 1 for chunk in chunks):
        ways.append("in a loop")
    shards = ", ".join(f"{shard.clients} on {shard.device}" for shard in record.shards)
    lines = [f"  clients run {' or '.join(ways)}, in {len(chunks)} chunks; shards: {shards}"]

    if group_sizes:
        padding = sum(-chunk.clients % chunk.group for chunk in chunks)
        memory = _bytes(max(chunk.footprint.bytes for chunk in chunks))
        lines.append(f"  {padding} places of padding; a group needs about {memory}")
    looped = dict.fromkeys(name for chunk in chunks for name in chunk.footprint.looped)
    if looped:
        lines.append(f"  in a loop over a group's clients: {', '.join(looped)}")
    refusals = dict.fromkeys(chunk.footprint.refusal for chunk in chunks)
    lines += [f"  not vectorized, because JAX says: {why}" for why in refusals if why]

    sent = [size for chunk in chunks for size in chunk.sent]
    staging = milliseconds(sum(chunk.staging for chunk in chunks))
    running = milliseconds(sum(chunk.running for chunk in chunks))
    lines.append(
        f"  all workers together: {staging} staging {_bytes(sum(sent))} in {len(sent)} arrays, "
        f"{running} in XLA, {_bytes(record.partial_bytes)} sent back"
    )
    return lines


def _tally(labels: Iterable[str]) -> str:
    """Lists each label once, with how often it occurs, as in "sum x3, mean"."""
    counts = collections.Counter(labels)
    return ", ".join(f"{label} x{n}" if n > 1 else label for label, n in counts.items())


def _bytes(count: int) -> str:
    return f"{count:,} bytes"


def _size(variables: Iterable[Var]) -> str:
    """Their size in words. It is only a lower bound if some of their shapes are unknown."""
    variables = list(variables)
    size = _bytes(fixed_bytes(variables))
    return size if all(map(is_fixed, variables)) else f"over {size}"
