"""Federated datasets: reading them, dividing them among clients, and sampling cohorts."""

from tff_jax.data._dataset import FederatedData, from_arrays, from_clients
from tff_jax.data._partitions import (
    partition_by_column,
    partition_dirichlet,
    partition_iid,
    partition_quantity,
    partition_shards,
)
from tff_jax.data._samplers import CyclicSampler, PoissonSampler, UniformSampler, WeightedSampler
from tff_jax.data.readers.files import read
from tff_jax.data.tasks.description import describe
from tff_jax.data.tasks.loading import load
from tff_jax.data.tasks.stored.migration import as_in_run
from tff_jax.data.tasks.task import Task

__all__ = [
    "CyclicSampler", "FederatedData", "PoissonSampler", "Task", "UniformSampler", "WeightedSampler",
    "as_in_run", "describe", "from_arrays", "from_clients", "load", "partition_by_column",
    "partition_dirichlet", "partition_iid", "partition_quantity", "partition_shards", "read",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__  # The folders inside are not public.
