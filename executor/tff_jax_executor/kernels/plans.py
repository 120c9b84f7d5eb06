"""A program made ready for the compiled engine."""

import federated_language as fl
import jax

from tff_jax_executor.kernels.kernels import Kernels
from tff_jax_executor.kernels.values import Placed
from tff_jax_executor.plan import planner, stages
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values.devices import Target


class Plan:
    """A program's graph and stages, with the executables compiled for them so far."""

    def __init__(self, function: fl.framework.ComputationBuildingBlock) -> None:
        self.function, self.result_type = function, function.type_signature.result
        self.graph = planner.plan(function)
        self.stages = stages.cut(self.graph)
        self.client_inputs = {var for stage in self.stages for var in stage.per_client}
        self.client_inputs.intersection_update(self.graph.per_client)
        self._kernels: dict[tuple[Stage, Target | None], Kernels] = {}
        self._constants: dict[Target, Placed] = {}

    def kernels(self, stage: Stage, target: Target | None) -> Kernels:
        key = stage, target
        return self._kernels.get(key) or self._kernels.setdefault(key, Kernels(stage, target))

    def placed_constants(self, target: Target | None) -> Placed:
        """The constants that stages read. They go to a device once, for all calls."""
        if target is None:
            return {}
        if target not in self._constants:
            read = {var for stage in self.stages for var in stage.shared}
            self._constants[target] = {
                (var, target.device): jax.device_put(value, target.device)
                for var, value in self.graph.constants.items()
                if var in read
            }
        return dict(self._constants[target])
