"""Refuses a program whose noise the server of real sites could not draw in secret.

Whoever knows the seed could subtract such noise. A user's own code may add it without the marks of
`noise`, and so may a computation that was saved before there were marks.
"""

import functools
from collections.abc import Sequence

from jax.extend.mlir import ir

from tff_jax_executor.plan.graph import Var, modules
from tff_jax_executor.plan.noise import TREE_REFUSAL, Noise
from tff_jax_executor.plan.stages import Stage
from tff_jax_proto import mlir_tools
from tff_jax_proto.module import Module

_SEED_REFUSAL = (
    "This program adds noise from a seed to the sites' sum, so the noise would be no secret. Build "
    "it again with this version of tff-jax, and take the noise from aggregators.gaussian."
)


def refuse(stages: Sequence[Stage]) -> None:
    """Raises a `ValueError` if the server would combine an aggregate with noise from a seed."""
    at_server = [op for stage in stages if not stage.at_clients for op in stage.ops]
    marked = [op for op in at_server if isinstance(op, Noise)]
    if not all(op.is_independent for op in marked):
        raise ValueError(TREE_REFUSAL)
    # The server discards these seeded results, and draws secret noise in their place.
    replaced = {var for op in marked for var in op.inputs[-len(op.outputs) :]}
    broadcast = {var for stage in stages if stage.at_clients for var in stage.shared}
    # The loop grows these two: what follows from an aggregate, and what was drawn from a seed.
    aggregated = {var for stage in stages for each in stage.aggregates for var in each.outputs}
    drawn: set[Var] = set()
    for op in at_server:
        draws = not replaced.issuperset(op.outputs) and any(map(_draws_normal, modules([op])))
        if aggregated.intersection(op.inputs):
            if draws or drawn.intersection(op.inputs):
                raise ValueError(_SEED_REFUSAL)
            aggregated.update(op.outputs)
        elif draws:  # What the sites get too, such as random first weights, is meant to be known.
            drawn.update(set(op.outputs) - broadcast)


@functools.lru_cache(maxsize=256)
def _draws_normal(module: Module) -> bool:
    """Whether it calls `jax.random.normal`, which a module keeps as a function of its own."""
    with mlir_tools.context():
        parsed = ir.Module.parse(module.bytecode)
        functions = [op for op in parsed.body.operations if "sym_name" in op.attributes]
        names = [ir.StringAttr(op.attributes["sym_name"]).value for op in functions]
    return any(name.startswith("_normal_real") for name in names)
