"""Gives an operator PyTorch's own gradient, by tracing its backward pass too."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg

from tff_jax.learning.models.pytorch import autograd
from tff_jax.learning.models.pytorch.tensors import jax_dtype
from tff_jax_executor import api

# The operators that get PyTorch's gradient. JAX's gradient of each, or of the parts that it
# decomposes into, differs at a corner or overflows.
OF_PYTORCH = """abs atan2 celu clamp clamp_max clamp_min cosine_similarity hardsigmoid hardswish
    linalg_vector_norm log_sigmoid_forward logaddexp logaddexp2 logit max_unpool2d max_unpool3d mish
    norm sinc softplus softshrink xlogy""".split()

Arrays = list[jax.Array]
Evaluate = Callable[[GraphModule, Arrays], Arrays]  # Runs a graph in JAX.


class _TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_gradient: bool


@dataclasses.dataclass(frozen=True)
class _Input:
    """Stands for a tensor among an operator's arguments, so that they can be a cache's key."""

    index: int


class _Passes(NamedTuple):
    """A forward and a backward pass.

    One graph has both, so that they see the same random numbers. XLA drops the unused part.
    """

    graph: GraphModule  # As `_traced` gives it.
    results: tuple[_TensorType, ...]
    evaluate: Evaluate

    def ones(self) -> Arrays:
        """Gradients for the results, where any will do. Zeros could be optimized away."""
        return [jnp.ones(x.shape, jax_dtype(x.dtype)) for x in self.results if x.has_gradient]

    def forward(self, inputs: Sequence[jax.Array]) -> Arrays:
        return self.evaluate(self.graph, [*inputs, *self.ones()])[: len(self.results)]

    def backward(self, inputs: Sequence[jax.Array], gradients: Arrays) -> Arrays:
        """The gradients of the inputs that have one, from those of the results that have one."""
        return self.evaluate(self.graph, [*inputs, *gradients])[len(self.results) :]


def name_of(operator: Any) -> str:
    """An operator's name without its overload: "add" for `aten.add.Tensor`."""
    return getattr(operator, "__name__", str(operator)).partition(".")[0]


def is_needed(node: Node) -> bool:
    """Whether a node must get PyTorch's gradient. A power must if its exponent is a tensor."""
    name = name_of(node.target)
    return name in OF_PYTORCH or (name == "pow" and isinstance(node.args[1], Node))


def of_operator(node: Node, inputs: Arrays, evaluate: Evaluate) -> Any:
    """Runs one of PyTorch's own operators, with PyTorch's gradient.

    Such a backward pass is linear in the gradients. Its transpose is therefore the forward-mode
    derivative, which lets JAX differentiate the operator in both modes.
    """
    sources = node.all_input_nodes
    declared = node.meta["val"]
    arguments = (node.args, tuple(node.kwargs.items()))
    arguments = map_arg(arguments, lambda source: _Input(sources.index(source)))
    input_types = _types_of([source.meta["val"] for source in sources])
    result_types = _types_of(autograd.tensors_in(declared))
    graph = _traced_operator(node.target, arguments, input_types, result_types)
    passes = _Passes(graph, result_types, evaluate)

    @jax.custom_jvp
    def function(*inputs: jax.Array) -> Arrays:
        return passes.forward(inputs)

    @function.defjvp
    def _(inputs: Arrays, tangents: Arrays) -> tuple[Arrays, list[Any]]:
        outputs = function(*inputs)
        _, transposed = jax.vjp(functools.partial(passes.backward, inputs), passes.ones())
        (of_floats,) = transposed([t for t, x in zip(tangents, inputs) if api.is_inexact(x)])
        return outputs, [
            of_floats.pop(0) if api.is_inexact(x) else np.zeros(x.shape, jax.dtypes.float0)
            for x in outputs
        ]

    outputs = function(*inputs)
    return outputs if isinstance(declared, tuple | list) else outputs[0]


def of_custom(custom: autograd.Custom, node: Node, inputs: Arrays, evaluate: Evaluate) -> Arrays:
    """Runs a user's `torch.autograd.Function`, with its own backward pass as the gradient."""
    declared_inputs = _types_of([source.meta["val"] for source in node.args[0]])
    input_types = tuple(
        each._replace(has_gradient=is_differentiated)
        for each, is_differentiated in zip(declared_inputs, custom.differentiated)
    )
    result_types = _types_of(node.meta["val"])
    try:
        graph = _traced(custom.function, input_types, result_types)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise autograd.Refused(
            f"the torch.autograd.Function {custom.name}, which can't be traced ({cause}). Write it "
            "with detach()"
        ) from error
    passes = _Passes(graph, result_types, evaluate)

    def forward(*inputs: jax.Array) -> tuple[Arrays, Any]:
        return passes.forward(inputs), inputs

    def backward(inputs: Arrays, gradients: Arrays) -> tuple[Any, ...]:
        gradients = [g for g, result in zip(gradients, result_types) if result.has_gradient]
        found = passes.backward(inputs, gradients)
        return tuple(found.pop(0) if each.has_gradient else None for each in input_types)

    function = jax.custom_vjp(lambda *inputs: passes.forward(inputs))
    function.defvjp(forward, backward)
    return function(*inputs)


def _types_of(tensors: autograd.Tensors) -> tuple[_TensorType, ...]:
    return tuple(_TensorType(tuple(x.shape), x.dtype, x.is_floating_point()) for x in tensors)


@functools.lru_cache(maxsize=256)
def _traced_operator(
    operator: Any,
    arguments: Any,
    input_types: tuple[_TensorType, ...],
    result_types: tuple[_TensorType, ...],
) -> GraphModule:
    def function(*tensors: torch.Tensor) -> autograd.Tensors:
        args, keywords = map_aggregate(
            arguments, lambda x: tensors[x.index] if isinstance(x, _Input) else x
        )
        return autograd.tensors_in(operator(*args, **dict(keywords)))

    return _traced(function, input_types, result_types)


def _traced(
    function: Callable[..., autograd.Tensors],
    input_types: Sequence[_TensorType],
    result_types: Sequence[_TensorType],
) -> GraphModule:
    """Traces both passes of a function into one graph.

    The graph takes the inputs and then the outputs' gradients. It returns the outputs and then the
    inputs' gradients.
    """

    def both_passes(*tensors: torch.Tensor) -> autograd.Tensors:
        inputs = [
            x.detach().requires_grad_(its_type.has_gradient)
            for x, its_type in zip(tensors, input_types)
        ]
        outputs = function(*inputs)
        wanted = [x for x in inputs if x.requires_grad]
        float_outputs = [x for x in outputs if x.is_floating_point()]
        with_gradients = zip(float_outputs, tensors[len(input_types) :])
        connected = [(x, gradient) for x, gradient in with_gradients if x.requires_grad]
        if not connected:
            return [*outputs, *map(torch.zeros_like, wanted)]
        ends, gradients = zip(*connected)
        return [*outputs, *torch.autograd.grad(ends, wanted, gradients, materialize_grads=True)]

    types = [*input_types, *(each for each in result_types if each.has_gradient)]
    examples = [torch.empty(each.shape, dtype=each.dtype) for each in types]
    # PyTorch's warnings here are about its own internals.
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        graph = make_fx(both_passes, _decompositions(), "fake")(*examples)
        # A second trace takes out the changes in place, which a backward pass often makes.
        return make_fx(torch.func.functionalize(graph), _decompositions(), "fake")(*examples)


@functools.cache
def _decompositions() -> Any:
    return torch.export.default_decompositions().materialize()
