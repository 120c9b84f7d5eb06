"""The one interface to whatever runs a cohort's shares: threads, a cluster or sites."""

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


class Shares(Protocol):
    """One call's cohort, divided. What a stage stores stays with its share, for the next."""

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        """Runs a client stage, and returns partial aggregates in a fixed order."""

    def column(self, var: Var, xp: ModuleType) -> Column:
        """Gathers what a stage stored, with NumPy or `jax.numpy`."""


class Workers(Protocol):
    are_sites: bool  # Then no client's work may be done here instead.

    @property
    def target(self) -> Target | None:
        """Where the server's stages run. `None` under a trace."""

    def divide(self, plan: Plan, values: Values) -> Shares: ...
