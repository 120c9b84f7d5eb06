"""Runs a PyTorch module in JAX, by interpreting the graph that `torch.export` gives."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tff_jax._support.aliases import Native, Tree
from tff_jax.learning.models import aten
from tff_jax.learning.models.model import Call


def export(
    module: Native, training: bool, frozen: frozenset[str], shape: tuple[int, ...], dtype: np.dtype
) -> ExportedProgram:
    x = torch.zeros(shape, dtype=torch.int64 if dtype.kind in "iu" else getattr(torch, dtype.name))
    module.train(training)
    for name, layer in module.named_modules():
        if name in frozen and getattr(layer, "track_running_stats", False):
            layer.eval()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about PyTorch's own internals.
            return torch.export.export(module, (x,)).run_decompositions()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"torch.export can't trace the module on {dtype}{list(shape)}: {cause}"
        ) from error


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(jnp.bfloat16)
    return tensor.detach().numpy()


def to_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    wide = np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)
    return torch.tensor(wide).to(dtype)


def interpret(program: ExportedProgram, weights: dict[str, Tree], call: Call) -> tuple[Tree, Tree]:
    """Returns the module's outputs, and the buffers that it changed."""
    signature, env = program.graph_signature, {}
    for spec in signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            env[spec.arg.name] = call.x
        elif spec.target in weights:
            env[spec.arg.name] = weights[spec.target]
        else:
            env[spec.arg.name] = jnp.asarray(to_numpy(program.constants[spec.target]))
    for number, node in enumerate(program.graph.nodes):
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda n: env[n.name])
        if node.op == "call_function":
            key = functools.partial(jax.random.fold_in, call.key, number)
            context = aten.Context(node.meta.get("val"), call.mask, key)
            try:
                env[node.name] = aten.run(node.target, context, args, kwargs)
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
