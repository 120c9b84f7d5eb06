"""The values that one call has so far."""

import dataclasses
from typing import Any

import jax
import numpy as np

from tff_jax_executor.kernels import cohort, feeds
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.devices import Device, Target

Placed = dict[tuple[Var, Device], Any]  # Copies of variables' values on devices.


@dataclasses.dataclass
class Values:
    """A call's inputs, and the outputs of its server stages so far.

    What client stages output is not here: it stays with each chunk.
    """

    count: int  # The number of clients.
    shared: dict[Var, Any]  # The values that are the same for all clients.
    columns: dict[Var, Column]  # The inputs that differ by client.
    placed: Placed = dataclasses.field(default_factory=dict)  # Copies of `shared` on devices.

    def shared_inputs(self, stage: Stage, target: Target | None) -> list[Any]:
        """Returns the shared inputs of `stage`, each copied to the device only once in a call.

        A server stage on the CPU gets NumPy arrays as they are, which is faster.
        """
        inputs = [self._input(var, target) for var in stage.shared]
        if target is None or (target.is_cpu and not stage.at_clients):
            return inputs
        missing = [i for i, x in enumerate(inputs) if not feeds.is_on(x, target.device)]
        if not missing:
            return inputs
        for index, copy in zip(
            missing, jax.device_put([inputs[i] for i in missing], target.device)
        ):
            inputs[index] = self.placed[stage.shared[index], target.device] = copy
        return inputs

    def _input(self, var: Var, target: Target | None) -> Any:
        value = self.shared[var]
        device = None if target is None else target.device
        if (var, device) in self.placed:
            return self.placed[var, device]
        if isinstance(value, Column):
            return feeds.feed(value, cohort.kinds_of(value, 0), 1, target)
        return feeds.placed(value, device)

    def lengths(self, var: Var, clients: np.ndarray) -> np.ndarray:
        """Returns each client's length of a sequence that the program makes."""
        if not isinstance(var.length, Var):
            return np.full(len(clients), var.length)
        if var.length in self.columns:
            lengths = self.columns[var.length].lengths
            assert lengths is not None
            return lengths[clients]
        return np.repeat(self.shared[var.length].lengths, len(clients))
