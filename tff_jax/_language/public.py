"""Gathers the public classes and functions of `tff_jax`."""

# ruff: noqa: F401

from federated_language import CLIENTS, SERVER, Type

from tff_jax._language.cluster import create_dask_execution_context
from tff_jax._language.decorators import federated_computation, jax_computation
from tff_jax._language.execution import (
    create_async_local_execution_context,
    create_local_execution_context,
    explain,
    profile,
    set_local_execution_context,
)
from tff_jax._language.export import to_hlo
from tff_jax._language.intrinsics import (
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
from tff_jax._language.saving import load, save
from tff_jax._language.tracer import serialize_jax_computation
from tff_jax._language.types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    StructWithPythonType,
    TensorType,
)
from tff_jax_executor.api import ClientArray, to_type
