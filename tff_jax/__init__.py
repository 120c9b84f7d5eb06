"""Traces JAX functions into TensorFlow Federated computations, and runs federated programs."""

import importlib as _importlib
import typing as _typing

from federated_language import CLIENTS, SERVER, Type

from tff_jax import executor, xla_serialization
from tff_jax._cluster import create_dask_execution_context
from tff_jax._contexts import (
    create_async_local_execution_context,
    create_local_execution_context,
    explain,
    profile,
    set_local_execution_context,
)
from tff_jax._decorators import federated_computation, jax_computation
from tff_jax._files import load, save, to_hlo
from tff_jax._intrinsics import (
    federated_aggregate,
    federated_broadcast,
    federated_eval,
    federated_map,
    federated_max,
    federated_mean,
    federated_min,
    federated_secure_modular_sum,
    federated_secure_select,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
    federated_select,
    federated_sum,
    federated_value,
    federated_zip,
    sequence_map,
    sequence_reduce,
    sequence_sum,
)
from tff_jax._tracer import serialize_jax_computation
from tff_jax._types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    StructWithPythonType,
    TensorType,
)
from tff_jax_executor.contexts import install_default as _install_default
from tff_jax_executor.values.client_array import ClientArray
from tff_jax_executor.values.types import to_type

if _typing.TYPE_CHECKING:
    from tff_jax import aggregators, data, learning

__all__ = [
    "CLIENTS",
    "SERVER",
    "ClientArray",
    "FederatedType",
    "FunctionType",
    "SequenceType",
    "StructType",
    "StructWithPythonType",
    "TensorType",
    "Type",
    "aggregators",
    "create_async_local_execution_context",
    "create_dask_execution_context",
    "create_local_execution_context",
    "data",
    "executor",
    "explain",
    "federated_aggregate",
    "federated_broadcast",
    "federated_computation",
    "federated_eval",
    "federated_map",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_secure_modular_sum",
    "federated_secure_select",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "jax_computation",
    "learning",
    "load",
    "profile",
    "save",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
    "serialize_jax_computation",
    "set_local_execution_context",
    "to_hlo",
    "to_type",
    "xla_serialization",
]

_install_default()


def __getattr__(name: str) -> _typing.Any:
    """The learning layer is imported on first use, which keeps `import tff_jax` quick."""
    if name in ("aggregators", "data", "learning"):
        return _importlib.import_module(f"tff_jax.{name}")
    raise AttributeError(f"module 'tff_jax' has no attribute {name!r}")
