"""Runs nested aggregators in the one order of a round, whichever way they were nested.

    at a client     sparsify, quantize what is kept, remember the error
    on arrival      zero, clip, clamp
    at the server   multiply by the round's factors, weigh and combine

The nesting decides only how the state is laid out, which checkpoints depend on.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

import federated_language as fl
import jax
import numpy as np

from tff_jax._language.intrinsics import federated_value, federated_zip
from tff_jax._language.placed import apply, zeros
from tff_jax._support import trees
from tff_jax._support.aliases import Placed, Tree
from tff_jax.aggregators._base import Aggregated, Aggregator, Contributions

_INDEX_BYTES = 4  # For the position of a coordinate that is kept.


class Phase(enum.IntEnum):
    """When a stage runs. Stages of one phase run from the outermost inwards."""

    QUANTIZE = enum.auto()
    ZERO = enum.auto()
    CLIP = enum.auto()
    CLAMP = enum.auto()


class Staged(NamedTuple):
    """What a stage gives: values that are still at the clients, and the rest at the server."""

    values: Placed
    state: Placed
    metrics: dict[str, Placed]


class Stage(NamedTuple):
    """A step that changes each client's value before the values are combined.

    Attributes:
        phase: Its place in the order.
        next: Takes its own state and the `Contributions`, and gives a `Staged`.
        has_state: Whether the aggregator's state is a pair of this stage's and the inner one's.
        encoded_bytes: Gives the size of a value's encoding from its shapes, if it encodes.
    """

    phase: Phase
    next: Callable[[Placed, Contributions], Staged]
    has_state: bool = True
    encoded_bytes: Callable[[Tree], int] | None = None


class Sparsifier(NamedTuple):
    """The first step of all, which sends a part of each value and remembers what was lost.

    Attributes:
        send: Takes the `Contributions` and a function that quantizes the kept coordinates. It gives
            the values as they arrive, and the clients' new errors.
        count: Gives the number of coordinates that are kept, from the shapes of a value.
    """

    send: Callable[[Contributions, Callable[[Placed], Placed]], tuple[Placed, Placed]]
    count: Callable[[Tree], int]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The `next` of an aggregator that has steps before the one that combines."""

    combiner: Aggregator
    stages: tuple[Stage, ...] = ()  # Outermost first.
    sparsifier: Sparsifier | None = None

    def __call__(self, state: Placed, clients: Contributions, factors: Placed = None) -> Aggregated:
        """Runs the stages and then the combiner. `factors` are as in `aggregate`."""
        states, inner_state = self._split(state)
        results: dict[int, Staged] = {}

        def run(phase: Phase, values: Placed) -> Placed:
            for place, stage in enumerate(self.stages):
                if stage.phase is phase:
                    results[place] = stage.next(states.get(place), clients._replace(values=values))
                    values = results[place].values
            return values

        def quantize(values: Placed) -> Placed:
            return run(Phase.QUANTIZE, values)

        if self.sparsifier:
            values, errors = self.sparsifier.send(clients, quantize)
            inner_memories = clients.memories[1]
        else:
            values = quantize(clients.values)
            inner_memories = clients.memories

        for phase in Phase.ZERO, Phase.CLIP, Phase.CLAMP:
            values = run(phase, values)

        arrived = clients._replace(values=values, memories=inner_memories)
        result = aggregate(self.combiner, inner_state, arrived, factors)

        # The state and the metrics are put together as the stages were nested, innermost first.
        for place in reversed(range(len(self.stages))):
            result = _with_metrics(result, results[place].metrics)
            if self.stages[place].has_state:
                result = result._replace(state=federated_zip((results[place].state, result.state)))
        if self.sparsifier:
            result = result._replace(memories=federated_zip((errors, result.memories)))
        if self.is_compressed:
            size = self.encoded_bytes(zeros(clients.values.type_signature))
            sent = {"bytes_per_client": federated_value(size, fl.SERVER)}
            result = result._replace(metrics=result.metrics | sent)
        return result

    def _split(self, state: Placed) -> tuple[dict[int, Placed], Placed]:
        """Gives the stages' states by their places, and the combiner's."""
        states = {}
        for place, stage in enumerate(self.stages):
            if stage.has_state:
                states[place], state = state
        return states, state

    def around(self, stage: Stage) -> "Pipeline":
        """Gives the pipeline with one more stage, nested outside the others."""
        return dataclasses.replace(self, stages=(stage, *self.stages))

    @property
    def is_compressed(self) -> bool:
        """Whether a client sends its value in another form."""
        return bool(self.sparsifier) or any(stage.encoded_bytes for stage in self.stages)

    def encoded_bytes(self, value: Tree) -> int:
        """Gives the size of what a client sends, which is its value's last encoding."""
        if self.combiner.encoded_bytes:
            return self.combiner.encoded_bytes(value)
        costs = [stage.encoded_bytes for stage in self.stages if stage.encoded_bytes]
        cost = costs[-1] if costs else trees.size_in_bytes
        if not self.sparsifier:
            return cost(value)
        count = self.sparsifier.count(value)
        return count * _INDEX_BYTES + cost(jax.ShapeDtypeStruct((count,), np.float32))


def pipeline_of(aggregator: Aggregator) -> Pipeline:
    """Gives an aggregator's steps. One whose `next` is the user's own only combines."""
    if isinstance(aggregator.next, Pipeline):
        return aggregator.next
    return Pipeline(aggregator)


def aggregate(
    aggregator: Aggregator, state: Placed, clients: Contributions, factors: Placed = None
) -> Aggregated:
    """Calls an aggregator, and multiplies the values by `factors` just before it combines them.

    A client has one factor for each leaf of its value.
    """
    if isinstance(aggregator.next, Pipeline):
        return aggregator.next(state, clients, factors)
    if factors is not None:
        clients = clients._replace(values=apply(_multiplied, clients.values, factors))
    return aggregator.next(state, clients)


def _multiplied(value: Tree, factors: Tree) -> Tree:
    return jax.tree.map(trees.scale, factors, value)


def _with_metrics(result: Aggregated, metrics: dict[str, Placed]) -> Aggregated:
    """Adds an outer stage's metrics. A name that is taken gets the prefix `outer_`."""
    merged = dict(result.metrics)
    for name, value in metrics.items():
        while name in merged:
            name = f"outer_{name}"
        merged[name] = value
    return result._replace(metrics=merged)
