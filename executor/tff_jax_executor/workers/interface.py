"""The one interface to whatever runs a cohort's shards: threads, a cluster or sites."""

from types import ModuleType
from typing import Protocol

from tff_jax_executor.kernels.kernels import Partial
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.kernels.values import Values
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Target
from tff_jax_executor.workers.report import StageRecord


class Shards(Protocol):
    """One call's cohort, divided. What a stage stores stays with its shard, for the next stage."""

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        """Runs a client stage, and returns its partial aggregates in a fixed order.

        If a `record` is given, it also writes there what the run did, for `tff.profile`.
        """

    def column(self, var: Var, xp: ModuleType) -> Column:
        """Gathers each client's value of `var`, which a stage stored.

        `xp` is NumPy or `jax.numpy`, whichever is to join the shards' arrays.
        """


class Workers(Protocol):
    """Where a context runs its clients."""

    are_sites: bool  # If so, no client's work may be done in this process instead.

    @property
    def target(self) -> Target | None:
        """The device on which the server's stages run, or `None` under a JAX trace."""

    def divide(self, plan: Plan, values: Values) -> Shards:
        """Divides the cohort of one call, whose arguments are in `values`."""
