"""Works out what a plan takes to a site, and what it brings back.

The server and each site do that for themselves. A site goes by its own outline, and refuses the
program if the two differ.
"""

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

# A *tally* is a sum that is only a metric or a count, and teaches the model nothing. A round and an
# evaluation both have an aggregate with the marker among its values. In that aggregate, the values
# whose names start with one of the prefixes are tallies.
_TALLY_MARKER = "sums.examples"
_TALLY_PREFIXES = "sums.", "metrics.", "counts.examples"


class Output(NamedTuple):
    """A value that leaves a site: its part of an aggregate, or a result of its own."""

    var: Var
    item: Item  # Its name for the operator, the way in which it leaves, and its protection.
    is_tally: bool = False

    def form(self, rules: Rules) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and the dtype in which a sum leaves a site."""
        spec = self.var.type_signature
        if self.item.protection in statistics.PROTECTED:
            size = statistics.size(self.item.protection, spec.shape, rules)
            return (size,), np.dtype(np.int64)
        if self.item.way == Item.MASKED_RESIDUES:
            return tuple(spec.shape), np.dtype(np.uint64)
        return tuple(spec.shape), np.dtype(spec.dtype)


class Step(NamedTuple):
    """One stage at clients, with what passes between the server and a site for it."""

    stage: Stage
    shared: list[Var]  # What the server broadcasts first. Constants come with the program.
    outputs: list[Output]


class Outline:
    """A plan as a site sees it.

    Args:
        plan: The program's plan.
        own: The inputs that each site has itself, as its data or its client state.
        masked: Whether ordinary sums are masked. A secure sum always is.
        keeps: Whether the results for each client stay at the site, as its next client state.

    Attributes:
        names: The names of the program's inputs.
        per_client: The inputs that differ by client and are needed.
        steps: There is at least one, even if the plan has no stage at clients.
        kept: The results that stay at the site, with their names.
        digest: A hash of all that passes, by which the two sides compare their outlines.
    """

    def __init__(self, plan: Plan, own: Collection[Var], masked: bool, keeps: bool) -> None:
        stages = [stage for stage in plan.stages if stage.at_clients] or [Stage(at_clients=True)]
        computed = {var for stage in stages for var in stage.outputs}
        given = plan.graph.per_client
        signature = plan.function.type_signature
        self.names = dict(_named(plan.graph.parameter, signature.parameter))

        results = list(_named(plan.graph.result, signature.result, only_per_client=True))
        self.kept: list[tuple[Var, str]] = []
        returned: dict[Var, str] = {}
        if keeps:
            self.kept = results
            _check_keepable([var for var, _ in results], available={*computed, *given})
        else:  # The server already has any other result.
            returned = {var: name for var, name in results if var in computed or var in own}

        needed = {*plan.client_inputs, *returned, *dict(self.kept)}
        needed.update(var for stage in stages for var in stage.lengths)
        self.per_client = [var for var in given if var in needed]

        self.steps = _steps(stages, {*plan.graph.constants, *given, *computed}, masked)
        for var, name in returned.items():
            way = Item.PLAIN if isinstance(var.type_signature, fl.TensorType) else Item.ROWS
            self.steps[-1].outputs.append(Output(var, _item(var, name, "the result", way)))
        self.digest = self._digest(plan)

    def _digest(self, plan: Plan) -> str:
        inputs = [
            [(plan.numbers[var], str(var.type_signature)) for var in variables]
            for variables in [self.per_client, *(step.shared for step in self.steps)]
        ]
        outputs = [[x.item.SerializeToString() for x in step.outputs] for step in self.steps]
        return hashlib.sha256(repr((inputs, outputs)).encode()).hexdigest()


def _check_keepable(results: list[Var], available: set[Var]) -> None:
    if not all(var in available and is_fixed(var) for var in results):
        raise Refusal(
            "A memory at a site must be tensors of fixed shapes that it computes itself, and "
            "none that the server broadcasts. Keep those in the server's state."
        )


def _steps(stages: list[Stage], at_the_site: set[Var], masked: bool) -> list[Step]:
    """A step for each stage. A value is broadcast once, for the first stage that reads it."""
    steps = []
    known = set(at_the_site)
    for stage in stages:
        read = dict.fromkeys([*stage.shared, *stage.lengths])
        shared = [var for var in read if var not in known]
        known.update(shared)
        outputs = [x for aggregate in stage.aggregates for x in _outputs_of(aggregate, masked)]
        steps.append(Step(stage, shared, outputs))
    return steps


def _named(
    variables: Vars, type_spec: fl.Type | None, path: str = "", only_per_client: bool = False
) -> Iterator[tuple[Var, str]]:
    """Each variable of a parameter or a result with its path, such as `state.weights`."""
    if isinstance(type_spec, fl.StructType):
        for place, (own, (name, child)) in enumerate(zip(variables, type_spec.items())):
            child_path = f"{path}.{name or place}".removeprefix(".")
            yield from _named(own, child, child_path, only_per_client)
    elif type_spec is not None and (structs.is_per_client(type_spec) or not only_per_client):
        names = structs.leaf_names(structs.member(type_spec), path)
        yield from zip(structs.flatten(variables), names)


def _outputs_of(aggregate: Aggregate, masked: bool) -> Iterator[Output]:
    """What a site sends for an aggregate. It makes a check by itself, and sends nothing for it."""
    if aggregate.label == CHECK or not aggregate.outputs:
        return
    way = _way_of(aggregate, masked)
    purpose = f"for a federated {aggregate.label.replace('_', ' ')}"
    has_tallies = _is_sum(aggregate) and any(var.name == _TALLY_MARKER for var in aggregate.outputs)
    for var in aggregate.outputs:
        item = _item(var, var.name, purpose, way)
        is_tally = has_tallies and var.name.startswith(_TALLY_PREFIXES)
        if is_tally and way == Item.MASKED_SUM:
            item.protection = statistics.protection_of(var.name, var.type_signature.shape)
        yield Output(var, item, is_tally)


def _way_of(aggregate: Aggregate, masked: bool) -> Item.Way:
    """How a site's part of an aggregate travels. Only sums of fixed shapes can be masked."""
    if isinstance(aggregate, graph.ModularSum):
        return Item.MASKED_RESIDUES
    is_secure = aggregate.label == SECURE_SUM
    if _is_sum(aggregate) and all(map(is_fixed, aggregate.outputs)):
        return Item.MASKED_SUM if masked or is_secure else Item.PLAIN_SUM
    if is_secure:
        raise Refusal("A secure sum at sites needs tensors of fixed shapes. Give it those.")
    return Item.PLAIN


def _is_sum(aggregate: Aggregate) -> bool:
    return isinstance(aggregate, graph.Fold) and aggregate.ufunc is jnp.add


def _item(var: Var, name: str, purpose: str, way: Item.Way) -> Item:
    return Item(name=f"{name or 'value'}: {var.type_signature}, {purpose}", way=way)
