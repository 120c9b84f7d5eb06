"""Traces a JAX function into a `Computation` proto."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from federated_language.proto import computation_pb2 as pb

from tff_jax._language.running import contexts
from tff_jax._language.tracing import symbolic
from tff_jax._support.aliases import TypeSpec
from tff_jax_executor import api
from tff_jax_proto import bindings, local, payloads, structs

ArgFn = Callable[[Any], tuple[Sequence[Any], dict[str, Any]]]
Specs = list[jax.ShapeDtypeStruct]

_SHAPE_ERRORS = (
    TypeError,
    ValueError,
    NotImplementedError,
    jax.errors.InconclusiveDimensionOperation,
)


def serialize_jax_computation(
    traced_fn: Callable[..., Any],
    arg_fn: ArgFn,
    parameter_type: TypeSpec,
    context_stack: fl.framework.ContextStack,
) -> pb.Computation:
    """Traces a JAX function into a proto. It is TFF's low-level form of `jax_computation`.

    Args:
        traced_fn: The function.
        arg_fn: From the parameter's value, in Python containers, `(args, kwargs)` for `traced_fn`.
        parameter_type: Anything that `to_type` takes; `None` if there is no parameter.
        context_stack: Such as `federated_language.framework.get_context_stack()`.

    Returns:
        A `Computation` proto whose `xla` field has the module and its bindings.
    """
    parameter = None if parameter_type is None else api.to_type(parameter_type)
    return trace(traced_fn, arg_fn, parameter, context_stack)[0]


def trace(
    function: Callable[..., Any],
    arg_fn: ArgFn,
    parameter: fl.Type | None,
    context_stack: fl.framework.ContextStack,
    dimensions: Sequence[symbolic.Dimensions] | None = None,
    differentiable: bool = False,
) -> tuple[pb.Computation, fl.FunctionType]:
    """Traces `function`, and returns the proto and its type, with the Python containers.

    The module takes flat tensors, in the order in which JAX would flatten the function's arguments.
    The proto's bindings say which of them each tensor of `parameter` is.
    """
    tensors = bindings.tensor_types(parameter, "parameter")
    order = _argument_order(arg_fn, parameter, len(tensors))
    parameter_indexes = np.argsort(order).tolist()
    dict_orders = _dict_orders(parameter)
    result_types = []  # Each trace of `flat_function` adds one, and the last is the one exported.

    def flat_function(*flat: jax.Array) -> list[Any]:
        args, kwargs = arg_fn(build(parameter, [flat[index] for index in parameter_indexes]))
        result = function(*args, **kwargs)
        if result is None:
            raise ValueError("The function returned None. A computation must return a value.")
        result_types.append(_restore_order(api.infer_type(result), dict_orders))
        bindings.tensor_types(result_types[-1], "result")
        return structs.flatten(api.ingest(result, result_types[-1], "result"))

    jitted = jax.jit(flat_function, keep_unused=True)
    candidates = [
        [jax.ShapeDtypeStruct(shapes[index], tensors[index].dtype) for index in order]
        for shapes in symbolic.candidates(dimensions or [tensor.shape for tensor in tensors])
    ]
    # In this context, a computation that the function calls becomes part of the trace.
    inline = contexts.LocalContext(contexts.current_runtime())
    with context_stack.install(inline), jax.enable_x64(any(map(structs.is_64_bit, tensors))):
        exported, chosen = _export_first(jitted, candidates)
        vjp = _export_vjp(jitted, chosen, exported) if differentiable else None
    type_spec = fl.FunctionType(parameter, result_types[-1])
    result_indexes = range(len(exported.out_avals))
    payload = payloads.pack_exported(exported, vjp)
    return local.create(payload, type_spec, parameter_indexes, result_indexes), type_spec


def build(type_spec: fl.Type | None, leaves: Sequence[Any], struct: Any = api.builder) -> Any:
    """Puts `leaves` into the Python containers of `type_spec`."""
    if type_spec is None:
        return None
    convert = api.converter(type_spec, tensor=lambda leaf: leaf, struct=struct)
    return convert(structs.unflatten(type_spec, leaves))


def _argument_order(arg_fn: ArgFn, parameter: fl.Type | None, count: int) -> list[int]:
    """Numbers the tensors, and lists the numbers in the order that JAX would flatten them."""

    def builder(type_spec: fl.StructType) -> Any:
        return tuple if api.prng_impl(type_spec) else api.builder(type_spec)

    def numbers(value: Any) -> Iterator[int]:
        if isinstance(value, _Number):
            yield value
        elif node := api.open_node(value):
            pairs = list(zip(node.names, node.children))
            if type(value) is dict:
                pairs.sort(key=lambda pair: str(pair[0]))
            for _, child in pairs:
                yield from numbers(child)

    args, kwargs = arg_fn(build(parameter, list(map(_Number, range(count))), builder))
    passed = numbers((tuple(args), dict(kwargs)))
    return list(dict.fromkeys([*passed, *range(count)]))  # Those that `arg_fn` drops come last.


class _Number(int):
    """A tensor's number. Its class tells it from any integer that `arg_fn` adds."""


