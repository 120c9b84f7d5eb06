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
_HOOKS = "a backward hook. Write it as a torch.autograd.Function, or put it in the optimizer"
_patching = threading.RLock()


class Refused(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"tff-jax can't give PyTorch's gradients for {what}.")


class Custom(NamedTuple):
    """One use of a `torch.autograd.Function`."""

    name: str
    function: Callable[..., Tensors]  # Of its tensors alone.
    differentiated: list[bool]  # For each of those.


@torch.library.custom_op("tff_jax::custom_function", mutates_args=())
def _mark(inputs: Tensors, outputs: Tensors, number: int) -> Tensors:
    """Stands in the graph for the `Custom` of this number."""
    return [x.clone() for x in outputs]


_mark.register_fake(lambda inputs, outputs, number: [torch.empty_like(x) for x in outputs])
MARK = torch.ops.tff_jax.custom_function.default


def check_hooks(module: Native) -> None:
    for name, each in [*module.named_modules(), *module.named_parameters()]:
        kinds = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
        if any(getattr(each, kind, None) for kind in kinds):
            raise Refused(f"{name or 'the module'!r}, which has {_HOOKS}")


@contextlib.contextmanager
def recording(customs: list[Custom]) -> Iterator[None]:
    """Around a module's call, while it is traced. `customs` gets the functions that it uses."""
    stops, tracing = _Stops(), threading.get_ident()

    def forward_of(kind: Any) -> Callable[..., Any]:
        plain = next(vars(each)["forward"] for each in kind.__mro__ if "forward" in vars(each))

        @functools.wraps(plain)
        def forward(*args: Any) -> Any:
            if threading.get_ident() != tracing:
                return plain(*args)
            is_applied = stops.is_in_a_function()
            with stops.restored():
                if not (is_applied and any(x.requires_grad for x in tensors_in(args))):
                    return plain(*args)
                if kind is CheckpointFunction:  # It only saves memory.
                    with torch.enable_grad():
                        return args[1](*args[3:])
                result = plain(*_mapped(args, lambda x: x.detach().clone()))
            customs.append(_custom(kind, args[isinstance(args[0], FunctionCtx) :]))
            return _replaced(result, MARK(tensors_in(args), tensors_in(result), len(customs) - 1))

        return forward

    # A module may have bound `apply` long before, but that looks `forward` up at each call.
    patch = mock.patch.object(FunctionMeta, "forward", property(forward_of), create=True)
    with _patching, patch, torch.enable_grad(), stops:
        yield


def _custom(kind: Any, args: Any) -> Custom:
    def function(*tensors: torch.Tensor) -> Tensors:
        return tensors_in(kind.apply(*_replaced(args, tensors)))

    return Custom(kind.__name__, function, [x.requires_grad for x in tensors_in(args)])


def tensors_in(tree: Any) -> Tensors:
    found: Tensors = []
    map_aggregate(tree, lambda x: found.append(x) if isinstance(x, torch.Tensor) else None)
    return found


def _replaced(tree: Any, tensors: Any) -> Any:
    rest = iter(tensors)
    return _mapped(tree, lambda _: next(rest))


def _mapped(tree: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return map_aggregate(tree, lambda x: function(x) if isinstance(x, torch.Tensor) else x)


class _Stops(torch.overrides.TorchFunctionMode):
    """Puts a `detach` wherever PyTorch's gradient stops."""

    def __init__(self) -> None:
        super().__init__()
        self._shared: dict[int, Any] = {}  # Storage that both needs a gradient and was detached.
        self._is_enabled = True  # As the module's own code last set gradients.

    def is_in_a_function(self) -> bool:
        """Whether only an `autograd.Function` has turned gradients off."""
        is_off = not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        return is_off and self._is_enabled

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Around a function's forward pass, after which PyTorch turns gradients on unseen."""
        before = self._is_enabled
        yield
        self._is_enabled = before

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_data = getattr(function, "__self__", None) is torch.Tensor.data
        if name == "_set_grad_enabled":
            self._is_enabled = args[0]
        if name == "register_hook":
            raise Refused(_HOOKS)
        if is_data and name == "__set__":
            raise Refused("an assignment to a tensor's .data. Make a new tensor instead")
        if is_data or name == "detach":
            tensor = tensors_in((args, kwargs))[0]
            return self._detached(tensor) if tensor.requires_grad else tensor.detach()
        if name == "detach_" or (
            name == "requires_grad_" and False in (*args[1:], *kwargs.values())
        ):
            if args[0].requires_grad:
                raise Refused(f"{name}() in a forward pass. Use detach()")
        elif name != "requires_grad_":
            self._check_changes(name, args, kwargs)
        if not torch.is_grad_enabled() and name != "__get__" and function is not MARK:
            args, kwargs = _mapped((args, kwargs), self._detached)
        if name in _RECURRENT and len(args) == 9 and args[4] > 1 and args[5] and args[6]:
            return _layer_by_layer(function, *args)
        return function(*args, **kwargs)

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            storage = tensor.untyped_storage()
            self._shared[id(storage)] = storage
        return tensor.detach() if tensor.requires_grad else tensor

    def _check_changes(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        is_in_place = name.endswith("_") and not name.endswith("__")
        is_in_place |= name == "__setitem__" or name in _ASSIGNMENTS or bool(kwargs.get("inplace"))
        for tensor in tensors_in((args[:1] if is_in_place else (), kwargs.get("out"))):
            is_hidden = not torch.is_grad_enabled()
            if is_hidden if tensor.requires_grad else id(tensor.untyped_storage()) in self._shared:
                raise Refused(
                    f"{name}, which changes a tensor in place under no_grad, or through detach() "
                    "or .data. Change a clone() of it instead"
                )


def _layer_by_layer(function: Any, x: torch.Tensor, hidden: Any, weights: Any, *rest: Any) -> Any:
    """A stack of recurrent layers, with the dropout between them that tracing would leave out."""
    has_biases, layers, rate, training, is_both_ways, is_batch_first = rest
    is_pair, count, ends = not isinstance(hidden, torch.Tensor), len(weights) // layers, []
    for layer in range(layers):
        own = [each.chunk(layers)[layer] for each in (hidden if is_pair else [hidden])]
        x = torch.nn.functional.dropout(x, rate) if layer else x
        options = has_biases, 1, 0.0, training, is_both_ways, is_batch_first
        x, *end = function(
            x, own if is_pair else own[0], weights[layer * count :][:count], *options
        )
        ends.append(end)
    return x, *map(torch.cat, zip(*ends))
