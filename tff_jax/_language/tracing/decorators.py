"""`jax_computation` and `federated_computation`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax
from federated_language import framework

from tff_jax._language import values
from tff_jax._language.computations import Computation, Polymorphic
from tff_jax._language.tracing import symbolic, tracer
from tff_jax._language.tracing.signatures import Signature
from tff_jax._language.tracing.symbolic import ShapeSpec
from tff_jax._support.aliases import Traced, TypeSpec
from tff_jax_executor import api

Define = Callable[[Callable[..., Any], Signature], Polymorphic]


def jax_computation(
    *args: Any, polymorphic_shapes: ShapeSpec = None, differentiable: bool = False
) -> Traced:
    """Traces a JAX function into a computation, which holds it as a StableHLO module.

    Use it bare, with `()`, or with a type for each parameter: anything that `to_type` takes.
    Without types, the function is traced once for each type of argument that it meets.

    Args:
        *args: The function, the types, or the function followed by the types.
        polymorphic_shapes: A JAX shape spec such as `"b, 784"` or `"2*b"` for each argument,
            or `None`. A spec may be a container of specs, or one for all of an argument's tensors.
        differentiable: Also store the VJP, so that `jax.grad` can flow through the computation.

    Returns:
        The computation, to call, save or give to an intrinsic; or, given no function, a decorator.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> @tff.jax_computation((np.float32, [None]))
        ... def total(x):
        ...     return x.sum()
        >>> print(total.type_signature, total([1, 2, 3]))
        (float32[?] -> float32) 6.0
    """

    def define(function: Callable[..., Any], signature: Signature) -> Polymorphic:
        def with_shapes(parameter: fl.Type, spread: bool) -> tuple[Any, Any]:
            """The parameter with `None` for its symbolic sizes, and its tensors' dimensions."""
            if polymorphic_shapes is None:
                return parameter, None
            spec = _spec_for(polymorphic_shapes, signature, parameter, spread)
            return symbolic.apply_spec(spec, parameter)

        def generalize(parameter: fl.Type, spread: bool) -> fl.Type:
            general, _ = with_shapes(parameter, spread)
            return general

        def trace(parameter: fl.Type, spread: bool) -> Computation:
            arg_fn = functools.partial(signature.arguments, type_spec=parameter, spread=spread)
            stack = framework.get_context_stack()
            _, shapes = with_shapes(parameter, spread)
            proto, type_spec = tracer.trace(
                function, arg_fn, parameter, stack, shapes, differentiable
            )
            return Computation(proto, type_spec, None if spread else signature.first_keyword)

        return Polymorphic(signature, trace, generalize)

    return _decorate(args, define)


def federated_computation(*args: Any) -> Traced:
    """Records a Python function of intrinsics and other computations as one computation.

    The function runs once, on stand-ins. Arithmetic belongs in a `jax_computation`. In a call, a
    value at the clients is a list.

    Args:
        *args: The function, the types, or the function followed by the types, as for
            `jax_computation`.

    Returns:
        The computation, to call, save or nest; or, given no function, a decorator.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def average(values):
        ...     return tff.federated_mean(values)
        >>> print(average([1, 2, 6]))
        3.0
    """

    def define(function: Callable[..., Any], signature: Signature) -> Polymorphic:
        def trace(parameter: fl.Type, spread: bool) -> Computation:
            def body(value: fl.Value) -> fl.Value:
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


def _decorate(args: Sequence[Any], define: Define) -> Traced:
    """Gives the computation if `args` begin with the function, and otherwise a decorator."""
    if not args or not _is_function(args[0]):
        return lambda function: _define(function, args, define)
    return _define(args[0], args[1:], define)


def _define(function: Any, specs: Sequence[TypeSpec], define: Define) -> Traced:
    """Traces `function` now if its types are known, and otherwise leaves it polymorphic."""
    if not callable(function):
        raise TypeError(f"Expected a function to decorate, got {function!r}.")
    signature = Signature(function)
    computation: Traced = define(function, signature)
    if not signature.takes_arguments and len(specs) == 1 and specs[0] is None:
        specs = []  # TFF's way to say that there is no parameter.
    if specs or not signature.takes_arguments:
        parameter, spread = signature.declared([api.to_type(spec) for spec in specs])
        computation = computation.fn_for_argument_type(parameter, spread)
    computation.__doc__ = function.__doc__
    computation.__name__ = signature.name
    return computation


def _is_function(value: object) -> bool:
    """Whether it is the function to trace. Dtypes and Equinox modules are callable, but types."""
    if isinstance(value, type) or not callable(value):
        return False
    has_arrays = any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(value))
    return isinstance(value, functools.partial) or not has_arrays


def _spec_for(
    specs: ShapeSpec, signature: Signature, parameter: fl.Type, spread: bool
) -> ShapeSpec:
    """Arranges `polymorphic_shapes` as the parameter is arranged."""
    if isinstance(specs, str):
        return specs
    count = 0 if parameter is None else 1
    if spread:
        count = len(parameter)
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
