"""Models from plain JAX, Flax, Equinox and PyTorch.

All take these options:

    loss: From the outputs and the labels `y`, a value for each example, as optax's losses give.
        The default is the cross-entropy of logits and integer labels.
    metrics: More such functions, by name. Classifiers get `accuracy`, unless that is `None`.
    frozen: Which parameters are neither trained nor aggregated: patterns such as "Dense_0" or
        "*/bias", or a function of a parameter's name.
    local: Which weights stay on each client, in the same way.
    local_state: Whether all state, such as batch statistics, stays on each client.
    compute_dtype: "bfloat16" for mixed precision. The model computes in it, and its weights, state,
        updates, loss and sums are float32.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tff_jax._support import checks
from tff_jax._support.trees import Tree
from tff_jax.learning.models.model import Model
from tff_jax_executor import api


def from_jax(apply: Callable[..., Any], params: Tree, state: Tree = None, **options: Any) -> Model:
    """A model whose outputs for a batch are `apply(params, x)`.

    With `state`, it is `apply(params, state, x)` and returns `(outputs, state)`. `apply` also gets
    `key`, `training` and `mask` if it has parameters of those names. One that mixes a batch's
    examples must use `mask`, which is false for padding.
    """

    def forward(params: Tree, old: Tree, x: Any, mask: Any, key: Any, training: bool) -> Any:
        extras = _accepted(apply, key=key, mask=mask, **_modes(training))
        if state is None:
            return apply(params, x, **extras), None
        return apply(params, old, x, **extras)

    export = (lambda params, _: params) if state is None else (lambda *pair: pair)
    return Model(params, state, forward, export, **options)


def from_flax(module: Any, variables: Any = None, **options: Any) -> Model:
    """A model from a linen module with the `variables` from its `init`, or from an NNX module.

    It is called on a batch, with `train`, `training` or `deterministic` if it takes one.
    """
    if isinstance(module, checks.extra("flax.nnx", "flax", "from_flax").Module):
        return _from_nnx(module, options)
    if variables is None or "params" not in variables:
        raise TypeError(
            "A linen module needs its variables: from_flax(module, module.init(key, x))."
        )
    from flax import linen

    state = {name: value for name, value in variables.items() if name != "params"}

    def forward(params: Tree, old: Tree, x: Any, mask: Any, key: Any, training: bool) -> Any:
        def masking(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, linen.BatchNorm) and context.method_name == "__call__":
                kwargs = _with_mask(mask, args, kwargs)
            return method(*args, **kwargs)

        with linen.intercept_methods(masking):
            outputs, new = module.apply(
                {"params": params, **(old or {})},
                x,
                rngs={"params": key},  # Flax derives from this any stream that it is not given.
                mutable=list(state),
                **_accepted(module.__call__, **_modes(training)),
            )
        return outputs, dict(new) or None

    def export(params: Tree, state: Tree) -> Any:
        return {"params": params, **(state or {})}

    return Model(variables["params"], state or None, forward, export, **options)


def _from_nnx(module: Any, options: dict[str, Any]) -> Model:
    from flax import nnx

    filters = nnx.RngState, nnx.Param, ...
    original = nnx.clone(module)

    def parts(module: Any) -> list[Tree]:
        return [nnx.to_pure_dict(part) or None for part in nnx.split(module, *filters)[2:]]

    def export(params: Tree, state: Tree, key: Any = None) -> Any:
        graph, rngs, *rest = nnx.split(original, *filters)
        rngs, rest = jax.tree.map(jnp.asarray, (rngs, rest))  # Copies, to be changed.
        for part, values in zip(rest, (params, state)):
            nnx.replace_by_pure_dict(part, jax.tree.map(jnp.asarray, values or {}))
        if key is not None:
            leaves, structure = jax.tree.flatten(rngs)
            rngs = jax.tree.unflatten(
                structure, map(_reseed, leaves, jax.random.split(key, len(leaves)))
            )
        return nnx.merge(graph, rngs, *rest)

    def forward(params: Tree, old: Tree, x: Any, mask: Any, key: Any, training: bool) -> Any:
        copy = export(params, old, key)
        copy.train() if training else copy.eval()

        class Masked(nnx.BatchNorm):
            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                return super().__call__(*args, **_with_mask(mask, args, kwargs))

        for _, layer in nnx.iter_modules(copy):
            if type(layer) is nnx.BatchNorm:
                object.__setattr__(layer, "__class__", Masked)
        return copy(x, **_accepted(copy.__call__, **_modes(training))), parts(copy)[1]

    params, state = parts(original)
    return Model(params, state, forward, export, **options)


def from_equinox(module: Any, state: Any = None, **options: Any) -> Model:
    """A model from an Equinox module, which is called on one example, with `key` if it takes one.

    With the `state` from `equinox.nn.make_with_state`, it is `module(x, state)` and returns
    `(outputs, state)`. Give batch norm `axis_name="batch"`. It takes no mask, so training compiles
    such a model for every length of a short batch.
    """
    eqx = checks.extra("equinox", "equinox", "from_equinox")
    params, static = eqx.partition(module, eqx.is_array)
    leaves, structure = jax.tree.flatten(state)

    def export(params: Tree, leaves: Tree) -> Any:
        whole = eqx.combine(params, static)
        return whole if state is None else (whole, jax.tree.unflatten(structure, leaves))

    def forward(params: Tree, old: Tree, x: Any, mask: Any, key: Any, training: bool) -> Any:
        whole = eqx.nn.inference_mode(eqx.combine(params, static), not training)

        def one(x: Any, key: Any) -> Any:
            extras = _accepted(whole.__call__, key=key)
            if state is None:
                return whole(x, **extras), None
            outputs, new = whole(x, jax.tree.unflatten(structure, old), **extras)
            return outputs, jax.tree.leaves(new)

        batched = jax.vmap(one, out_axes=(0, None), axis_name="batch")
        keys = jax.random.split(key, len(mask))
        if state is None or not training:
            return batched(x, keys)
        return _without_padding(batched, mask, x, keys)

    return Model(params, leaves or None, forward, export, **options)


def from_torch(module: Any, **options: Any) -> Model:
    """A model from a PyTorch module, which is called on a batch.

    It is traced into JAX, so its computations run without PyTorch. `Model.weights` gives a dict
    for `load_state_dict`.
    """
    checks.extra("torch", "torch", "from_torch")
    from tff_jax.learning.models import torch_graph

    return torch_graph.convert(module, options)


def _modes(training: bool) -> dict[str, bool]:
    return {"train": training, "training": training, "deterministic": not training}


def _accepted(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in names}


def _with_mask(mask: jax.Array, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords for a Flax batch norm to leave out the padding."""
    x = args[0] if args else kwargs["x"]
    if x.shape[0] % len(mask):
        raise ValueError(
            f"A BatchNorm gets the shape {list(x.shape)} for a batch of {len(mask)}, so its "
            "padding can't be left out. Keep the examples on the first axis."
        )
    rows = jnp.repeat(mask, x.shape[0] // len(mask)).reshape(-1, *[1] * (x.ndim - 1))
    own = kwargs.get("mask")
    return kwargs | {"mask": jnp.broadcast_to(rows if own is None else rows & own, x.shape)}


def _reseed(leaf: jax.Array, key: jax.Array) -> jax.Array:
    if not api.is_prng_key(leaf):
        return leaf  # A stream's counter.
    return jax.random.split(key, leaf.shape)


def _without_padding(function: Callable[..., Any], mask: jax.Array, *inputs: Any) -> Any:
    """Calls `function`, which returns `(outputs, state)`, on the real examples alone."""
    order = jnp.argsort(~mask, stable=True)

    def branch(count: int) -> Any:
        rows = order[:count]
        outputs, state = function(*jax.tree.map(lambda x: x[rows], inputs))
        places = jnp.minimum(jnp.argsort(order), count - 1)
        return jax.tree.map(lambda y: y[places], outputs), state

    branches = [functools.partial(branch, count + 1) for count in range(len(mask))]
    return jax.lax.switch(mask.sum() - 1, branches)
