"""Gathers the public classes and functions of `tff_jax`, whose `__all__` picks from it."""

# ruff: noqa: F401, F403

from federated_language import CLIENTS, SERVER, Type

from tff_jax._language.export import to_hlo
from tff_jax._language.intrinsics import *
from tff_jax._language.running.execution import *
from tff_jax._language.running.sites import create_sites_execution_context
from tff_jax._language.saving import load, save
from tff_jax._language.tff_names import (
    Computation,
    Value,
    backends,
    framework,
    jax,
    templates,
    types,
)
from tff_jax._language.tracing.decorators import federated_computation, jax_computation
from tff_jax._language.tracing.tracer import serialize_jax_computation
from tff_jax._language.types import *
from tff_jax_executor.api import ClientArray, to_type
