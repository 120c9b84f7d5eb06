"""Writes into a traced graph what `torch.export` would lose of a module's gradients.

That is `no_grad`, `.data`, a `torch.autograd.Function`'s own backward pass, and the dropout inside
a recurrent layer. What can't be written, such as a hook, is refused.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.fx.node import map_aggregate
from torch.utils.checkpoint import CheckpointFunction

from tff_jax._support.aliases import Native

Tensors = list[torch.Tensor]

_RECURRENT = "lstm", "gru", "rnn_tanh", "rnn_relu"
_ASSIGNMENTS = {f"__i{x}__" for x in "add sub mul div truediv floordiv mod pow".split()}
_HOOK_ATTRIBUTES = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
_A_HOOK = "a backward hook. Write it as a torch.autograd.Function, or put it in the optimizer"
_patching = threading.RLock()  # The patch in `recording` is seen by every thread.


class Refused(NotImplementedError):
    """The module does something for which the gradients here would differ from PyTorch's."""

    def __init__(self, what: str) -> None:
        super().__init__(f"tff-jax can't give PyTorch's gradients for {what}.")


class Custom(NamedTuple):
    """One use of a `torch.autograd.Function`."""

    name: str
    function: Callable[..., Tensors]  # It takes only the tensors among the arguments.
    differentiated: list[bool]  # Whether each of those needs a gradient.


@torch.library.custom_op("tff_jax::custom_function", mutates_args=())
def _mark(inputs: Tensors, outputs: Tensors, number: int) -> Tensors:
    """An operator that stands in the graph for the `Custom` of this number."""
    return [x.clone() for x in outputs]


_mark.register_fake(lambda inputs, outputs, number: [torch.empty_like(x) for x in outputs])
MARK = torch.ops.tff_jax.custom_function.default


def check_hooks(module: Native) -> None:
    """Raises `Refused` if a layer or a parameter has a backward hook."""
    for name, part in [*module.named_modules(), *module.named_parameters()]:
        if any(getattr(part, attribute, None) for attribute in _HOOK_ATTRIBUTES):
            raise Refused(f"{name or 'the module'!r}, which has {_A_HOOK}")


@contextlib.contextmanager
def recording(customs: list[Custom]) -> Iterator[None]:
    """Goes around a module's call while it is traced.

    It puts a `detach` in the graph wherever the gradient stops. For each `autograd.Function` that
    the module applies, it appends a `Custom` to `customs` and puts a `MARK` in the graph.
    """
    stops = _GradientStops()
    tracing_thread = threading.get_ident()

    def forward_of(cls: Any) -> Callable[..., Any]:
        original = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))

        @functools.wraps(original)
        def forward(*args: Any) -> Any:
            if threading.get_ident() != tracing_thread:
                return original(*args)
            is_applied = stops.is_in_a_function()  # The module could also call `forward` directly.
            with stops.restored():
                if not (is_applied and any(x.requires_grad for x in tensors_in(args))):
                    return original(*args)
                if cls is CheckpointFunction:  # It only saves memory, so its body is traced as is.
                    _context, function, _preserves_rng, *inputs = args
                    with torch.enable_grad():
                        return function(*inputs)
                result = original(*_mapped(args, lambda x: x.detach().clone()))
            has_context = isinstance(args[0], FunctionCtx)
            customs.append(_custom(cls, args[1:] if has_context else args))
            return _replaced(result, MARK(tensors_in(args), tensors_in(result), len(customs) - 1))

        return forward

    # `apply` can't be patched, since a module may have bound it long before. But it looks up
    # `forward` at each call, and a property of the metaclass intercepts that for every subclass.
    patch = mock.patch.object(FunctionMeta, "forward", property(forward_of), create=True)
    with _patching, patch, torch.enable_grad(), stops:
        yield


def tensors_in(tree: Any) -> Tensors:
    """The tensors in nested tuples, lists and dicts, in order."""
    found: Tensors = []
    map_aggregate(tree, lambda x: found.append(x) if isinstance(x, torch.Tensor) else None)
    return found


def _replaced(tree: Any, tensors: Any) -> Any:
    """A copy of `tree` with these tensors in place of its own."""
    remaining = iter(tensors)
    return _mapped(tree, lambda _: next(remaining))


