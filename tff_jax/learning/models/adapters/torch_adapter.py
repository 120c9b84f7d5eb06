"""Models from PyTorch's modules."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tff_jax._support import checks
from tff_jax._support.aliases import ModelState, Native, Params, Tree
from tff_jax.learning.models.model import Call, Model, make_model


def from_torch(module: Native, **options: Any) -> Model:
    """A model from a PyTorch module. It is traced into JAX, so its computations need no PyTorch.

    Args:
        module: A `torch.nn.Module` that `torch.export` can trace, such as one of transformers,
            peft or timm. It is copied, and called on a batch's `x`, or with a dict `x` as
            keywords. Parameters with `requires_grad=False` are frozen.
        **options: The loss, metrics, frozen and local weights and so on, as for `from_jax`. The
            loss and the metrics are JAX functions.

    Returns:
        A model whose `weights` are a dict for `load_state_dict`.
    """
    torch = checks.extra("torch", "torch", "from_torch")
    from tff_jax.learning.models.pytorch import autograd, graph, tensors, tracing

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got a {type(module).__name__}.")
    autograd.check_hooks(module)
    named = module.state_dict(keep_vars=True)
    # Tied weights have several names, and are kept under the first.
    first = {id(tensor): name for name, tensor in reversed(named.items())}
    canonical = {name: first[id(tensor)] for name, tensor in named.items()}
    dtypes = {name: named[name].dtype for name in first.values()}
    params = {name: tensors.to_numpy(tensor) for name, tensor in module.named_parameters()}
    state = {name: tensors.to_numpy(named[name]) for name in dtypes if name not in params}
    has_bfloat16 = torch.bfloat16 in dtypes.values()
    traced = functools.cache(functools.partial(tracing.trace, tensors.hollow_copy(module)))
    lender = tensors.Lender()

    def by_every_name(weights: dict[str, Tree]) -> dict[str, Tree]:
        return {name: weights[own] for name, own in canonical.items()}

    def widened(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 and not has_bfloat16 else x

    def forward(params: Params, state: ModelState, call: Call) -> tuple[Tree, ModelState]:
        # An exported graph has fixed dtypes, so in mixed precision only its products are narrow.
        call = call._replace(x=jax.tree.map(widened, call.x))
        params = {name: x.astype(tensors.jax_dtype(dtypes[name])) for name, x in params.items()}
        leaves, structure = jax.tree.flatten(call.x)
        forms = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        program = traced(call.training, call.frozen, forms, structure)
        outputs, changed = graph.interpret(program, by_every_name(params | (state or {})), call)
        changed = {canonical[name]: x for name, x in changed.items() if name in canonical}
        return outputs, state and state | changed

    def export(params: Params, state: ModelState) -> Native:
        weights = lender.tensors(params | (state or {}))
        return by_every_name({name: x.to(dtypes[name]) for name, x in weights.items()})

    fixed = [name for name, tensor in module.named_parameters() if not tensor.requires_grad]
    frozen = options.get("frozen")
    if fixed and callable(frozen):
        options["frozen"] = lambda name: name in fixed or frozen(name)
    elif fixed:
        options["frozen"] = [*fixed, *([frozen] if isinstance(frozen, str) else frozen or ())]
    return make_model(params, state or None, forward, export, **options)
