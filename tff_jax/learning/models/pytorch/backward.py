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

# JAX's gradient of these, or of their parts, is another at a corner, or overflows.
OF_PYTORCH = """abs atan2 celu clamp clamp_max clamp_min cosine_similarity hardsigmoid hardswish
    linalg_vector_norm log_sigmoid_forward logaddexp logaddexp2 logit max_unpool2d max_unpool3d mish
    norm sinc softplus softshrink xlogy""".split()

Arrays = list[jax.Array]
Evaluate = Callable[[GraphModule, Arrays], Arrays]


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_gradient: bool


@dataclasses.dataclass(frozen=True)
class _Place:
    """Of a tensor among an operator's inputs."""

    index: int


def name_of(operator: Any) -> str:
    return getattr(operator, "__name__", str(operator)).partition(".")[0]


def is_needed(node: Node) -> bool:
    name = name_of(node.target)
    return name in OF_PYTORCH or (name == "pow" and isinstance(node.args[1], Node))


def of_operator(node: Node, inputs: Arrays, evaluate: Evaluate) -> Any:
    """Its backward pass is linear, so it can be differentiated in both modes."""
    sources, result = node.all_input_nodes, node.meta["val"]
    call = map_arg((node.args, tuple(node.kwargs.items())), lambda x: _Place(sources.index(x)))
    forms = _forms([x.meta["val"] for x in sources]), _forms(autograd.tensors_in(result))
    passes = _Passes(_traced_operator(node.target, call, *forms), forms[1], evaluate)

    function = jax.custom_jvp(lambda *inputs: passes.forward(inputs))

    def differentiated(inputs: Arrays, tangents: Arrays) -> tuple[Arrays, list[Any]]:
        outputs = function(*inputs)
        _, transposed = jax.vjp(functools.partial(passes.backward, inputs), passes.ones())
        (found,) = transposed([t for t, x in zip(tangents, inputs) if api.is_inexact(x)])
        none = functools.partial(np.zeros, dtype=jax.dtypes.float0)
        return outputs, [found.pop(0) if api.is_inexact(x) else none(x.shape) for x in outputs]

    function.defjvp(differentiated)
    return function(*inputs) if isinstance(result, tuple | list) else function(*inputs)[0]


def of_custom(custom: autograd.Custom, node: Node, inputs: Arrays, evaluate: Evaluate) -> Arrays:
    given = _forms([x.meta["val"] for x in node.args[0]])
    given = tuple(x._replace(has_gradient=has) for x, has in zip(given, custom.differentiated))
    results = _forms(node.meta["val"])
    try:
        passes = _Passes(_traced(custom.function, given, results), results, evaluate)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise autograd.Refused(
            f"the torch.autograd.Function {custom.name}, which can't be traced ({cause}). Write it "
            "with detach()"
        ) from error

    def pulled(inputs: Arrays, gradients: Arrays) -> tuple[Any, ...]:
        found = passes.backward(inputs, [g for g, x in zip(gradients, results) if x.has_gradient])
        return tuple(found.pop(0) if x.has_gradient else None for x in given)

    function = jax.custom_vjp(lambda *inputs: passes.forward(inputs))
    function.defvjp(lambda *inputs: (passes.forward(inputs), inputs), pulled)
    return function(*inputs)


class _Passes(NamedTuple):
    """One graph has both, so that they see the same random numbers. XLA drops the unused part."""

    graph: GraphModule
    results: tuple[_Form, ...]
    evaluate: Evaluate

    def ones(self) -> Arrays:
        """Some gradients for the results. Zeros could take a shortcut."""
        return [jnp.ones(x.shape, jax_dtype(x.dtype)) for x in self.results if x.has_gradient]

    def forward(self, inputs: Sequence[jax.Array]) -> Arrays:
        return self.evaluate(self.graph, [*inputs, *self.ones()])[: len(self.results)]

    def backward(self, inputs: Sequence[jax.Array], gradients: Arrays) -> Arrays:
        return self.evaluate(self.graph, [*inputs, *gradients])[len(self.results) :]


def _forms(tensors: autograd.Tensors) -> tuple[_Form, ...]:
    return tuple(_Form(tuple(x.shape), x.dtype, x.is_floating_point()) for x in tensors)


@functools.lru_cache(maxsize=256)
def _traced_operator(operator: Any, call: Any, *forms: tuple[_Form, ...]) -> GraphModule:
    def function(*tensors: torch.Tensor) -> autograd.Tensors:
        args, pairs = map_aggregate(call, lambda x: tensors[x.index] if type(x) is _Place else x)
        return autograd.tensors_in(operator(*args, **dict(pairs)))

    return _traced(function, *forms)


def _traced(
    function: Callable[..., autograd.Tensors], given: Sequence[_Form], results: Sequence[_Form]
) -> GraphModule:
    """From the inputs and the outputs' gradients to the outputs and the inputs' gradients."""

    def both(*tensors: torch.Tensor) -> autograd.Tensors:
        inputs = [x.detach().requires_grad_(f.has_gradient) for x, f in zip(tensors, given)]
        outputs, wanted = function(*inputs), [x for x in inputs if x.requires_grad]
        pairs = zip((x for x in outputs if x.is_floating_point()), tensors[len(given) :])
        found = [torch.zeros_like(x) for x in wanted]
        if used := [(x, gradient) for x, gradient in pairs if x.requires_grad]:
            ends, gradients = zip(*used)
            found = torch.autograd.grad(ends, wanted, gradients, materialize_grads=True)
        return [*outputs, *found]

    forms = [*given, *(x for x in results if x.has_gradient)]
    examples = [torch.empty(x.shape, dtype=x.dtype) for x in forms]
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        graph = make_fx(both, _decompositions(), "fake")(*examples)
        return make_fx(torch.func.functionalize(graph), _decompositions(), "fake")(*examples)


@functools.cache
def _decompositions() -> Any:
    return torch.export.default_decompositions().materialize()
