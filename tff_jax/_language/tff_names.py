"""TFF's own names for tff-jax's functions, so that its programs need only another import."""

# ruff: noqa: F401

import operator
from types import ModuleType

import federated_language as fl
from federated_language import Computation, Value
from federated_language.proto import computation_pb2 as pb

from tff_jax._language import computations
from tff_jax._language import templates as processes
from tff_jax._language import types as own_types
from tff_jax._language.running import default_context, execution
from tff_jax._language.tracing.decorators import jax_computation
from tff_jax._support import missing
from tff_jax._support.aliases import Traced
from tff_jax_executor import api


def serialize_computation(computation: Traced) -> pb.Computation:
    """Gives a computation's proto. For one that TFF itself runs, call `to_hlo` first.

    Args:
        computation: One with types.

    Returns:
        The `Computation` proto.
    """
    return computations.concrete(computation, "serialize").to_proto()


def deserialize_computation(computation_proto: pb.Computation) -> computations.Computation:
    """Makes a computation from a proto. That is code, so take only what you trust.

    Args:
        computation_proto: From `serialize_computation`, ours or TFF's.

    Returns:
        The computation, which returns plain dicts and tuples.
    """
    if not isinstance(computation_proto, pb.Computation):
        raise TypeError(f"Expected a Computation proto, got a {type(computation_proto).__name__}.")
    computation = computations.Computation(computation_proto)
    api.load_program(computation)
    return computation


def _set_sync(default_num_clients: int = 0, *tuning: object, **more_tuning: object) -> None:
    """Makes a call of a computation run at once, as `set_local_execution_context` does.

    Args:
        default_num_clients: The size of the cohort when no argument has a value for each client.
        *tuning: What only TFF's runtimes can use, such as `max_fanout`. It is ignored.
        **more_tuning: The same, by name.
    """
    execution.set_local_execution_context(default_num_clients=default_num_clients)


def _set_async(default_num_clients: int = 0, *tuning: object, **more_tuning: object) -> None:
    """Makes a call of a computation give an awaitable, in every thread that entered no context.

    Args:
        default_num_clients: The size of the cohort when no argument has a value for each client.
        *tuning: What only TFF's runtimes can use, such as `stream_structs`. It is ignored.
        **more_tuning: The same, by name.
    """
    default_context.choose(
        execution.create_async_local_execution_context(default_num_clients=default_num_clients)
    )


def _module(name: str, **members: object) -> ModuleType:
    """Makes the module that stands for `tff.NAME`. A name that it lacks gets advice."""
    module = ModuleType(f"tff_jax.{name}", f"What TFF has as `tff.{name}`.")
    vars(module).update(members, __all__=sorted(members))
    vars(module)["__getattr__"] = missing.refusing(module.__name__)
    return module


def _picked(source: object, names: str) -> dict[str, object]:
    """Gives the attributes of `source` whose names are listed, with spaces between them."""
    return {name: getattr(source, name) for name in names.split()}


# TFF's releases named these in several ways.
_SETTERS = {
    f"set_{kind}_execution_context": _set_async if "async" in kind else _set_sync
    for kind in (
        "local local_python local_cpp sync_local_cpp async_local_cpp local_async_python"
    ).split()
}

jax = _module("jax", computation=jax_computation)
backends = _module(
    "backends", **{name: _module(f"backends.{name}", **_SETTERS) for name in ("native", "xla")}
)
framework = _module(
    "framework",
    serialize_computation=serialize_computation,
    deserialize_computation=deserialize_computation,
)
templates = _module(
    "templates",
    **_picked(
        processes, "AggregationProcess IterativeProcess MeasuredProcess MeasuredProcessOutput"
    ),
)
types = _module(
    "types",
    **_picked(own_types, "FederatedType FunctionType SequenceType TensorType"),
    **_picked(own_types, "StructType StructWithPythonType"),
    **_picked(fl, "AbstractType PlacementType Type"),
    **_picked(
        fl.framework, "is_structure_of_floats is_structure_of_integers is_structure_of_tensors"
    ),
    to_type=api.to_type,
    serialize_type=operator.methodcaller("to_proto"),
    deserialize_type=fl.Type.from_proto,
    contains=fl.framework.type_contains,
    contains_only=fl.framework.type_contains_only,
    count=fl.framework.type_count,
    is_shape_fully_defined=fl.array_shape_is_fully_defined,
    num_elements_in_shape=fl.num_elements_in_array_shape,
)
