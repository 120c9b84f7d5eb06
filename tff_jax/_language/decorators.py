"""`jax_computation` and `federated_computation`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax
from federated_language import framework

from tff_jax._language import symbolic, tracer, values
from tff_jax._language.computations import Computation, Polymorphic
from tff_jax._language.signatures import Signature
from tff_jax_executor import api


def jax_computation(
    *args: Any, polymorphic_shapes: Any = None, differentiable: bool = False
) -> Any:
    """Traces a JAX function into a computation that holds a StableHLO module.

    Use it bare, with `()`, or with a type for each parameter: anything that `to_type` takes.
    Without types, the function is traced once for each type of argument that it meets.

    Args:
        *args: The function, the types, or the function followed by the types.
        polymorphic_shapes: A JAX shape spec such as `"b, 784"` or `"2*b"` for each argument,
            or `None`. A spec may be a container of specs, or one for all of an argument's tensors.
        differentiable: Also store the VJP, so that `jax.grad` can flow through the computation.
    """

    def define(function: Callable[..., Any], signature: Signature) -> Polymorphic:
        def with_shapes(parameter: Any, spread: bool) -> tuple[Any, Any]:
            if polymorphic_shapes is None:
                return parameter, None
            spec = _spec_for(polymorphic_shapes, signature, parameter, spread)
            return symbolic.apply_spec(spec, parameter)

        def trace(parameter: Any, spread: bool) -> Computation:
            proto, type_spec = tracer.trace(
                function,
                lambda value: signature.arguments(value, parameter, spread),
                parameter,
                framework.get_context_stack(),
                with_shapes(parameter, spread)[1],
                differentiable,
            )
            return Computation(proto, type_spec, None if spread else signature.first_keyword)

        return Polymorphic(signature, trace, lambda *key: with_shapes(*key)[0])

    return _decorate(args, define)


def federated_computation(*args: Any) -> Any:
    """Records a Python function of federated intrinsics and computations as a computation.

    Use it bare, with `()`, or with a type for each parameter, as `jax_computation`.
    """

    def define(function: Callable[..., Any], signature: Signature) -> Polymorphic:
        def trace(parameter: Any, spread: bool) -> Computation:
            def body(value: Any) -> fl.Value:
                positional, keywords = signature.arguments(value, parameter, spread)
                result = function(*positional, **keywords)
                if result is None:
                    raise ValueError(f"{signature.name} returned None; it must return a value.")
                return values.to_value(result)

            plain = (lambda: body(None)) if parameter is None else body
            plain.__name__ = signature.name
            traced = fl.federated_computation(plain, parameter)
            keyword = None if spread else signature.first_keyword
            return Computation(traced.to_proto(), traced.type_signature, keyword)

        return Polymorphic(signature, trace)

    return _decorate(args, define)


def _decorate(args: Sequence[Any], define: Callable[[Any, Signature], Polymorphic]) -> Any:
    if not args or not _is_function(args[0]):
        return lambda function: _define(function, args, define)
    return _define(args[0], args[1:], define)


def _define(
    function: Any, specs: Sequence[Any], define: Callable[[Any, Signature], Polymorphic]
) -> Any:
    if not callable(function):
        raise TypeError(f"Expected a function to decorate, got {function!r}.")
    signature = Signature(function)
    computation: Any = define(function, signature)
    if not signature.takes_arguments and len(specs) == 1 and specs[0] is None:
        specs = []  # TFF's way to say that there is no parameter.
    if specs or not signature.takes_arguments:
        parameter, spread = signature.declared([api.to_type(spec) for spec in specs])
        computation = computation.fn_for_argument_type(parameter, spread)
    computation.__doc__, computation.__name__ = function.__doc__, signature.name
    return computation


def _is_function(value: Any) -> bool:
    """Dtypes and Equinox modules are callable too, and here they are types."""
    if isinstance(value, type) or not callable(value):
        return False
    return isinstance(value, functools.partial) or not any(
        hasattr(leaf, "shape") for leaf in jax.tree.leaves(value)
    )


def _spec_for(specs: Any, signature: Signature, parameter: Any, spread: bool) -> Any:
    """Arranges `polymorphic_shapes` as the parameter is arranged."""
    if isinstance(specs, str):
        return specs
    count = len(parameter) if spread else int(parameter is not None)
    node = api.open_node(specs)
    if node is not None and any(node.names):
        return specs
    if node is None or len(node.children) != count:
        raise ValueError(
            f"polymorphic_shapes needs one spec for each of the {count} arguments of "
            f"{signature.name}, got {specs!r}."
        )
    if not spread:
        return node.children[0] if count else None
    return tuple(node.children[position] for position in signature.positions(parameter))
