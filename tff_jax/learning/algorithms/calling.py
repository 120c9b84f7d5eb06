"""An algorithm's `next`: the traced round, with all but three of its arguments filled in."""

import dataclasses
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
from tff_jax._support.aliases import Batch, Placed, Tree
from tff_jax.learning.algorithms.buffering import Buffering
from tff_jax.learning.algorithms.records import Memory, Round, Settings, Start, State
from tff_jax.learning.models.weights import Weights, held_like
from tff_jax_executor import api
from tff_jax_proto import structs

_NO_POSITION = -1  # The round then takes a client's index for its position.

# The places of the fields of a `Round`. Its state and its memories have the same as arguments.
STATE, METRICS, MEMORIES = range(3)


@dataclasses.dataclass(frozen=True)
class Defaults:
    """What `Next` needs to complete a call of the round."""

    settings: Settings
    memory: Memory  # A new client's.
    first_weights: Weights
    capacity: int | None  # The largest cohort that the aggregator takes.
    buffering: Buffering | None


class Next(Deferred):
    """A computation of `(state, cohort, memories)` that calls the round.

    From Python, `memories` may be left out, or have `None` for a new client. A client of the cohort
    may be a plain list of batches, and its index is then its place in the cohort.
    """

    def __init__(self, round: Computation, defaults: Defaults) -> None:
        self._defaults = defaults
        self._types = round.type_signature.parameter
        parameter = fl.StructType(list(self._types.items())[:3])
        super().__init__(round, fl.FunctionType(parameter, round.type_signature.result))

    def with_round(self, round: Computation, extras: Mapping[str, Tree]) -> "Next":
        """Returns a `Next` for another `round`, which reads `extras` from its settings."""
        settings = self._defaults.settings
        settings = settings._replace(extras={**settings.extras, **extras})
        return Next(round, dataclasses.replace(self._defaults, settings=settings))

    def start_of(self, state: State) -> Start:
        """Returns what a client of a buffered algorithm is sent if it begins at `state`."""
        assert self._defaults.buffering
        return self._defaults.buffering.start_of(state)

    def call_in_run(
        self,
        state: State,
        cohort: Any,
        memories: Any,
        *,
        positions: np.ndarray,
        starts: Sequence[Start] | None,
    ) -> Round:
        """Calls the round with what only `train` knows of the cohort.

        That is each client's position in `data.ids` and, with a buffer, the model that it began at.
        """
        settings = self._settings_on_device
        return self.function(*self._arguments(state, cohort, memories, settings, positions, starts))

    def arguments_of_series(
        self,
        states: api.PoolRows,
        cohorts: api.ClientArray,
        memories: api.PoolRows | None,
        *,
        positions: np.ndarray,
        starts: api.PoolRows | None,
    ) -> tuple[Any, ...]:
        """Returns what `call_in_run` passes to the round, for a series of several rounds."""
        count = len(cohorts)
        return (
            states,
            cohorts,
            memories or self._memories(None, count),
            self._settings_on_device,
            self._positions(positions, count),
            starts or api.client_array(self.type_of_start, count, []),
        )

    def can_take(self, count: int) -> bool:
        """Whether the aggregator has room for a cohort of this size."""
        return self._defaults.capacity is None or count <= self._defaults.capacity

    def with_held_weights(self, state: State) -> State:
        """Returns the state with the model's own large frozen arrays, where it has copies."""
        if isinstance(state, State) and isinstance(state.weights, Weights):
            return state._replace(weights=held_like(self._defaults.first_weights, state.weights))
        return state

    @property
    def type_of_start(self) -> fl.Type:
        """The type of what `start_of` returns. Without a buffer it is empty."""
        return self._types["extra"].member

    @property
    def paths_of_start(self) -> list[str]:
        """Where in the state `start_of` finds its arrays."""
        assert self._defaults.buffering
        return self._defaults.buffering.paths

    @functools.cached_property
    def _settings_on_device(self) -> Settings:
        return jax.device_put(self._defaults.settings)

    @functools.cached_property
    def _whole(self) -> Computation:
        def next(state: Placed, cohort: Placed, memories: Placed) -> Round:
            return self(state, cohort, memories)

        return federated_computation(next, *self.type_signature.parameter)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Computation, Any]:
        def complete(state: State, cohort: Any, memories: Any = None) -> tuple[Any, ...]:
            if isinstance(cohort, fl.Value):
                return self._placed_arguments(state, cohort, memories)
            return self._arguments(state, cohort, memories, self._defaults.settings)

        return self.function, complete(*args, **kwargs)

    def _invoke(self, argument: tuple[Any, ...]) -> Round:
        return self.function(*argument)

    def _arguments(
        self,
        state: State,
        cohort: Any,
        memories: Any,
        settings: Settings,
        positions: np.ndarray | None = None,
        starts: Sequence[Start] | None = None,
    ) -> tuple[Any, ...]:
        """Returns all of the round's arguments, for a call from Python."""
        state = self.with_held_weights(state)
        if not isinstance(cohort, api.ClientArray):
            cohort = [_as_client(index, client) for index, client in enumerate(cohort)]
        count = len(cohort)
        self._check_capacity(count)
        return (
            state,
            cohort,
            self._memories(memories, count),
            settings,
            self._positions(positions, count),
            self._starts(starts, state, count),
        )

    def _check_capacity(self, count: int) -> None:
        if not self.can_take(count):
            raise ValueError(
                f"The cohort has {count} clients, and the aggregator has a capacity of "
                f"{self._defaults.capacity}. Raise its capacity, or sample fewer clients."
            )

    def _memories(self, given: Any, count: int) -> Any:
        if isinstance(given, api.ClientArray):
            return given
        if given is not None:
            return [self._defaults.memory if memory is None else memory for memory in given]
        member = self._types["memories"].member
        if structs.leaf_types(member):
            return [self._defaults.memory] * count
        return api.client_array(member, count, [])  # This spares reading an empty one for each.

    def _positions(self, given: np.ndarray | None, count: int) -> api.ClientArray:
        numbers: Any = np.full(count, _NO_POSITION) if given is None else np.asarray(given)
        member = self._types["positions"].member
        column = api.Column.of_tensors(member, numbers.astype(np.int32, copy=False))
        return api.client_array(member, count, [column])

    def _starts(self, given: Sequence[Start] | None, state: State, count: int) -> Any:
        """Returns the round's `extra`. Only `train` has a clock, so elsewhere none is stale."""
        if not self._defaults.buffering:
            return api.client_array(self.type_of_start, count, [])
        return [self.start_of(state)] * count if given is None else given

    def _placed_arguments(
        self, state: Placed, cohort: Placed, memories: Placed
    ) -> tuple[Placed, ...]:
        """Returns all of the round's arguments, for a call inside another federated computation."""
        if memories is None:
            memories = federated_value(self._defaults.memory, fl.CLIENTS)
        if self._defaults.buffering:
            starts = federated_broadcast(federated_zip(self.start_of(state)))
        else:
            starts = federated_value((), fl.CLIENTS)
        settings = federated_value(self._defaults.settings, fl.SERVER)
        return state, cohort, memories, settings, cohort["index"], starts


def _as_client(index: int, client: Any) -> Any:
    """Completes a client that is given as a list of batches."""
    if isinstance(client, Mapping):
        return client
    batches = [dict(zip(["x", "y"], each)) if type(each) is tuple else each for each in client]
    return {"batches": batches, "index": index, "size": sum(map(_count_examples, batches))}


def _count_examples(batch: Batch) -> int:
    if isinstance(batch, Mapping) and "mask" in batch:
        return (batch["mask"] != 0).sum()
    return len(jax.tree.leaves(batch)[0])
