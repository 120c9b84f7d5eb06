"""A model as algorithms see it, whichever framework it was written in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tff_jax._support import trees
from tff_jax._support.aliases import Batch, ModelState, Native, Params, Sums, Tree
from tff_jax.learning.models import losses, precision, weights
from tff_jax.learning.models.losses import Metric
from tff_jax.learning.models.weights import Selector, Weights
from tff_jax_executor import api

_TAKEN = ("round", "clients", "examples", "rejected", "skipped", "loss", "per_client")


class Call(NamedTuple):
    """What a forward pass gets beside the weights."""

    x: Tree
    mask: jax.Array  # False for padding.
    key: jax.Array
    training: bool


Forward = Callable[[Params, ModelState, Call], tuple[Tree, ModelState]]  # Gives the outputs first.


@dataclass(frozen=True, eq=False)
class Network:
    """The inside of a `Model`."""

    shared: Weights  # The server's first weights.
    local: Weights  # Those of a client that is new.
    forward: Forward
    export: Callable[[Params, ModelState], Native]
    loss: Metric
    metrics: dict[str, Metric | None]
    compute_dtype: np.dtype | None = None

    def run(
        self, shared: Weights, local: Weights, batch: Batch, key: jax.Array, training: bool
    ) -> tuple[Sums, ModelState]:
        """The sums of the loss and the metrics over a batch, and the whole new state."""
        params, state = weights.joined(shared, local)
        mask, labels = batch["mask"], batch.get("y")

        def forward(params: Params, x: Tree) -> tuple[Tree, ModelState]:
            return self.forward(params, state, Call(x, mask, key, training))

        outputs, new_state = precision.computed_in(self.compute_dtype, forward, params, batch["x"])
        functions = {"loss": self.loss, **losses.default_metrics(outputs, labels), **self.metrics}
        sums = {}
        for name, function in functions.items():
            if function is not None:
                values = losses.per_example(name, function, outputs, labels, len(mask))
                sums[name] = jnp.where(mask, values, 0).sum()
        return sums, trees.cast_like(new_state, state) if training else state


class Model:
    """Initial weights, a forward pass, a loss and metrics.

    Make one with `from_jax`, `from_flax`, `from_equinox`, `from_torch` or `builtin_model`. It
    never changes: the trained weights are in an algorithm's state.
    """

    def __init__(self, network: Network) -> None:
        self._network = network

    def weights(self, state: Tree, memory: Tree = None) -> Native:
        """The trained model, for use outside tff-jax.

        Args:
            state: An algorithm's, from `initialize`, `next` or `train`.
            memory: A client's, to get its local layers. Without it they are the initial ones.

        Returns:
            The model in its framework's own form, which its `from_*` function describes.
        """
        shared, local = _found_in(state, self._network.shared), self._network.local
        if memory is not None:
            local = _found_in(memory, local)
        return self._network.export(*weights.joined(shared, local))


def network_of(model: Model) -> Network:
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a Model, got a {type(model).__name__}. Wrap it with learning.from_jax, "
            "from_flax, from_equinox or from_torch."
        )
    return model._network


def make_model(
    params: Params,
    state: ModelState,
    forward: Forward,
    export: Callable[[Params, ModelState], Native],
    *,
    loss: Metric | None = None,
    metrics: Mapping[str, Metric | None] | None = None,
    frozen: Selector = None,
    local: Selector = None,
    local_state: bool = False,
    compute_dtype: DTypeLike | None = None,
) -> Model:
    """What each framework's adapter ends in. `from_jax` documents the options."""
    metrics = dict(metrics or {})
    for name in metrics:
        if name in _TAKEN or not isinstance(name, str):
            raise ValueError(f"A metric can't be named {name!r}. Choose another name.")
    params, state = jax.tree.map(_as_array, (params, state))
    names = [*weights.named_leaves(params), *weights.named_leaves(state)]
    is_frozen = weights.predicate("frozen", frozen, names)
    is_local = weights.predicate("local", local, names)
    fixed, trained = weights.partition(params, lambda n, x: is_frozen(n) or not api.is_inexact(x))
    own_params, shared_params = weights.partition(trained, lambda name, _: is_local(name))
    own_state, shared_state = weights.partition(
        state, lambda name, x: local_state or is_local(name) or api.is_prng_key(x)
    )
    shared, own = Weights(shared_params, fixed, shared_state), Weights(own_params, None, own_state)
    network = Network(shared, own, forward, export, loss or losses.cross_entropy, metrics)
    return in_precision(Model(network), compute_dtype)


def in_precision(model: Model, compute_dtype: DTypeLike | None) -> Model:
    """In mixed precision, whatever is trained or averaged is held in float32."""
    network, dtype = network_of(model), precision.checked(compute_dtype)
    if dtype is None:
        return model
    trained = network.shared._replace(frozen=None)
    shared, local = precision.cast((trained, network.local), np.float32)
    shared = shared._replace(frozen=network.shared.frozen)
    return Model(replace(network, shared=shared, local=local, compute_dtype=dtype))


def _as_array(leaf: Tree) -> Tree:
    """NumPy's 64-bit values narrow, as they do in JAX."""
    if api.is_prng_key(leaf):
        return leaf
    return np.array(api.ingest(leaf, api.infer_type(leaf), "the model's weights"))


def _found_in(holder: Tree, like: Weights) -> Weights:
    """In the containers of `like`, since a loaded computation gives plain dicts and tuples."""
    type_spec = api.infer_type(like)
    return api.converter(type_spec)(api.ingest(weights.weights_in(holder), type_spec, "weights"))
