"""Implements `federated_language`'s asynchronous `Executor` interface on a `Runtime`."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any

import federated_language as fl
import jax
from federated_language import framework
from federated_language.proto import computation_pb2 as pb

from tff_jax_executor import runtime, snapshots
from tff_jax_executor.kernels import programs
from tff_jax_executor.kernels.programs import Program
from tff_jax_executor.runtime import Runtime
from tff_jax_executor.values import arguments, columns, devices, pytrees, results, types
from tff_jax_executor.values.columns import Value

_PROGRAMS = framework.ConcreteComputation, framework.ComputationBuildingBlock, pb.Computation


class _Function:
    """A function as an executor holds it. Calling it runs it, and gives `Struct`s for structs."""

    def __init__(self, function: Any, type_spec: fl.FunctionType, runner: Runtime) -> None:
        self.type_signature = type_spec
        self._function = function
        self._runner = runner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        type_spec = self.type_signature
        argument = runtime.ingest(runtime.pack(type_spec, args, kwargs), type_spec)
        result = self._runner.run(self._function, type_spec, _for_engine(argument))
        return _represent(result, type_spec.result, self._runner)


class XlaValue(framework.ExecutorValue):
    """A value that an `XlaExecutor` holds. Only an executor makes these."""

    def __init__(self, value: Value, type_spec: fl.Type, runner: Runtime) -> None:
        self._value = value
        self._type_signature = type_spec
        self._runner = runner

    @property
    def type_signature(self) -> fl.Type:
        """Its TFF type."""
        return self._type_signature

    @functools.cached_property
    def internal_representation(self) -> Any:
        """NumPy values in `Struct`s and lists, or a callable for a function."""
        return _represent(self._value, self._type_signature, self._runner)

    @property
    def reference(self) -> Any:
        """The `internal_representation`, under `federated_language`'s name for it."""
        return self.internal_representation

    async def compute(self) -> Any:
        """Fetches it as `internal_representation` does, off the event loop."""
        return await asyncio.to_thread(_represent, self._value, self._type_signature, self._runner)


class XlaExecutor(framework.Executor):
    """Runs local and federated computations, as an asynchronous `Executor` of TFF's.

    All work happens on threads, so the event loop stays free and calls overlap.

    Args:
        device: "cpu", "gpu" or a `jax.Device`. By default, JAX's.
        default_num_clients: The size of the cohort when a call's argument doesn't show it.
    """

    def __init__(self, device: devices.DeviceSpec = None, *, default_num_clients: int = 0) -> None:
        self._runner = Runtime(device_spec=device, default_num_clients=default_num_clients)

    def close(self) -> None:
        """Does nothing: values own their memory, and `federated_language` reuses an executor."""

    def create_value(self, value: Any, type_spec: Any = None) -> Coroutine[Any, Any, XlaValue]:
        """Embeds `value`, which is data or a computation, as `type_spec` or the type that it has.

        Data is copied at once, so the caller is free to change its arrays.
        """
        embed = functools.partial(_embed, value, type_spec, self._runner)
        if isinstance(value, _PROGRAMS):
            return asyncio.to_thread(embed)
        return snapshots.read_now(embed, lambda embedded: embedded)

    async def create_struct(self, elements: Any) -> XlaValue:
        """Joins `elements`, a `Struct`, tuple or dict of `XlaValue`s, into one."""
        node = pytrees.open_node(elements)
        if node is None:
            raise TypeError(f"Expected a Struct, tuple or dict of XlaValues, got {elements!r}.")
        children = [_checked(child) for child in node.children]
        type_spec = fl.StructType(list(zip(node.names, (c.type_signature for c in children))))
        return XlaValue(tuple(child._value for child in children), type_spec, self._runner)

    async def create_selection(
        self, source: XlaValue, index: int | None = None, name: str | None = None
    ) -> XlaValue:
        """Selects a field of the struct `source`, by its `index` or by its `name`."""
        type_spec = _checked(source).type_signature
        if not isinstance(type_spec, fl.StructType):
            raise TypeError(f"Can select only from a struct, not from {type_spec}.")
        if (index is None) == (name is None):
            raise ValueError("Select a field by its index or by its name: give one of them.")
        if index is None:
            names = [each for each, _ in type_spec.items()]
            if pytrees.field_name(name) not in names:
                raise ValueError(f"{type_spec} has no field named {name!r}.")
            index = names.index(pytrees.field_name(name))
        if not 0 <= index < len(type_spec):
            raise IndexError(f"Index {index} is out of range for {type_spec}.")
        return XlaValue(source._value[index], type_spec[index], self._runner)

    async def create_call(self, comp: XlaValue, arg: XlaValue | None = None) -> XlaValue:
        """Runs the function `comp` on `arg`, if it takes one, and gives the result."""
        type_spec = _checked(comp).type_signature
        if not isinstance(type_spec, fl.FunctionType):
            raise TypeError(f"Can call only a function, not a value of type {type_spec}.")
        expected = type_spec.parameter
        actual = None if arg is None else _checked(arg).type_signature
        if expected is None or actual is None:
            fits = expected is None and actual is None
        else:
            fits = expected.is_assignable_from(actual)
        if not fits:
            raise TypeError(f"Expected an argument of type {expected}, got {actual}.")
        return await asyncio.to_thread(self._call, comp, arg)

    def _call(self, comp: XlaValue, arg: XlaValue | None) -> XlaValue:
        type_spec = comp.type_signature
        argument = None
        if arg is not None:
            default = self._runner.default_num_clients
            count = arguments.count_clients(arg._value, arg.type_signature, default)
            argument = columns.repeat_shared(_for_engine(arg._value), type_spec.parameter, count)
        result = self._runner.run(_unwrapped(comp._value), type_spec, argument)
        return XlaValue(jax.block_until_ready(result), type_spec.result, self._runner)


