"""Runs a `Client` over its batches, and handles what is the model's: state, local layers,
random keys, padding and metrics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language.decorators import federated_computation, jax_computation
from tff_jax._language.intrinsics import federated_map, sequence_reduce
from tff_jax._support import trees
from tff_jax._support.trees import Tree
from tff_jax.aggregators._base import zeros
from tff_jax.learning.algorithms.parts import (
    Client,
    Inputs,
    Optimizer,
    Step,
    descend,
    transformation,
)
from tff_jax.learning.models.model import Model, Weights
from tff_jax_executor import api
from tff_jax_proto import structs

Sums = dict[str, Any]  # Of the loss and each metric over examples, and of 1 as "examples".


class Context(NamedTuple):
    """What stays the same while a client trains."""

    inputs: Inputs
    rest: Weights  # The server's frozen parameters and state.
    local: Weights


class Progress(NamedTuple):
    shared: Weights  # Without the frozen parameters, which a loop need not carry.
    local: Weights
    local_optimizer: Tree
    carry: Tree
    sums: Sums
    steps: jax.Array


def batch_type(batch: Any) -> fl.StructType:
    """The type of a batch with its fields sorted, as JAX has them."""
    type_spec = api.to_type(dict(zip("xy", batch)) if isinstance(batch, tuple) else batch)
    if not isinstance(type_spec, fl.StructType) or "x" not in type_spec.fields():
        raise TypeError(
            "A batch must be a dict with the inputs `x`, and optionally the labels `y` and a "
            f"`mask`, as from data.batch_type(batch_size). Got {type_spec}. To rename a dataset's "
            "features, use its map method."
        )
    shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in structs.leaf_types(type_spec)]
    if not all(shapes) or any(None in s for s in shapes) or len({s[0] for s in shapes}) != 1:
        raise TypeError(
            "All tensors of a batch need fixed shapes that start with the batch size, got "
            f"{type_spec}. Pad a short batch, and mark its real examples with `mask`."
        )
    return api.to_type(dict(sorted(type_spec.items())))


def unpad(batch: dict[str, Any]) -> dict[str, Any]:
    """A batch with a boolean mask, whose padding is copies of a real example. Otherwise a NaN in
    the padding would reach the gradient, though its weight is zero."""
    size = len(jax.tree.leaves(batch)[0])
    if "mask" not in batch:
        return batch | {"mask": jnp.ones(size, bool)}
    mask = batch["mask"] != 0
    rows = jnp.where(mask, jnp.arange(size), (jnp.arange(size) * mask).max())
    return jax.tree.map(lambda x: jnp.take(x, rows, axis=0, mode="clip"), batch) | {"mask": mask}


def zero_sums(model: Model, batch: fl.Type) -> Sums:
    def sums(shared: Weights, local: Weights, batch: Any) -> Sums:
        return model._run(shared, local, unpad(batch), jax.random.key(0), False)[0]

    names = jax.eval_shape(sums, model._shared, model._local, zeros(batch))
    return {name: np.float32(0) for name in names} | {"examples": np.int32(0)}


def means(sums: Sums) -> dict[str, Any]:
    """NaN where there were no examples."""
    return {name: total / sums["examples"] for name, total in sums.items() if name != "examples"}


def fold(batches: Any, context: Any, start: Callable[..., Any], step: Callable[..., Any]) -> Any:
    """At each client, folds `step(context, state, batch)` over `batches` from `start(context)`."""

    def at_client(batches: Any, context: Any) -> Any:
        local_step = jax_computation(step)
        op = federated_computation(lambda state, batch: local_step(context, state, batch))
        return sequence_reduce(batches, jax_computation(start)(context), op)

    return federated_map(federated_computation(at_client), (batches, context))


def train(
    model: Model, client: Client, local_optimizer: Optimizer, batches: Any, context: Any, zero: Sums
) -> Any:
    """Each client's `Progress` after its last batch."""

    def start(context: Context) -> Progress:
        inputs, rest, local = context
        shared = Weights(inputs.params, None, rest.state)
        optimizer = ()
        if local.params is not None:
            optimizer = transformation(local_optimizer, inputs.round).init(local.params)
        return Progress(shared, local, optimizer, client.start(inputs), zero, jnp.int32(0))

    def step(context: Context, old: Progress, batch: dict[str, Any]) -> Progress:
        inputs, batch = context.inputs, unpad(batch)
        key, count = jax.random.fold_in(inputs.key, old.steps), batch["mask"].sum()

        def loss(params: Tree, local_params: Tree) -> Any:
            shared = Weights(params, context.rest.frozen, old.shared.state)
            results = model._run(shared, old.local._replace(params=local_params), batch, key, True)
            return results[0]["loss"] / jnp.maximum(count, 1), results

        params, own = old.shared.params, old.local.params
        (value, results), gradients = jax.value_and_grad(loss, (0, 1), has_aux=True)(params, own)
        sums, shared, local = results
        at = Step(params, value, gradients[0], lambda params: loss(params, own)[0], batch)
        params, carry = client.step(inputs, old.carry, at)
        optimizer = old.local_optimizer
        if own is not None:
            extra = {
                "value": value,
                "grad": gradients[1],
                "value_fn": lambda x: loss(at.params, x)[0],
            }
            own, optimizer = descend(
                local_optimizer, inputs.round, own, optimizer, gradients[1], **extra
            )
        new = Progress(
            Weights(params, None, shared.state),
            local._replace(params=own),
            optimizer,
            carry,
            trees.add(old.sums, sums | {"examples": count}),
            old.steps + 1,
        )
        return trees.select(count > 0, new, old)

    return fold(batches, context, start, step)
