"""Runs a PyTorch module in JAX, by interpreting the graph that `torch.export` gives."""

import copy
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from tff_jax._support.trees import Tree
from tff_jax.learning.models import aten
from tff_jax.learning.models.model import Model


def convert(module: Any, options: dict[str, Any]) -> Model:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got a {type(module).__name__}.")
    module = copy.deepcopy(module).cpu()
    tensors = module.state_dict(keep_vars=True)
    # Tied weights have several names, and are kept under the first.
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    canonical = {name: first[id(tensor)] for name, tensor in tensors.items()}
    params = {name: _to_numpy(tensor) for name, tensor in module.named_parameters()}
    state = {name: _to_numpy(tensors[name]) for name in first.values() if name not in params}
    fixed = [name for name, tensor in module.named_parameters() if not tensor.requires_grad]

    @functools.cache
    def program(training: bool, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        x = torch.zeros(
            shape, dtype=torch.int64 if dtype.kind in "iu" else getattr(torch, dtype.name)
        )
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about PyTorch's own internals.
                return torch.export.export(module.train(training), (x,)).run_decompositions()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"torch.export can't trace the module on {dtype}{list(shape)}: {cause}"
            ) from error

    dtypes = {name: jax.dtypes.canonicalize_dtype(array.dtype) for name, array in params.items()}

    def forward(params: Tree, state: Tree, x: Any, mask: Any, key: Any, training: bool) -> Any:
        # An exported graph has fixed dtypes, so in mixed precision only its products are narrow.
        if x.dtype == jnp.bfloat16 and jnp.bfloat16 not in dtypes.values():
            x = x.astype(jnp.float32)
        own = {name: value.astype(dtypes[name]) for name, value in params.items()}
        weights = own | (state or {})
        named = {name: weights[canonical[name]] for name in canonical}
        outputs, changed = _interpret(program(training, x.shape, x.dtype), named, x, mask, key)
        return outputs, state and state | {
            canonical[n]: v for n, v in changed.items() if n in named
        }

    def export(params: Tree, state: Tree) -> Any:
        weights = params | (state or {})
        return {
            name: torch.tensor(aten.widen_for_torch(weights[canonical[name]])).to(tensor.dtype)
            for name, tensor in tensors.items()
        }

    frozen = options.pop("frozen", None)
    if fixed and callable(frozen):
        frozen = functools.partial(lambda given, name: name in fixed or given(name), frozen)
    elif fixed:
        frozen = [*fixed, *([frozen] if isinstance(frozen, str) else frozen or ())]
    return Model(params, state or None, forward, export, frozen=frozen, **options)


def _to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach()
    return (
        tensor.float().numpy().astype(jnp.bfloat16)
        if tensor.dtype == torch.bfloat16
        else tensor.numpy()
    )


def _interpret(program: Any, weights: dict[str, Any], x: Any, mask: Any, key: Any) -> Any:
    """Returns the module's outputs, and the buffers that it changed."""
    signature, env = program.graph_signature, {}
    for spec in signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            env[spec.arg.name] = x
        elif spec.target in weights:
            env[spec.arg.name] = weights[spec.target]
        else:
            env[spec.arg.name] = jnp.asarray(_to_numpy(program.constants[spec.target]))
    for number, node in enumerate(program.graph.nodes):
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda n: env[n.name])
        if node.op == "call_function":
            call = aten.Call(
                node.meta.get("val"), mask, functools.partial(jax.random.fold_in, key, number)
            )
            try:
                env[node.name] = aten.run(node.target, call, args, kwargs)
            except NotImplementedError as error:
                path, kind = [*node.meta.get("nn_module_stack", {"": ("", "")}).values()][-1]
                raise NotImplementedError(
                    f"tff-jax can't run {error}, which the layer {path or 'at the top'!r} "
                    f"({str(kind).rpartition('.')[2]}) uses. Replace that layer, or write the "
                    "model in JAX."
                ) from None
    results = list(zip(signature.output_specs, args[0]))
    outputs = [value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT]
    changed = {s.target: value for s, value in results if s.kind == OutputKind.BUFFER_MUTATION}
    return program.call_spec.out_spec.unflatten(outputs), changed