def to_representation_for_type(value: Any, type_spec: Any = None, backend: Any = None) -> Any:
    """What an executor would hold for a value.

    Args:
        value: Data, a computation or its proto.
        type_spec: Its type. By default, the one that it has.
        backend: "cpu", "gpu", a `jax.Device` or a JAX backend. By default, JAX's.

    Returns:
        A callable for a computation, and otherwise NumPy values in `Struct`s and lists.
    """
    device = backend.local_devices()[0] if hasattr(backend, "local_devices") else backend
    return _embed(value, type_spec, Runtime(device_spec=device)).internal_representation


def _embed(value: Any, type_spec: Any, runner: Runtime) -> XlaValue:
    """Wraps data or a computation as an `XlaValue`, checking it against `type_spec` if given."""
    type_spec = None if type_spec is None else types.to_type(type_spec)
    if isinstance(value, framework.IntrinsicDef):
        if type_spec is None:
            raise TypeError(f"The intrinsic {value} needs a type_spec.")
        value = framework.Intrinsic(value.uri, type_spec)
    if isinstance(value, framework.ConcreteComputation):
        embedded = XlaValue(programs.from_computation(value), value.type_signature, runner)
    elif isinstance(value, framework.ComputationBuildingBlock | pb.Computation):
        proto = value if isinstance(value, pb.Computation) else value.to_proto()
        embedded = _evaluate(proto, runner)
    elif isinstance(value, XlaValue):
        embedded = value
    else:
        type_spec = types.infer_type(value) if type_spec is None else type_spec
        return XlaValue(columns.owned(arguments.ingest(value, type_spec)), type_spec, runner)
    if type_spec is not None and not type_spec.is_assignable_from(embedded.type_signature):
        raise TypeError(f"Expected a value of type {type_spec}, got {embedded.type_signature}.")
    return embedded


def _evaluate(proto: pb.Computation, runner: Runtime) -> XlaValue:
    """Loads a function. Any other expression is run, as the body of a function of no arguments."""
    type_spec = fl.Type.from_proto(proto.type)
    if isinstance(type_spec, fl.FunctionType):
        return XlaValue(programs.from_proto(proto), type_spec, runner)
    thunk_type = fl.FunctionType(None, type_spec)
    thunk = pb.Computation(type=thunk_type.to_proto(), **{"lambda": pb.Lambda(result=proto)})
    return XlaValue(runner.run(programs.from_proto(thunk), thunk_type, None), type_spec, runner)


def _for_engine(value: Value) -> Value:
    """Replaces the functions in an argument by what the interpreter can call."""
    if type(value) is tuple:
        return tuple(map(_for_engine, value))
    value = _unwrapped(value)
    return value.block if isinstance(value, Program) else value


def _unwrapped(value: Value) -> Value:
    return value._function if isinstance(value, _Function) else value


def _represent(value: Value, type_spec: fl.Type, runner: Runtime) -> Any:
    """Converts a value to what the caller sees: NumPy values in `Struct`s and lists."""
    function: Callable[..., Any] = functools.partial(_as_function, runner=runner)
    with jax.enable_x64(True):
        return results.converter(type_spec, struct=results.struct_builder, function=function)(value)


def _as_function(value: Any, type_spec: fl.FunctionType, runner: Runtime) -> _Function:
    return value if isinstance(value, _Function) else _Function(value, type_spec, runner)


def _checked(value: object) -> XlaValue:
    if not isinstance(value, XlaValue):
        raise TypeError(f"Expected an XlaValue from create_value, got a {type(value).__name__}.")
    return value
