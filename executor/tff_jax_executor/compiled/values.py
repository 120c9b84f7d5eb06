"""The values that one call has so far."""

import dataclasses
from typing import Any

import numpy as np

from tff_jax_executor.compiled import cohort, feeds
from tff_jax_executor.compiled.graph import Var
from tff_jax_executor.compiled.stages import Stage
from tff_jax_executor.devices import Device
from tff_jax_executor.values.columns import Column


@dataclasses.dataclass
class Values:
    count: int  # Of clients.
    shared: dict[Var, Any]
    columns: dict[Var, Column]  # The inputs that differ by client.

    def shared_inputs(self, stage: Stage, device: Device | None) -> list[Any]:
        return [
            feeds.feed(value, cohort.kinds_of(value, 0), 1, device)
            if isinstance(value := self.shared[var], Column)
            else feeds.on_device(value, device)
            for var in stage.shared
        ]

    def lengths(self, var: Var, clients: np.ndarray) -> np.ndarray | None:
        """The lengths of a sequence that the program makes; `None` for a tensor."""
        if not isinstance(var.length, Var):
            return None if var.length is None else np.full(len(clients), var.length)
        if var.length in self.columns:
            return self.columns[var.length].take(clients).lengths
        return np.repeat(self.shared[var.length].lengths, len(clients))

    def max_length(self, stage: Stage, clients: np.ndarray) -> int:
        written = (self.lengths(var, clients) for var in stage.outputs)
        longest = (int(each.max()) for each in written if each is not None)
        return feeds.bucket(max(longest, default=0))
