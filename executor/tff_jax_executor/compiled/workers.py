"""The one interface to whatever runs a cohort's shares: threads, devices or a cluster."""

from typing import Any, Protocol

from tff_jax_executor.compiled.graph import Var
from tff_jax_executor.compiled.kernels import Partial
from tff_jax_executor.compiled.plans import Plan
from tff_jax_executor.compiled.report import StageRecord
from tff_jax_executor.compiled.stages import Stage
from tff_jax_executor.compiled.values import Values
from tff_jax_executor.devices import Target
from tff_jax_executor.values.columns import Column


class Shares(Protocol):
    """One call's cohort, divided. What a stage stores stays with its share, for the next."""

    def run(self, stage: Stage, record: StageRecord | None) -> list[Partial]:
        """Runs a client stage, and returns partial aggregates in a fixed order."""

    def column(self, var: Var, xp: Any) -> Column:
        """Gathers what a stage stored, with NumPy or `jax.numpy`."""


class Workers(Protocol):
    @property
    def target(self) -> Target | None:
        """Where the server's stages run. `None` under a trace."""

    def divide(self, plan: Plan, values: Values) -> Shares: ...
