"""What a plan takes to a site and what it brings back. Each side works it out for itself."""

import hashlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import federated_language as fl
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.plan import graph
from tff_jax_executor.plan.builder import CHECK, SECURE_SUM
from tff_jax_executor.plan.graph import Aggregate, Var, Vars
from tff_jax_executor.plan.stages import Stage, is_fixed
from tff_jax_proto import structs
from tff_jax_proto.schemas.sites_pb2 import Item
from tff_jax_proto.sites import statistics
from tff_jax_proto.sites.circles import Rules
from tff_jax_proto.sites.wire import Refusal

# A round and an evaluation both have a sum with this value. Its values with such names are tallies.
_OF_TALLIES = "sums.examples"
_TALLIES = "sums.", "metrics.", "counts.examples"


class Output(NamedTuple):
    """A site's part of an aggregate's result, or its own result."""

    var: Var
    item: Item
    is_tally: bool = False  # Whether it is only a metric or a count, and teaches the model nothing.

    def form(self, rules: Rules) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and the dtype in which a sum leaves a site."""
        spec = self.var.type_signature
        if self.item.protection in statistics.PROTECTED:
            return (statistics.size(self.item.protection, spec.shape, rules),), np.dtype(np.int64)
        is_residues = self.item.way == Item.MASKED_RESIDUES
        return tuple(spec.shape), np.dtype(np.uint64 if is_residues else spec.dtype)


class Step(NamedTuple):
    stage: Stage
    shared: list[Var]  # What the server sends first. Constants come with the program.
    outputs: list[Output]


class Outline:
    def __init__(self, plan: Plan, own: Collection[Var], masked: bool, keeps: bool) -> None:
        """`own` are the inputs that each site has itself. If it `keeps` its results, they stay."""
        stages = [stage for stage in plan.stages if stage.at_clients] or [Stage(at_clients=True)]
        made = {var for stage in stages for var in stage.outputs}
        given, type_spec = plan.graph.per_client, plan.function.type_signature
        results = list(_named(plan.graph.result, type_spec.result, "", only_per_client=True))
        self.names = dict(_named(plan.graph.parameter, type_spec.parameter, ""))
        self.kept = results if keeps else []
        if any((v not in made and v not in given) or not is_fixed(v) for v, _ in self.kept):
            raise Refusal(
                "A memory at a site must be tensors of fixed shapes that it computes itself, and "
                "none that the server broadcasts. Keep those in the server's state."
            )
        leaving = {} if keeps else {v: name for v, name in results if v in made or v in own}
        needed = {*plan.client_inputs, *leaving, *dict(self.kept)}
        needed.update(var for stage in stages for var in stage.lengths)
        self.per_client = [var for var in given if var in needed]

        self.steps, known = list[Step](), {*plan.graph.constants, *given, *made}
        for stage in stages:
            shared = [v for v in dict.fromkeys([*stage.shared, *stage.lengths]) if v not in known]
            known.update(shared)
            outputs = [x for each in stage.aggregates for x in _aggregated(each, masked)]
            self.steps.append(Step(stage, shared, outputs))
        for var, name in leaving.items():
            way = Item.PLAIN if isinstance(var.type_signature, fl.TensorType) else Item.ROWS
            self.steps[-1].outputs.append(_output(var, "the result", name, way))

        passing = [self.per_client, *(step.shared for step in self.steps)]
        form = [[(plan.numbers[v], str(v.type_signature)) for v in each] for each in passing]
        items = [[x.item.SerializeToString() for x in step.outputs] for step in self.steps]
        self.digest = hashlib.sha256(repr((form, items)).encode()).hexdigest()


def _named(
    variables: Vars, type_spec: fl.Type | None, within: str, only_per_client: bool = False
) -> Iterator[tuple[Var, str]]:
    if isinstance(type_spec, fl.StructType):
        for place, (own, (name, child)) in enumerate(zip(variables, type_spec.items())):
            path = f"{within}.{name or place}".removeprefix(".")
            yield from _named(own, child, path, only_per_client)
    elif type_spec is not None and (structs.is_per_client(type_spec) or not only_per_client):
        yield from zip(
            structs.flatten(variables), structs.leaf_names(structs.member(type_spec), within)
        )


def _aggregated(aggregate: Aggregate, masked: bool) -> Iterator[Output]:
    """A check is made at the site, and gives nothing."""
    is_sum = isinstance(aggregate, graph.Fold) and aggregate.ufunc is jnp.add
    has_tallies = is_sum and any(var.name == _OF_TALLIES for var in aggregate.outputs)
    for var in aggregate.outputs if aggregate.label != CHECK else ():
        has_shapes = all(map(is_fixed, aggregate.outputs))
        if isinstance(aggregate, graph.ModularSum):
            way = Item.MASKED_RESIDUES
        elif is_sum and has_shapes:
            way = Item.MASKED_SUM if masked or aggregate.label == SECURE_SUM else Item.PLAIN_SUM
        elif aggregate.label == SECURE_SUM:
            raise Refusal("A secure sum at sites needs tensors of fixed shapes. Give it those.")
        else:
            way = Item.PLAIN
        output = _output(var, f"for a federated {aggregate.label.replace('_', ' ')}", var.name, way)
        is_tally = has_tallies and var.name.startswith(_TALLIES)
        if is_tally and way == Item.MASKED_SUM:
            output.item.protection = statistics.protection_of(var.name, var.type_signature.shape)
        yield output._replace(is_tally=is_tally)


def _output(var: Var, purpose: str, name: str, way: Item.Way) -> Output:
    return Output(var, Item(name=f"{name or 'value'}: {var.type_signature}, {purpose}", way=way))
