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
    """The operations that run together as one XLA program, at the server or at the clients.

    Attributes:
        at_clients: Whether it runs for each client.
        ops: Its operations, other than aggregates.
        aggregates: At the clients, what they are folded into after `ops`. The next server stage
            lists the same ones, and merges them before its own `ops`.
        shared: The inputs that are the same for all clients.
        per_client: The inputs that differ by client.
        steady: The shared inputs that the program also returns unchanged, such as frozen weights.
        outputs: What it computes for a later stage or for the program's result.
    """

    at_clients: bool
    ops: list[Op] = dataclasses.field(default_factory=list)
    aggregates: list[Aggregate] = dataclasses.field(default_factory=list)
    shared: list[Var] = dataclasses.field(default_factory=list)
    per_client: list[Var] = dataclasses.field(default_factory=list)
    steady: list[Var] = dataclasses.field(default_factory=list)
    outputs: list[Var] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def tensors(self) -> list[Var]:
        """The outputs that are tensors."""
        return [var for var in self.outputs if var.length is None]

    @functools.cached_property
    def sequences(self) -> list[Var]:
        """The outputs that are sequences."""
        return [var for var in self.outputs if var.length is not None]

    @property
    def lengths(self) -> list[Var]:
        """The program's input sequences that give the output sequences their lengths."""
        return [var.length for var in self.outputs if isinstance(var.length, Var)]


def fixed_bytes(variables: Iterable[Var]) -> int:
    """Returns the total size of those variables whose type gives their size."""
    types = [var.type_signature for var in variables if is_fixed(var)]
    return sum(math.prod(t.shape) * t.dtype.itemsize for t in types)


def is_fixed(var: Var) -> bool:
    """Whether the type of `var` gives its size: it is a numeric tensor of a known shape."""
    t = var.type_signature
    is_numeric = isinstance(t, fl.TensorType) and not structs.is_string(t)
    return is_numeric and fl.array_shape_is_fully_defined(t.shape)


def cut(graph: Graph) -> list[Stage]:
    """Returns the stages of `graph`, in the order in which they run.

    An operation's *level* is the number of aggregations that come one after another before it.
    Each level has a server stage and then a client stage, and the empty ones are dropped.
    """
    roots = [*structs.flatten(graph.result), *(var for _, var in graph.checks)]
    ops = _needed(graph.ops, roots)
    varying = _varying(ops, graph.per_client)
    client_ops = [op for op in ops if isinstance(op, Aggregate) or op.outputs[0] in varying]
    levels = _earliest_levels(ops)
    last_level = max((levels[op] for op in client_ops), default=0)
    _postpone(client_ops, levels, roots, last_level)

    server_stages = [Stage(at_clients=False) for _ in range(last_level + 2)]
    client_stages = [Stage(at_clients=True) for _ in range(last_level + 2)]
    for op in ops:
        level = levels[op]
        if isinstance(op, Aggregate):
            client_stages[level].aggregates.append(op)
            server_stages[level + 1].aggregates.append(op)
        elif op.outputs[0] in varying:
            client_stages[level].ops.append(op)
        else:
            server_stages[level].ops.append(op)
    in_order = (stage for pair in zip(server_stages, client_stages) for stage in pair)
    stages = [stage for stage in in_order if stage.ops or stage.aggregates]

    wanted = set(roots)
    unchanged = wanted.intersection(structs.flatten(graph.parameter))
    for stage in reversed(stages):
        _connect(stage, varying, wanted)
        stage.steady = [var for var in stage.shared if var in unchanged]
        wanted.update(stage.shared, stage.per_client)
    return stages


def _needed(ops: list[Op], roots: Iterable[Var]) -> list[Op]:
    """Returns the operations that `roots` depend on."""
    live = set(roots)
    kept = []
    for op in reversed(ops):
        if live.intersection(op.outputs):
            live.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def _varying(ops: list[Op], per_client_inputs: list[Var]) -> set[Var]:
    """Returns the variables that differ by client."""
    varying = set(per_client_inputs)
    for op in ops:
        if not isinstance(op, Aggregate) and varying.intersection(op.inputs):
            varying.update(op.outputs)
    return varying


def _earliest_levels(ops: list[Op]) -> dict[Op, int]:
    """Returns the first level at which each operation has all its inputs."""
    levels = {}
    ready_at: dict[Var, int] = {}
    for op in ops:
        level = max((ready_at.get(var, 0) for var in op.inputs), default=0)
        levels[op] = level
        output_level = level + 1 if isinstance(op, Aggregate) else level
        ready_at.update(dict.fromkeys(op.outputs, output_level))
    return levels


def _postpone(
    client_ops: list[Op], levels: dict[Op, int], roots: list[Var], last_level: int
) -> None:
    """Moves clients' operations to the level of their first use, so that less has to be stored."""
    first_use = dict.fromkeys(roots, last_level)
    for op in reversed(client_ops):
        if not isinstance(op, Aggregate):
            levels[op] = min(first_use.get(var, last_level) for var in op.outputs)
        for var in op.inputs:
            first_use[var] = min(first_use.get(var, last_level), levels[op])


def _connect(stage: Stage, varying: set[Var], wanted: set[Var]) -> None:
    """Fills in the inputs of `stage`, and as its outputs those of the `wanted` that it computes."""
    made = [var for op in stage.ops for var in op.outputs]
    read = [var for op in stage.ops for var in op.inputs]
    for aggregate in stage.aggregates:
        if stage.at_clients:
            read += aggregate.inputs
        else:  # To merge, the server needs all the inputs but the clients' values.
            read += aggregate.inputs[len(aggregate.values) :]
            made += aggregate.outputs
    own = set(made)
    inputs = [var for var in dict.fromkeys(read) if var not in own]
    stage.shared = [var for var in inputs if var not in varying]
    stage.per_client = [var for var in inputs if var in varying]
    stage.outputs = [var for var in made if var in wanted]
