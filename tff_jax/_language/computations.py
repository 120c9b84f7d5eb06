"""The objects that the decorators return."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import federated_language as fl
from federated_language import framework
from federated_language.proto import computation_pb2 as pb
from google.protobuf import message

from tff_jax._language import values
from tff_jax._language.running import contexts
from tff_jax._language.tracing.signatures import Signature
from tff_jax._support.aliases import Traced, TypeSpec
from tff_jax_executor import api
from tff_jax_proto import files


class Computation(framework.ConcreteComputation):
    """A computation that takes pytrees, and can be called from any thread and under `jax.jit`."""

    def __init__(
        self,
        proto: pb.Computation,
        type_spec: fl.FunctionType | None = None,
        keyword: str | None = None,
    ) -> None:
        """A caller may pass the whole parameter by the name `keyword`."""
        stack = framework.get_context_stack()
        super().__init__(computation_proto=proto, context_stack=stack, annotated_type=type_spec)
        self._keyword = keyword

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["Computation", Any]:
        """Gives the computation that a call runs, and its arguments packed into one."""
        if not args and kwargs.keys() == {self._keyword}:
            args = tuple(kwargs.values())
            kwargs = {}
        return self, api.pack(self.type_signature, args, kwargs)

    def _invoke(self, argument: Any) -> Any:
        """Records the call if a computation is being traced, and otherwise runs it."""
        context = contexts.current()
        parameter = self.type_signature.parameter
        if isinstance(context, framework.FederatedComputationContext):
            value = None if parameter is None else values.to_value(argument, parameter)
            return context.invoke(self, value)
        if api.is_tracing():
            return contexts.current_runtime().invoke(self, argument)
        if isinstance(context, fl.program.FederatedContext):
            return context.invoke(self._with_plain_results, argument)
        return context.invoke(self, argument)

    @functools.cached_property
    def _with_plain_results(self) -> "Computation":
        """The same with results in dicts and tuples, which `federated_language.program` needs."""
        result = api.with_plain_containers(self.type_signature.result)
        return Computation(self.to_proto(), fl.FunctionType(self.type_signature.parameter, result))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _, argument = self._bind(args, kwargs)
        return self._invoke(argument)

    def __repr__(self) -> str:
        return f"<computation {self.type_signature}>"


class Polymorphic(framework.PolymorphicComputation):
    """Traces its function once for each type of argument.

    The base class keys its cache by `repr`, which confuses two containers of the same name.

    Args:
        signature: The function's parameters.
        trace: Traces the function for a parameter, and for whether that is spread.
        generalize: Gives the type to trace for, which may have `None` where an argument has sizes.
    """

    def __init__(
        self,
        signature: Signature,
        trace: Callable[[fl.Type | None, bool], Computation],
        generalize: Callable[[fl.Type, bool], fl.Type] = lambda type_spec, spread: type_spec,
    ) -> None:
        self._signature = signature
        self._trace = trace
        self._generalize = generalize
        self._traces: dict[tuple[fl.Type | None, bool], Computation] = {}
        self._lock = threading.RLock()

    def fn_for_argument_type(self, arg_type: TypeSpec, unpack: bool | None = None) -> Computation:
        """The trace for `arg_type`. With `unpack`, its fields are the function's arguments."""
        type_spec = None if arg_type is None else api.to_type(arg_type)
        parameter, spread = self._signature.matched(type_spec, unpack)
        key = self._generalize(parameter, spread), spread
        with self._lock:
            if key not in self._traces:
                try:
                    self._traces[key] = self._trace(*key)
                except message.Error as error:
                    name = self._signature.name
                    raise ValueError(f"Can't build {name}: {files.TOO_DEEP}") from error
            return self._traces[key]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Computation, Any]:
        argument, spread = self._signature.pack(args, kwargs)
        type_spec = None if spread is None else api.infer_type(argument)
        return self.fn_for_argument_type(type_spec, spread), argument

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        computation, argument = self._bind(args, kwargs)
        return computation._invoke(argument)

    def __repr__(self) -> str:
        return f"<polymorphic computation {self._signature.name}>"


def bind(
    computation: Traced, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[framework.ConcreteComputation, Any]:
    """The computation that a call with these arguments would run, and its one argument."""
    if isinstance(computation, Computation | Polymorphic):
        return computation._bind(args, kwargs)
    return computation, api.pack(concrete(computation, "call").type_signature, args, kwargs)


def concrete(computation: Traced, action: str) -> framework.ConcreteComputation:
    """Returns `computation` if it has one proto. Otherwise the error says what `action` needs."""
    if isinstance(computation, framework.ConcreteComputation):
        return computation
    if isinstance(computation, framework.PolymorphicComputation):
        raise TypeError(
            f"Can't {action} a polymorphic computation. Give its decorator the parameter types, "
            "or use computation.fn_for_argument_type(type)."
        )
    raise TypeError(
        f"Can't {action} a {type(computation).__name__}; expected what @jax_computation or "
        "@federated_computation returns."
    )
