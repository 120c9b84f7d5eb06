"""Models from PyTorch's modules."""

import copy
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
        module: A `torch.nn.Module` that `torch.export` can trace, which is called on a batch. It
            is copied. Parameters with `requires_grad=False` are frozen.
        **options: The loss, metrics, frozen and local weights and so on, as for `from_jax`. The
            loss and the metrics are JAX functions.

    Returns:
        A model whose `weights` are a dict for `load_state_dict`.
    """
    torch = checks.extra("torch", "torch", "from_torch")
    from tff_jax.learning.models import torch_graph

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got a {type(module).__name__}.")
    module = copy.deepcopy(module).cpu()
    tensors = module.state_dict(keep_vars=True)
    # Tied weights have several names, and are kept under the first.
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    canonical = {name: first[id(tensor)] for name, tensor in tensors.items()}
    params = {name: torch_graph.to_numpy(tensor) for name, tensor in module.named_parameters()}
    state = {n: torch_graph.to_numpy(tensors[n]) for n in first.values() if n not in params}
    dtypes = {name: jax.dtypes.canonicalize_dtype(array.dtype) for name, array in params.items()}
    program = functools.cache(functools.partial(torch_graph.export, module))

    def by_every_name(params: Params, state: ModelState) -> dict[str, Tree]:
        weights = params | (state or {})
        return {name: weights[canonical[name]] for name in tensors}

    def forward(params: Params, state: ModelState, call: Call) -> tuple[Tree, ModelState]:
        # An exported graph has fixed dtypes, so in mixed precision only its products are narrow.
        if call.x.dtype == jnp.bfloat16 and jnp.bfloat16 not in dtypes.values():
            call = call._replace(x=call.x.astype(jnp.float32))
        named = by_every_name({n: x.astype(dtypes[n]) for n, x in params.items()}, state)
        graph = program(call.training, call.frozen, call.x.shape, call.x.dtype)
        outputs, changed = torch_graph.interpret(graph, named, call)
        changed = {canonical[name]: x for name, x in changed.items() if name in named}
        return outputs, state and state | changed

    def export(params: Params, state: ModelState) -> Native:
        named = by_every_name(params, state)
        return {name: torch_graph.to_tensor(x, tensors[name].dtype) for name, x in named.items()}

    fixed = [name for name, tensor in module.named_parameters() if not tensor.requires_grad]
    frozen = options.get("frozen")
    if fixed and callable(frozen):
        options["frozen"] = lambda name: name in fixed or frozen(name)
    elif fixed:
        options["frozen"] = [*fixed, *([frozen] if isinstance(frozen, str) else frozen or ())]
    return make_model(params, state or None, forward, export, **options)
