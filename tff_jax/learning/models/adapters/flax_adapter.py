"""Models from Flax's linen and NNX modules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tff_jax._support import checks, trees
from tff_jax._support.aliases import ModelState, Native, Params, Tree
from tff_jax.learning.models.adapters import arguments
from tff_jax.learning.models.adapters.jax_adapter import accepted, modes
from tff_jax.learning.models.model import Call, Model, make_model
from tff_jax_executor import api


def from_flax(module: Native, variables: Tree = None, **options: Any) -> Model:
    """A model from a Flax module. Its batch norm leaves out a batch's padding.

    Args:
        module: A linen or an NNX module. It is called on a batch, with `train`, `training` or
            `deterministic` if it takes one.
        variables: For a linen module, what its `init` gave.
        **options: The loss, metrics, frozen and local weights and so on, as for `from_jax`.

    Returns:
        A model whose `weights` are linen's variables, or a new NNX module.

    Example:
        >>> from flax import nnx
        >>> from tff_jax import learning
        >>> model = learning.from_flax(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), frozen="bias")
    """
    if isinstance(module, checks.extra("flax.nnx", "flax", "from_flax").Module):
        return _from_nnx(module, options)
    if variables is None or "params" not in variables:
        raise TypeError(
            "A linen module needs its variables: from_flax(module, module.init(key, x))."
        )
    from flax import linen

    state = {name: value for name, value in variables.items() if name != "params"}

    def export(params: Params, state: ModelState) -> Tree:
        return {"params": params, **(state or {})}

    def forward(params: Params, old: ModelState, call: Call) -> tuple[Tree, ModelState]:
        def masking(method: Callable[..., Tree], args: Any, kwargs: Any, context: Any) -> Tree:
            if isinstance(context.module, linen.BatchNorm) and context.method_name == "__call__":
                kwargs = _with_mask(call.mask, args, kwargs)
                if "/".join(context.module.path) in call.frozen:
                    args, kwargs = _in_inference(context.module, args, kwargs)
            return method(*args, **kwargs)

        rngs = {"params": call.key}  # Flax derives from this any stream that it is not given.
        apply = functools.partial(module.apply, export(params, old), rngs=rngs, mutable=list(state))
        with linen.intercept_methods(masking):
            outputs, new = _called(module, apply, call)
        return outputs, dict(new) or None

    def in_layer(name: str) -> str:
        return name.partition("/")[2]  # Without its collection.

    return make_model(variables["params"], state or None, forward, export, in_layer, **options)


def _from_nnx(module: Native, options: dict[str, Any]) -> Model:
    from flax import nnx

    filters = nnx.RngState, nnx.Param, ...
    original = nnx.clone(module)

    def parts(module: Native) -> list[Tree]:
        return [nnx.to_pure_dict(part) or None for part in nnx.split(module, *filters)[2:]]

    def export(params: Params, state: ModelState, key: jax.Array | None = None) -> Native:
        graph, rngs, *rest = nnx.split(original, *filters)
        rngs, rest = trees.as_arrays((rngs, rest))  # Copies, to be changed.
        for part, values in zip(rest, (params, state)):
            nnx.replace_by_pure_dict(part, trees.as_arrays(values or {}))
        if key is not None:
            rngs = jax.tree.map(_reseed, rngs, trees.split_key(key, rngs))
        return nnx.merge(graph, rngs, *rest)

    def forward(params: Params, old: ModelState, call: Call) -> tuple[Tree, ModelState]:
        copy = export(params, old, call.key)
        copy.train() if call.training else copy.eval()

        class Masked(nnx.BatchNorm):
            def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
                kwargs = _with_mask(call.mask, args, kwargs)
                if id(self) in frozen:
                    args, kwargs = _in_inference(self, args, kwargs)
                return super().__call__(*args, **kwargs)

        frozen = set()
        for path, layer in nnx.iter_modules(copy):
            if "/".join(map(str, path)) in call.frozen:
                frozen.add(id(layer))
            if type(layer) is nnx.BatchNorm:
                object.__setattr__(layer, "__class__", Masked)
        return _called(copy, copy, call), parts(copy)[1]

    params, state = parts(original)
    return make_model(params, state, forward, export, **options)


def _called(module: Native, function: Callable[..., Tree], call: Call) -> Tree:
    in_mode = functools.partial(function, **accepted(module.__call__, **modes(call.training)))
    return arguments.call(in_mode, call.x, module.__call__)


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


def _in_inference(norm: Native, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments for a batch norm to use its running statistics. Linen takes that only once."""
    object.__setattr__(norm, "use_running_average", True)
    return args[:1], kwargs | {"use_running_average": None}


def _reseed(leaf: jax.Array, key: jax.Array) -> jax.Array:
    """A stream has a key and a counter."""
    return jax.random.split(key, leaf.shape) if api.is_prng_key(leaf) else leaf
