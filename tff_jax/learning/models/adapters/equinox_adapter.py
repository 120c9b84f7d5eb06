"""Models from Equinox's modules."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from tff_jax._support import checks
from tff_jax._support.aliases import ModelState, Native, Params, Tree
from tff_jax.learning.models import weights
from tff_jax.learning.models.adapters import arguments
from tff_jax.learning.models.adapters.jax_adapter import accepted
from tff_jax.learning.models.model import Call, Model, make_model


def from_equinox(module: Native, state: ModelState = None, **options: Any) -> Model:
    """A model from an Equinox module.

    Args:
        module: It is called on one example, with `key` if it takes one.
        state: From `equinox.nn.make_with_state`. With it, the call is `module(x, state)`, which
            returns `(outputs, state)`. Give batch norm `axis_name="batch"`. That takes no mask, so
            training compiles such a model for every length of a short batch.
        **options: The loss, metrics, frozen and local weights and so on, as for `from_jax`.

    Returns:
        A model whose `weights` are a new module, or `(module, state)`.

    Example:
        >>> import equinox, jax
        >>> from tff_jax import learning
        >>> model = learning.from_equinox(equinox.nn.MLP(4, 3, 32, 2, key=jax.random.key(0)))
    """
    eqx = checks.extra("equinox", "equinox", "from_equinox")
    params, static = eqx.partition(module, eqx.is_array)
    leaves, structure = jax.tree.flatten(state)

    def is_norm(layer: Tree) -> bool:
        return isinstance(layer, eqx.nn.BatchNorm)

    def export(params: Params, leaves: ModelState) -> Native:
        whole = eqx.combine(params, static)
        return whole if state is None else (whole, jax.tree.unflatten(structure, leaves))

    def forward(params: Params, old: ModelState, call: Call) -> tuple[Tree, ModelState]:
        whole = eqx.nn.inference_mode(eqx.combine(params, static), not call.training)

        def freeze(path: jax.tree_util.KeyPath, layer: Tree) -> Tree:
            is_frozen = is_norm(layer) and weights.name_of(path) in call.frozen
            return eqx.nn.inference_mode(layer) if is_frozen else layer

        whole = jax.tree.map_with_path(freeze, whole, is_leaf=is_norm) if call.frozen else whole

        def one(x: Tree, key: jax.Array) -> tuple[Tree, ModelState]:
            function = functools.partial(whole, **accepted(whole.__call__, key=key))
            if state is None:
                return arguments.call(function, x, whole.__call__), None

            def stateful(*args: Tree, **kwargs: Tree) -> Tree:
                own = jax.tree.unflatten(structure, old)
                return function(*args, own) if args else function(**kwargs, state=own)

            outputs, new = arguments.call(stateful, x, whole.__call__)
            return outputs, jax.tree.leaves(new)

        batched = jax.vmap(one, out_axes=(0, None), axis_name="batch")
        keys = jax.random.split(call.key, len(call.mask))
        if state is None or not call.training:
            return batched(call.x, keys)
        return _without_padding(batched, call.mask, call.x, keys)

    names = _state_names(eqx, module, jax.tree.unflatten(structure, range(len(leaves))))
    return make_model(params, leaves or None, forward, export, lambda n: names.get(n, n), **options)


def _state_names(eqx: ModuleType, module: Native, numbered: ModelState) -> dict[str, str]:
    """For the number of each array in the state, the path of the index that it is kept under."""

    def is_index(x: object) -> bool:
        return isinstance(x, eqx.nn.StateIndex)

    found = jax.tree.leaves_with_path(module, is_leaf=is_index) if numbered is not None else []
    return {
        str(number): weights.name_of(path)
        for path, index in found
        if is_index(index)
        for number in jax.tree.leaves(numbered.get(index))
    }


def _without_padding(function: Callable[..., Tree], mask: jax.Array, *inputs: Tree) -> Tree:
    """Calls `function`, which returns `(outputs, state)`, on the real examples alone."""
    order = jnp.argsort(~mask, stable=True)

    def branch(count: int) -> Tree:
        rows = order[:count]
        outputs, state = function(*jax.tree.map(lambda x: x[rows], inputs))
        places = jnp.minimum(jnp.argsort(order), count - 1)
        return jax.tree.map(lambda y: y[places], outputs), state

    branches = [functools.partial(branch, count + 1) for count in range(len(mask))]
    return jax.lax.switch(mask.sum() - 1, branches)
