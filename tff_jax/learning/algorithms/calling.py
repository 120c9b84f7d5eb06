"""An algorithm's `next`: the round, with all but three of its arguments filled in."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_jax._language.bound import Deferred
from tff_jax._language.computations import Computation
from tff_jax._language.intrinsics import federated_broadcast, federated_value, federated_zip
from tff_jax._language.tracing.decorators import federated_computation
from tff_jax._support.aliases import Batch, Placed
from tff_jax.learning.algorithms.records import Memory, Round, Settings, Start, State, start_of
from tff_jax.learning.models.model import Network
from tff_jax.learning.models.weights import Weights, held_like
from tff_jax_executor import api
from tff_jax_proto import structs


class Next(Deferred):
    """From Python, `memories` may be left out, or have `None` for a new client. A client of the
    cohort may be a plain list of batches, which is then numbered by its place."""

    def __init__(
        self,
        round: Computation,
        settings: Settings,
        memory: Memory,
        capacity: int | None,
        network: Network,
    ) -> None:
        self._settings, self._memory = settings, memory
        self._capacity, self._network = capacity, network
        self._types = round.type_signature.parameter
        self._is_buffered = bool(structs.leaf_types(self._types["starts"].member))
        parameter = fl.StructType(list(self._types.items())[:3])
        super().__init__(round, fl.FunctionType(parameter, round.type_signature.result))

    @functools.cached_property
    def _whole(self) -> Computation:
        def next(state: Placed, cohort: Placed, memories: Placed) -> Round:
            return self(state, cohort, memories)

        return federated_computation(next, *self.type_signature.parameter)

    def corrected(self, round: Computation, corrections: np.ndarray) -> "Next":
        """The same with a round that multiplies each client's size by its correction."""
        settings = self._settings._replace(corrections=corrections)
        return Next(round, settings, self._memory, self._capacity, self._network)

    def start_of(self, state: State) -> Start:
        """What a client of a buffered algorithm is sent if it begins at `state`."""
        return start_of(state)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Computation, Any]:
        return self.function, self._arguments(None, None, *args, **kwargs)

    def _invoke(self, argument: tuple[Any, ...]) -> Round:
        return self.function(*argument)

    def knowing(self, positions: np.ndarray, starts: Sequence[Start] | None, *given: Any) -> Round:
        """A call in a run, which knows each client's position and what it was sent."""
        state, cohort, memories, _, *more = self._arguments(positions, starts, *given)
        return self.function(state, cohort, memories, self._placed_settings, *more)

    @functools.cached_property
    def _placed_settings(self) -> Settings:
        return jax.device_put(self._settings)

    def _arguments(
        self, positions: Any, starts: Any, /, state: State, cohort: Any, memories: Any = None
    ) -> tuple[Any, ...]:
        if isinstance(cohort, fl.Value):
            return self._placed(state, cohort, memories)
        if isinstance(state, State) and isinstance(state.weights, Weights):
            state = state._replace(weights=held_like(self._network.shared, state.weights))
        if not isinstance(cohort, api.ClientArray):
            cohort = [_as_client(index, client) for index, client in enumerate(cohort)]
        count = len(cohort)
        if self._capacity is not None and count > self._capacity:
            raise ValueError(
                f"The cohort has {count} clients, and the aggregator has a capacity of "
                f"{self._capacity}. Raise its capacity, or sample fewer clients."
            )
        member = self._types["memories"].member
        if memories is None and not structs.leaf_types(member):
            memories = api.client_array(member, count, [])
        elif not isinstance(memories, api.ClientArray):
            given = [None] * count if memories is None else memories
            memories = [self._memory if memory is None else memory for memory in given]
        if not self._is_buffered:
            starts = api.client_array(self._types["starts"].member, count, [])
        elif starts is None:
            starts = [start_of(state)] * count
        member = self._types["positions"].member
        numbers: Any = np.asarray([-1] * count if positions is None else positions, np.int32)
        positions = api.client_array(member, count, [api.Column.of_tensors(member, numbers)])
        return state, cohort, memories, self._settings, positions, starts

    def _placed(self, state: Placed, cohort: Placed, memories: Placed) -> tuple[Placed, ...]:
        if memories is None:
            memories = federated_value(self._memory, fl.CLIENTS)
        starts = federated_value((), fl.CLIENTS)
        if self._is_buffered:
            starts = federated_broadcast(federated_zip(start_of(state)))
        settings = federated_value(self._settings, fl.SERVER)
        return state, cohort, memories, settings, cohort["index"], starts


def _as_client(index: int, client: Any) -> Any:
    if isinstance(client, Mapping):
        return client

    def size(batch: Batch) -> int:
        has_mask = isinstance(batch, Mapping) and "mask" in batch
        return (batch["mask"] != 0).sum() if has_mask else len(jax.tree.leaves(batch)[0])

    batches = [dict(zip("xy", batch)) if type(batch) is tuple else batch for batch in client]
    return {"batches": batches, "index": index, "size": sum(map(size, batches))}
