"""A model as algorithms see it, whichever framework it was written in."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from tff_jax._support import trees
from tff_jax._support.aliases import Batch, ModelState, Native, Params, Sums, Tree
from tff_jax.learning.models import precision, weights
from tff_jax.learning.models.objectives import endings, losses, weighting
from tff_jax.learning.models.objectives.metrics import Function, Given, by_name
from tff_jax.learning.models.objectives.objective import Objective
from tff_jax.learning.models.weights import Selector, Weights
from tff_jax_executor import api


class Call(NamedTuple):
    """What a forward pass gets beside the weights."""

    x: Tree
    mask: jax.Array  # False for padding.
    key: jax.Array
    training: bool
    frozen: frozenset[str]  # The layers whose statistics are fixed, and used in training too.


Forward = Callable[[Params, ModelState, Call], tuple[Tree, ModelState]]  # Gives the outputs first.


@dataclass(frozen=True, eq=False)
class Network:
    """The inside of a `Model`."""

    shared: Weights  # The server's first weights.
    local: Weights  # Those of a client that is new.
    forward: Forward
    export: Callable[[Params, ModelState], Native]
    objective: Objective
    frozen_state: dict[str, str]  # The names of the state that never changes, with their layers'.
    compute_dtype: np.dtype | None = None
    builtin: str | None = None  # Its name, if it is a built-in model with its own loss.
    # Whether it does when training, and when not. Each takes a trace to find out.
    gives_probabilities: dict[bool, bool] = field(default_factory=dict)
    # One that differs only in its first weights, so that what was traced for it serves here too.
    original: "Network | None" = field(default=None, init=False)

    def run(
        self, shared: Weights, local: Weights, batch: Batch, key: jax.Array, training: bool
    ) -> tuple[Sums, ModelState]:
        """The sums of the loss and the metrics over a batch, and the whole new state."""
        params, state = weights.joined(shared, local)
        frozen = frozenset(self.frozen_state.values())

        def forward(params: Params, x: Tree) -> tuple[Tree, ModelState]:
            return self.forward(params, state, Call(x, batch["mask"], key, training, frozen))

        def computed() -> tuple[Tree, ModelState]:
            return precision.computed_in(self.compute_dtype, forward, params, batch["x"])

        outputs, new_state = computed()
        if self.objective.expects_logits and training not in self.gives_probabilities:
            self.gives_probabilities[training] = endings.are_probabilities(lambda: computed()[0])
        if training:
            state = weights.updated(state, self.moving(trees.cast_like(new_state, state)))
        are_probabilities = self.gives_probabilities.get(training, False)
        return self.objective.sums(outputs, batch, training, are_probabilities), state

    def published(self, shared: Weights, local: Weights) -> tuple[Params, ModelState]:
        """The whole weights, for use outside. They give a regression's outputs in its own units."""
        params, state = weights.joined(shared, local)
        if self.objective.target is None:
            return params, state
        (mean, scale), last = self.objective.target, params["output"]  # Of a built-in model.
        last = {"kernel": last["kernel"] * scale, "bias": last["bias"] * scale + mean.ravel()}
        return params | {"output": last}, state

    @property
    def is_personal(self) -> bool:
        """Whether clients keep any weights of their own."""
        return not all(map(api.is_prng_key, jax.tree.leaves(self.local)))

    def without_metrics(self) -> "Network":
        """For training whose metrics nobody reads."""
        return replace(self, objective=replace(self.objective, metrics={"accuracy": None}))

    def moving(self, state: ModelState) -> ModelState:
        """`state` without what is frozen."""
        return weights.partition(state, lambda name, _: name in self.frozen_state)[1]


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
            memory: A client's, to get its local layers or its personal model. Without it the local
                layers are the initial ones.

        Returns:
            The model in its framework's own form, which its `from_*` function describes.
            Frozen weights of over 1 MiB in all aren't copied, so NumPy's are read-only.
        """
        shared, local = _found_in(state, self._network.shared), self._network.local
        if memory is not None:
            local = _found_in(memory, local)
        if (own := weights.personal_in(memory)) is not None:
            shared = shared._replace(params=own)
        return self._network.export(*self._network.published(shared, local))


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
    in_layer: Callable[[str], str] = str,
    /,
    *,
    loss: Function | None = None,
    metrics: Given = None,
    class_weights: weighting.ClassWeights = None,
    ignore_label: int | None = None,
    frozen: Selector = None,
    local: Selector = None,
    local_state: bool = False,
    compute_dtype: DTypeLike | None = None,
) -> Model:
    """What each framework's adapter ends in. `from_jax` documents the options.

    `in_layer` renames an array of the state as if it were a parameter of its layer.
    """
    forward = forward if loss else _giving_logits(forward)
    loss, class_weights = loss or losses.cross_entropy, weighting.checked(class_weights)
    objective = Objective(loss, by_name(metrics), class_weights, ignore_label)
    params, state = jax.tree.map(_as_array, (params, state))
    names = [*weights.named_leaves(params), *weights.named_leaves(state)]
    arrays = weights.named_leaves(state).items()
    statistics = {name: in_layer(name) for name, x in arrays if not api.is_prng_key(x)}
    is_frozen = weights.predicate("frozen", frozen, [*names, *statistics.values()])
    frozen_state = weights.frozen_state(params, statistics, is_frozen, not callable(frozen))
    is_local = weights.predicate("local", local, names)
    fixed, trained = weights.partition(params, lambda n, x: is_frozen(n) or not api.is_inexact(x))
    own_params, shared_params = weights.partition(trained, lambda name, _: is_local(name))
    own_state, shared_state = weights.partition(
        state, lambda name, x: local_state or is_local(name) or api.is_prng_key(x)
    )
    shared, own = Weights(shared_params, fixed, shared_state), Weights(own_params, None, own_state)
    network = Network(
        weights.owned(shared), weights.owned(own), forward, export, objective, frozen_state
    )
    return in_precision(Model(network), compute_dtype)


def _giving_logits(forward: Forward) -> Forward:
    """For the default loss, of outputs that have more than those."""

    def logits(params: Params, state: ModelState, call: Call) -> tuple[Tree, ModelState]:
        outputs, state = forward(params, state, call)
        return getattr(outputs, "logits", outputs), state

    return logits


def in_precision(model: Model, compute_dtype: DTypeLike | None) -> Model:
    """In mixed precision, whatever is trained or averaged is held in float32."""
    network, dtype = network_of(model), precision.checked(compute_dtype)
    if dtype is None:
        return model
    trained = network.shared._replace(frozen=None)
    shared, local = precision.cast((trained, network.local), np.float32)
    shared = shared._replace(frozen=network.shared.frozen)
    return Model(replace(network, shared=shared, local=local, compute_dtype=dtype))


def with_first(network: Network, other: Network) -> Network:
    """`network` with the first weights of `other`."""
    if len({api.infer_type((each.shared, each.local)) for each in (network, other)}) > 1:
        raise ValueError(
            "The two models' weights differ in their names, shapes, dtypes or roles. Make an "
            "algorithm for each."
        )
    changed = replace(network, shared=other.shared, local=other.local)
    object.__setattr__(changed, "original", network.original or network)  # No copy inherits it.
    return changed


def amended(network: Network, metrics: Given = None, **changes: Any) -> Network:
    """With more metrics, and other fields of its `Objective`."""
    merged = network.objective.metrics | by_name(metrics)
    return replace(network, objective=replace(network.objective, metrics=merged, **changes))


def _as_array(leaf: Tree) -> Tree:
    """NumPy's 64-bit values narrow, as they do in JAX."""
    if api.is_prng_key(leaf):
        return leaf
    return api.ingest(leaf, api.infer_type(leaf), "the model's weights")


def _found_in(holder: Tree, like: Weights) -> Weights:
    """In the containers of `like`, since a loaded computation gives plain dicts and tuples."""
    type_spec = api.infer_type(like)
    return api.converter(type_spec)(api.ingest(weights.weights_in(holder), type_spec, "weights"))
