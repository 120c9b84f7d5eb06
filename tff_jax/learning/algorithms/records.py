"""What a round takes and gives."""

from collections.abc import Mapping
from typing import NamedTuple

from jax import Array

from tff_jax._support.aliases import ModelState, Params, Rates, ServerState, Tree
from tff_jax.learning.models.weights import Weights


class State(NamedTuple):
    """All that the server keeps between rounds. Checkpoints store it in this order."""

    round: Array
    weights: Weights
    server: ServerState
    aggregator: Tree
    key: Array  # Raw, so that the state is plain arrays.


class Memory(NamedTuple):
    """All that a client keeps between rounds. Checkpoints store it in this order."""

    weights: Weights
    client: Tree
    aggregator: Tree


class Round(NamedTuple):
    state: State
    metrics: dict[str, Array]
    memories: list[Memory]


class Settings(NamedTuple):
    """What the runs of one traced round may differ in."""

    rates: Rates
    attacking: Tree  # For each of all clients, if there is an attack.
    corrections: Tree = ()  # For each of all clients, a factor on its size, if sampled by that.


class Start(NamedTuple):
    """What the server sent to a client of a buffered algorithm, perhaps some rounds ago."""

    round: Tree
    params: Params
    statistics: ModelState


def start_of(state: Tree) -> Start:
    """A loaded computation gives its state as dicts."""
    if isinstance(state, Mapping):
        return Start(state["round"], state["weights"]["params"], state["weights"]["state"])
    return Start(state.round, state.weights.params, state.weights.state)


class Traffic(NamedTuple):
    """The bytes that pass between the server and one client in a round."""

    down: int
    up: int
