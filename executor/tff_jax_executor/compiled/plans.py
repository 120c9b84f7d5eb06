"""A program made ready for the compiled engine."""

import federated_language as fl

from tff_jax_executor.compiled import planner, stages
from tff_jax_executor.compiled.kernels import Kernels
from tff_jax_executor.compiled.stages import Stage
from tff_jax_executor.devices import Device


class Plan:
    """A program's graph and stages, with the executables compiled for them so far."""

    def __init__(self, function: fl.framework.ComputationBuildingBlock) -> None:
        self.function, self.result_type = function, function.type_signature.result
        self.graph = planner.plan(function)
        self.stages = stages.cut(self.graph)
        self.client_inputs = {var for stage in self.stages for var in stage.per_client}
        self.client_inputs.intersection_update(self.graph.per_client)
        self._kernels: dict[tuple[Stage, Device | None], Kernels] = {}

    def kernels(self, stage: Stage, device: Device | None) -> Kernels:
        key = stage, device
        return self._kernels.get(key) or self._kernels.setdefault(key, Kernels(stage, device))
