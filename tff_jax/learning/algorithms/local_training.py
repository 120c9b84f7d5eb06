"""Runs a `Client` over its batches, and handles what is the model's: state, local layers,
random keys, padding and metrics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tff_jax._language.intrinsics import federated_map, sequence_reduce
from tff_jax._language.placed import zeros
from tff_jax._language.tracing.decorators import federated_computation, jax_computation
from tff_jax._support import trees
from tff_jax._support.aliases import Batch, Carry, Optimizer, Params, Placed, Sums, Tree, TypeSpec
from tff_jax.learning.algorithms import parts
from tff_jax.learning.algorithms.parts import Client, Inputs, Step
from tff_jax.learning.models import weights
from tff_jax.learning.models.model import Network
from tff_jax.learning.models.weights import Weights
from tff_jax_executor import api
from tff_jax_proto import structs


class Context(NamedTuple):
    """What stays the same while a client trains."""

    inputs: Inputs
    rest: Weights  # The server's frozen parameters and state.
    local: Weights
    is_attacker: Tree = ()  # This and the rest are scalars, where the algorithm has such things.
    staleness: Tree = ()
    correction: Tree = ()  # On its size, if it was sampled by that.


class Work(NamedTuple):
    """What a client has done so far in a round."""

    shared: Weights  # Without the frozen parameters, which a loop need not carry.
    local: Weights
    local_optimizer: optax.OptState
    carry: Carry
    sums: Sums
    steps: jax.Array


class Trainer(NamedTuple):
    network: Network
    client: Client
    local_optimizer: Optimizer
    zero_sums: Sums
    poison: Callable[[Inputs, Batch], Batch] | None = None  # What attackers do to a batch.

    def train(self, batches: Placed, contexts: Placed) -> Placed:
        """Each client's `Work` after its last batch."""
        return fold(batches, contexts, self._start, self._step)

    def _start(self, context: Context) -> Work:
        inputs, local = context.inputs, context.local
        shared = Weights(inputs.params, None, context.rest.state)
        optimizer = ()
        if local.params is not None:
            chosen = parts.transformation(self.local_optimizer, inputs.round, inputs.rates)
            optimizer = chosen.init(local.params)
        carry, sums = self.client.start(inputs), optax.tree.zeros_like(self.zero_sums)
        return Work(shared, local, optimizer, carry, sums, jnp.int32(0))

    def _step(self, context: Context, old: Work, batch: Batch) -> Work:
        inputs, batch = context.inputs, unpad(batch)
        key = jax.random.fold_in(inputs.key, old.steps)
        if self.poison:
            poisoned = self.poison(inputs._replace(key=jax.random.fold_in(key, 2**31 - 1)), batch)
            batch = trees.select(context.is_attacker, poisoned, batch)

        def loss(params: Params, own: Params) -> tuple[jax.Array, Tree]:
            shared = Weights(params, context.rest.frozen, old.shared.state)
            sums, state = self.network.run(shared, old.local._replace(params=own), batch, key, True)
            total, weight = sums["loss"]
            return total / jnp.where(weight == 0, 1, weight), (sums, state)

        params, own, optimizer = old.shared.params, old.local.params, old.local_optimizer
        differentiated = jax.value_and_grad(loss, (0, 1), has_aux=True)
        (value, (sums, state)), (gradient, own_gradient) = differentiated(params, own)
        weight = sums["loss"][1]
        at = Step(params, value, gradient, lambda x: loss(x, old.local.params)[0], batch, weight)
        params, carry = self.client.step(inputs, old.carry, at)
        if own is not None:
            at_own = Step(own, value, own_gradient, lambda x: loss(at.params, x)[0], batch, weight)
            plain = parts.optimizer_client(self.local_optimizer)
            own, optimizer = plain.step(inputs, optimizer, at_own)
        shared = Weights(params, None, weights.like(old.shared.state, state))
        local = Weights(own, None, weights.like(old.local.state, state))
        new = Work(shared, local, optimizer, carry, old.sums, old.steps + 1)
        return trees.select(weight != 0, new, old)._replace(sums=trees.add(old.sums, sums))


def fold(
    batches: Placed, contexts: Placed, start: Callable[..., Tree], step: Callable[..., Tree]
) -> Placed:
    """At each client, folds `step(context, state, batch)` over `batches` from `start(context)`."""

    def at_client(batches: fl.Value, context: fl.Value) -> fl.Value:
        local_step = jax_computation(step)
        op = federated_computation(lambda state, batch: local_step(context, state, batch))
        return sequence_reduce(batches, jax_computation(start)(context), op)

    return federated_map(federated_computation(at_client), (batches, contexts))


def batch_type(batch: TypeSpec) -> fl.StructType:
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


def unpad(batch: Batch) -> Batch:
    """A batch with a boolean mask, whose padding is copies of a real example. Otherwise a NaN in
    the padding would reach the gradient, though its weight is zero."""
    size = len(jax.tree.leaves(batch)[0])
    if "mask" not in batch:
        return batch | {"mask": jnp.ones(size, bool)}
    mask = batch["mask"] != 0
    rows = jnp.where(mask, jnp.arange(size), (jnp.arange(size) * mask).max())
    return jax.tree.map(lambda x: jnp.take(x, rows, axis=0, mode="clip"), batch) | {"mask": mask}


def zero_sums(network: Network, batch: fl.Type, training: bool) -> Sums:
    def sums(shared: Weights, local: Weights, batch: Batch) -> Sums:
        return network.run(shared, local, unpad(batch), jax.random.key(0), training)[0]

    shapes = jax.eval_shape(sums, network.shared, network.local, zeros(batch))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