def _dict_orders(type_spec: fl.Type | None) -> dict[frozenset[str], fl.StructType]:
    """The plain dicts in a parameter, by their keys."""
    found: dict[frozenset[str], fl.StructType] = {}
    if isinstance(type_spec, fl.StructType):
        for child in type_spec:
            found |= _dict_orders(child)
        if type_spec.python_container in (dict, None) and len(type_spec.fields()) == len(type_spec):
            found[frozenset(type_spec.fields())] = type_spec
    return found


def _restore_order(type_spec: fl.Type, orders: dict[frozenset[str], fl.StructType]) -> fl.Type:
    """Gives each dict in a result the order of the parameter's dict with the same keys.

    JAX sorts a dict's keys, and to TFF that is another type. Yet an updated model must be a model.
    """
    if not isinstance(type_spec, fl.StructType) or not orders:
        return type_spec
    fields = [(name, _restore_order(child, orders)) for name, child in type_spec.items()]
    names = type_spec.fields()
    container = type_spec.python_container
    if container is dict and names == sorted(names) and frozenset(names) in orders:
        by_name = dict(fields)
        fields = [(name, by_name[name]) for name in orders[frozenset(names)].fields()]
    return fl.StructWithPythonType(fields, container) if container else fl.StructType(fields)


def _export_first(
    jitted: jax.stages.Wrapped, candidates: list[Specs]
) -> tuple[jax.export.Exported, Specs]:
    """Exports with the first of the candidate shapes that the function can be traced with."""
    if not any(jax.export.is_symbolic_dim(size) for spec in candidates[0] for size in spec.shape):
        return _export(jitted, candidates[0]), candidates[0]
    for specs in candidates:
        try:
            return _export(jitted, specs), specs
        except _Unserializable:
            raise
        except _SHAPE_ERRORS as error:
            failure = error
    shapes = ", ".join(str(list(spec.shape)) for spec in specs)
    raise TypeError(
        f"Can't trace the function with the symbolic shapes {shapes}. Say how the sizes relate "
        "with polymorphic_shapes=, such as ('b, _', '2*b'), or declare fixed sizes if an operation "
        f"needs to know them. JAX says: {failure}"
    ) from failure


class _Unserializable(TypeError):
    """The function can't be stored, and other shapes would not help."""


def _export(jitted: jax.stages.Wrapped, specs: Specs) -> jax.export.Exported:
    """Exports for the CPU and for CUDA, or says what in the function prevents that."""
    try:
        traced = jitted.trace(*specs)
    except (AttributeError, jax.errors.ConcretizationTypeError) as error:
        if not any(text in str(error) for text in ("'device'", "devices()", "attribute device")):
            raise
        raise _Unserializable(
            "The function reads the device of a traced value, but a computation has no device "
            "until it runs. Remove that, and choose the device with "
            "tff_jax.set_local_execution_context(devices=...): all results are made there."
        ) from error
    if traced.jaxpr.effects:
        raise _no_callbacks(", ".join(sorted(type(e).__name__ for e in traced.jaxpr.effects)))
    try:
        return jax.export.export(jitted, platforms=("cpu", "cuda"))(*specs)
    except (NotImplementedError, ValueError) as error:
        if "callback" in str(error).lower():
            raise _no_callbacks(str(error)) from error
    # A few operations, such as `schur`, exist only on the CPU. Any other error comes again.
    return jax.export.export(jitted, platforms=("cpu",))(*specs)


def _no_callbacks(detail: str) -> Exception:
    return _Unserializable(
        "The function can't be serialized, because it has a host callback or another side effect "
        f"({detail}). Remove calls such as jax.debug.print and jax.pure_callback, and return the "
        "values instead."
    )


def _export_vjp(
    jitted: jax.stages.Wrapped, specs: Specs, exported: jax.export.Exported
) -> jax.export.Exported:
    """Exports the VJP, from the arguments and the results' cotangents to the arguments'.

    Integers and booleans have no cotangents.
    """
    varied = [index for index, spec in enumerate(specs) if api.is_inexact(spec)]
    results = filter(api.is_inexact, exported.out_avals)
    cotangents = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]

    def vjp(*flat: jax.Array) -> Any:
        primals = flat[: len(specs)]

        def inexact_part(*values: jax.Array) -> list[Any]:
            given = dict(zip(varied, values))
            outputs = jitted(*(given.get(index, primal) for index, primal in enumerate(primals)))
            return [jnp.asarray(output) for output in outputs if api.is_inexact(output)]

        _, pull_back = jax.vjp(inexact_part, *(primals[index] for index in varied))
        return pull_back(list(flat[len(specs) :]))

    return _export(jax.jit(vjp, keep_unused=True), [*specs, *cotangents])
