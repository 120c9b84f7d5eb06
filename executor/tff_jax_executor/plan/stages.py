"""Cuts a graph at its aggregates, into stages that alternate between server and clients."""

import dataclasses
import functools
import math
from collections.abc import Iterable

import federated_language as fl

from tff_jax_executor.plan.builder import Graph
from tff_jax_executor.plan.graph import Aggregate, Op, Var
from tff_jax_proto import structs


@dataclasses.dataclass(eq=False)
class Stage:
    at_clients: bool
    ops: list[Op] = dataclasses.field(default_factory=list)
    # Clients fold into these; the next server stage merges them, before its own operations.
    aggregates: list[Aggregate] = dataclasses.field(default_factory=list)
    shared: list[Var] = dataclasses.field(default_factory=list)  # Inputs that exist once.
    per_client: list[Var] = dataclasses.field(default_factory=list)  # Inputs that differ by client.
    steady: list[Var] = dataclasses.field(default_factory=list)  # Shared, and returned unchanged.
    outputs: list[Var] = dataclasses.field(default_factory=list)  # What a later stage reads.

    @functools.cached_property
    def tensors(self) -> list[Var]:
        """Those among the outputs."""
        return [var for var in self.outputs if var.length is None]

    @functools.cached_property
    def sequences(self) -> list[Var]:
        """Those among the outputs."""
        return [var for var in self.outputs if var.length is not None]

    @property
    def lengths(self) -> list[Var]:
        """The sequences that those among the outputs are as long as."""
        return [var.length for var in self.outputs if isinstance(var.length, Var)]


def fixed_bytes(variables: Iterable[Var]) -> int:
    """Of those whose type gives their size."""
    types = [var.type_signature for var in variables if is_fixed(var)]
    return sum(math.prod(t.shape) * t.dtype.itemsize for t in types)


def is_fixed(var: Var) -> bool:
    t = var.type_signature
    is_numeric = isinstance(t, fl.TensorType) and not structs.is_string(t)
    return is_numeric and fl.array_shape_is_fully_defined(t.shape)


def cut(graph: Graph) -> list[Stage]:
    """Stage 2k is the server's and 2k+1 the clients', after k aggregations in a row."""
    roots = [*structs.flatten(graph.result), *(var for _, var in graph.checks)]
    ops = _needed(graph.ops, roots)

    varying, level = set(graph.per_client), dict[Var, int]()
    levels = {}
    for op in ops:
        levels[op] = max((level.get(var, 0) for var in op.inputs), default=0)
        level.update(dict.fromkeys(op.outputs, levels[op] + isinstance(op, Aggregate)))
        if not isinstance(op, Aggregate) and varying.intersection(op.inputs):
            varying.update(op.outputs)

    # Clients compute a value as late as they can, so that it seldom has to be stored.
    at_clients = [op for op in ops if isinstance(op, Aggregate) or op.outputs[0] in varying]
    last = max((levels[op] for op in at_clients), default=0)
    first_use = dict.fromkeys(roots, last)
    for op in reversed(at_clients):
        if not isinstance(op, Aggregate):
            levels[op] = min(first_use.get(var, last) for var in op.outputs)
        for var in op.inputs:
            first_use[var] = min(first_use.get(var, last), levels[op])

    stages = [Stage(at_clients=bool(index % 2)) for index in range(2 * last + 3)]
    for op in ops:
        if isinstance(op, Aggregate):
            stages[2 * levels[op] + 1].aggregates.append(op)
            stages[2 * levels[op] + 2].aggregates.append(op)
        else:
            stages[2 * levels[op] + (op.outputs[0] in varying)].ops.append(op)
    stages = [stage for stage in stages if stage.ops or stage.aggregates]

    wanted = set(roots)
    unchanged = wanted.intersection(structs.flatten(graph.parameter))
    for stage in reversed(stages):
        _connect(stage, varying, wanted)
        stage.steady = [var for var in stage.shared if var in unchanged]
        wanted.update(stage.shared, stage.per_client)
    return stages


def _needed(ops: list[Op], roots: Iterable[Var]) -> list[Op]:
    live, kept = set(roots), []
    for op in reversed(ops):
        if live.intersection(op.outputs):
            live.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def _connect(stage: Stage, varying: set[Var], wanted: set[Var]) -> None:
    """Fills in what `stage` reads, and what it must give to those that come after."""
    made = [var for op in stage.ops for var in op.outputs]
    read = [var for op in stage.ops for var in op.inputs]
    for aggregate in stage.aggregates:
        if stage.at_clients:
            read += aggregate.inputs
        else:
            read += aggregate.inputs[len(aggregate.values) :]
            made += aggregate.outputs
    own = set(made)
    inputs = [var for var in dict.fromkeys(read) if var not in own]
    stage.shared = [var for var in inputs if var not in varying]
    stage.per_client = [var for var in inputs if var in varying]
    stage.outputs = [var for var in made if var in wanted]