def _mapped(tree: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return map_aggregate(tree, lambda x: function(x) if isinstance(x, torch.Tensor) else x)


def _custom(cls: Any, args: Any) -> Custom:
    def function(*tensors: torch.Tensor) -> Tensors:
        return tensors_in(cls.apply(*_replaced(args, tensors)))

    return Custom(cls.__name__, function, [x.requires_grad for x in tensors_in(args)])


class _GradientStops(torch.overrides.TorchFunctionMode):
    """Sees each call of a PyTorch function, and adds a `detach` wherever the gradient stops."""

    def __init__(self) -> None:
        super().__init__()
        # By id, the storage of each tensor that needs a gradient and also has a detached view.
        self._aliased_storage: dict[int, Any] = {}
        self._is_enabled = True  # Whether gradients are on, as the module's own code last set them.

    def is_in_a_function(self) -> bool:
        """Whether gradients are off only because an `autograd.Function` is being applied."""
        is_off = not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        return is_off and self._is_enabled

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Goes around a function's forward pass, after which PyTorch turns gradients on unseen."""
        before = self._is_enabled
        yield
        self._is_enabled = before

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name == "_set_grad_enabled":
            self._is_enabled = args[0]
        if name == "register_hook":
            raise Refused(_A_HOOK)

        is_dot_data = getattr(function, "__self__", None) is torch.Tensor.data
        if is_dot_data and name == "__set__":
            raise Refused("an assignment to a tensor's .data. Make a new tensor instead")
        if is_dot_data or name == "detach":
            tensor = tensors_in((args, kwargs))[0]
            return self._detached(tensor) if tensor.requires_grad else tensor.detach()

        turns_gradient_off = name == "requires_grad_" and False in (*args[1:], *kwargs.values())
        if name == "detach_" or turns_gradient_off:
            if args[0].requires_grad:
                raise Refused(f"{name}() in a forward pass. Use detach()")
        elif name != "requires_grad_":
            self._refuse_hidden_changes(name, args, kwargs)

        if not torch.is_grad_enabled() and name != "__get__" and function is not MARK:
            args, kwargs = _mapped((args, kwargs), self._detached)
        if name in _RECURRENT and len(args) == len(_Recurrence._fields):
            stack = _Recurrence(*args)
            if stack.layers > 1 and stack.dropout and stack.training:
                return _layer_by_layer(function, stack)
        return function(*args, **kwargs)

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            return tensor
        storage = tensor.untyped_storage()
        self._aliased_storage[id(storage)] = storage
        return tensor.detach()

    def _refuse_hidden_changes(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Raises `Refused` if a call changes a tensor in place, unseen by PyTorch's gradient."""
        is_in_place = (
            (name.endswith("_") and not name.endswith("__"))
            or name == "__setitem__"
            or name in _ASSIGNMENTS
            or bool(kwargs.get("inplace"))
        )
        changed = tensors_in((args[:1] if is_in_place else (), kwargs.get("out")))
        for tensor in changed:
            if tensor.requires_grad:
                is_hidden = not torch.is_grad_enabled()
            else:
                is_hidden = id(tensor.untyped_storage()) in self._aliased_storage
            if is_hidden:
                raise Refused(
                    f"{name}, which changes a tensor in place under no_grad, or through detach() "
                    "or .data. Change a clone() of it instead"
                )


class _Recurrence(NamedTuple):
    """The arguments of `torch.lstm` and its like."""

    x: torch.Tensor
    hidden: Any  # A tensor, or for an LSTM a pair of them.
    weights: Any
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool


def _layer_by_layer(function: Any, stack: _Recurrence) -> Any:
    """Runs a stack of recurrent layers one by one, with the dropout that tracing would lose."""
    is_pair = not isinstance(stack.hidden, torch.Tensor)
    first_states = stack.hidden if is_pair else [stack.hidden]
    weights_per_layer = len(stack.weights) // stack.layers
    x = stack.x
    last_states = []
    for layer in range(stack.layers):
        hidden = [state.chunk(stack.layers)[layer] for state in first_states]
        if layer > 0:
            x = torch.nn.functional.dropout(x, stack.dropout)
        start = layer * weights_per_layer
        one_layer = stack._replace(
            x=x,
            hidden=hidden if is_pair else hidden[0],
            weights=stack.weights[start : start + weights_per_layer],
            layers=1,
            dropout=0.0,
        )
        x, *last = function(*one_layer)
        last_states.append(last)
    return x, *map(torch.cat, zip(*last_states))
