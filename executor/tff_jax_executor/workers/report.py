"""Describes a plan, and where the time of a run went, as text."""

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
    """What one launch of a client stage did."""

    clients: int
    group: int
    footprint: Footprint
    sent: list[int]  # The bytes of each array that came from the host.
    staging: float  # Seconds.
    running: float


@dataclasses.dataclass
class StageRecord:
    """What one run of a stage did."""

    stage: Stage
    seconds: float = 0.0
    chunks: list[ChunkRecord] = dataclasses.field(default_factory=list)
    shares: list[tuple[int, Device]] = dataclasses.field(default_factory=list)  # With clients.
    broadcast_bytes: int = 0
    held_bytes: int = 0
    partial_bytes: int = 0
    elsewhere: str = "on the cluster"  # Where its shares ran, if not here.

    def count(self, shared: list[Value], partials: list[Partial]) -> None:
        self.held_bytes = sum(value.nbytes for value in shared if held.of(value))
        shared = [value for value in shared if not held.of(value)]
        columns = [value for value in shared if isinstance(value, Column)]
        self.broadcast_bytes = sum(len(c.rows()) * c.store.row_bytes() for c in columns)
        self.broadcast_bytes += sum(x.nbytes for x in shared if not isinstance(x, Column))
        self.partial_bytes = sum(array.nbytes for array in jax.tree.leaves(partials))


def describe(stage: Stage, number: int, record: StageRecord | None = None) -> list[str]:
    aggregates = _tally(aggregate.label for aggregate in stage.aggregates)
    steps = [_tally(op.label for op in stage.ops)] if stage.ops else []
    if aggregates and stage.at_clients:
        steps.append(f"fold {aggregates}")
    elif aggregates:
        steps.insert(0, f"merge {aggregates}")
    place = "clients" if stage.at_clients else "server"
    took = f", {milliseconds(record.seconds)}" if record else ""
    lines = [f"Stage {number} at {place}{took}: {'; '.join(steps)}"]
    if not stage.at_clients:
        return lines
    kept = set(stage.steady if fixed_bytes(stage.steady) >= held.LEAST_BYTES else ())
    broadcast = _size(var for var in stage.shared if var not in kept)
    if record:
        broadcast = _bytes(record.broadcast_bytes)
    aggregated = _size(var for aggregate in stage.aggregates for var in aggregate.values)
    lines.append(
        f"  {broadcast} broadcast; from each client, {aggregated} aggregated and "
        f"{_size(stage.outputs)} stored"
    )
    if record and record.held_bytes:
        lines.append(f"  {_bytes(record.held_bytes)} are held where the clients run")
    elif kept and not record:
        lines.append(f"  {_size(kept)} are returned unchanged; as frozen weights, they go once")
    if record and record.chunks:
        lines += _describe_chunks(record)
    elif record and record.shares:
        sent = _bytes(record.partial_bytes)
        lines.append(f"  {len(record.shares)} shares {record.elsewhere}, {sent} sent back")
    return lines


def _describe_chunks(record: StageRecord) -> list[str]:
    chunks = record.chunks
    sizes = sorted({chunk.group for chunk in chunks if chunk.group > 1})
    ways = [f"vectorized in groups of {' and '.join(map(str, sizes))}"] * bool(sizes)
    ways += ["in a loop"] * any(chunk.group == 1 for chunk in chunks)
    shares = ", ".join(f"{count} on {device}" for count, device in record.shares)
    lines = [f"  clients run {' or '.join(ways)}, in {len(chunks)} chunks; shares: {shares}"]
    if sizes:
        padding = sum(-chunk.clients % chunk.group for chunk in chunks)
        memory = _bytes(max(chunk.footprint.bytes for chunk in chunks))
        lines.append(f"  {padding} places of padding; a group needs about {memory}")
    if looped := dict.fromkeys(name for chunk in chunks for name in chunk.footprint.looped):
        lines.append(f"  in a loop over a group's clients: {', '.join(looped)}")
    refusals = dict.fromkeys(chunk.footprint.refusal for chunk in chunks)
    lines += [f"  not vectorized, because JAX says: {why}" for why in refusals if why]
    sent = [size for chunk in chunks for size in chunk.sent]
    staging = milliseconds(sum(chunk.staging for chunk in chunks))
    running = milliseconds(sum(chunk.running for chunk in chunks))
    return [
        *lines,
        f"  all workers together: {staging} staging {_bytes(sum(sent))} in {len(sent)} arrays, "
        f"{running} in XLA, {_bytes(record.partial_bytes)} sent back",
    ]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _tally(labels: Iterable[str]) -> str:
    counts = collections.Counter(labels)
    return ", ".join(label + f" x{count}" * (count > 1) for label, count in counts.items())


def _bytes(count: int) -> str:
    return f"{count:,} bytes"


def _size(variables: Iterable[Var]) -> str:
    variables = list(variables)
    size = _bytes(fixed_bytes(variables))
    return size if all(map(is_fixed, variables)) else f"over {size}"
