"""Has `torch.export` turn a module into a graph of operators that change nothing in place."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.nn.attention import SDPBackend, sdpa_kernel

from tff_jax._support.aliases import Native, Tree
from tff_jax.learning.models.adapters import arguments
from tff_jax.learning.models.pytorch import autograd, backward, layers

PREFIX = "module."  # Of each name in the graph.


class Traced(NamedTuple):
    program: ExportedProgram  # Its inputs are the leaves of `x`.
    customs: list[autograd.Custom]


class _Caller(torch.nn.Module):
    def __init__(self, module: Native, call: Callable[..., Tree]) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *leaves: torch.Tensor) -> Tree:
        return self._call(leaves)


def _arrays_of(outputs: Any) -> Tree:
    """Leaves out such as a language model's cache. A named tuple stays whole, for a loss."""
    if getattr(outputs, "logits", None) is not None and not isinstance(outputs, tuple):
        return outputs.logits
    if isinstance(outputs, Mapping) and type(outputs) is not dict:
        return {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor | tuple)}
    return outputs


def trace(
    module: Native,
    training: bool,
    frozen: frozenset[str],
    leaves: tuple[jax.ShapeDtypeStruct, ...],
    structure: Any,
) -> Traced:
    """For inputs of that form. The layers in `frozen` keep their running statistics."""
    customs: list[autograd.Custom] = []

    def call(leaves: tuple[torch.Tensor, ...]) -> Tree:
        x = structure.unflatten(leaves)
        with autograd.recording(customs):
            return _arrays_of(arguments.call(module, x, _innermost(module).forward))

    caller = _Caller(module, call).train(training)
    for name, layer in module.named_modules():
        if name in frozen and getattr(layer, "track_running_stats", False):
            layer.eval()
    given = structure.unflatten(f"{x.dtype}{list(x.shape)}" for x in leaves)
    with _explained(f"torch.export can't trace the module on {given}"):
        program = torch.export.export(caller, tuple(map(_zeros, leaves)))
        program = program.run_decompositions(_decompositions())
    for spec in program.graph_signature.output_specs:
        if spec.kind == OutputKind.PARAMETER_MUTATION:
            name = spec.target.removeprefix(PREFIX)
            raise autograd.Refused(f"a forward pass that changes {name!r}. Make it a buffer")
    return Traced(program, customs)


def _innermost(module: Native) -> Native:
    """One of peft's passes its arguments on."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def _zeros(like: jax.ShapeDtypeStruct) -> torch.Tensor:
    dtype = torch.int64 if like.dtype.kind in "iu" else getattr(torch, like.dtype.name)
    return torch.zeros(like.shape, dtype=dtype)


def _decompositions() -> Any:
    """PyTorch's, less those that would lose a gradient or be slow."""
    table = torch.export.default_decompositions()
    kept = {"detach.default", "std.correction", "std_mean.correction"}
    kept |= {f"{name}.vec" for name in layers.RESIZINGS}
    for operator in list(table.keys()):
        if operator.__name__ in kept or backward.name_of(operator) in backward.OF_PYTORCH:
            table.pop(operator)
    return table


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        # What it prints and warns of is about PyTorch's own internals.
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            sdpa_kernel(SDPBackend.MATH),
            torch.enable_grad(),
        ):
            yield
    except autograd.Refused:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{failure}: {cause}") from error
