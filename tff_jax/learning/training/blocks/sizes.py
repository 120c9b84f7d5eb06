"""How many rounds a block may have, and the memory that a run's blocks need on the device."""

import math
from typing import NamedTuple

import numpy as np

from tff_jax.learning.algorithms.calling import MEMORIES, METRICS, STATE
from tff_jax.learning.training.scheduling.schedule import Schedule
from tff_jax_executor import api

_MOST_ROUNDS = 64
_MOST_PLACES = 1 << 20  # For examples in a block's batches. The host sends an index for each.
_SPARE_STATES = 8  # For the best state, the latest one, and those that are about to be dropped.

# What a block may write, and what a run may keep. On an accelerator they are parts of its memory.
_CPU_BLOCK_BYTES = 8 << 20
_CPU_RUN_BYTES = 256 << 20
_BLOCK_PART = 1 / 512
_RUN_PART = 1 / 4


class Sizes(NamedTuple):
    """The sizes of a run's blocks and pools.

    Attributes:
        room: What the round's series is compiled for.
        most_clients: The most clients in all the rounds of a block.
        states: The rows of the pool of the server's states.
        client_states: The rows of the pool of the clients' states.
    """

    room: api.Room
    most_clients: int
    states: int
    client_states: int


def choose(series: api.Series, schedule: Schedule, cohort: int, one_round: bool) -> Sizes | None:
    """Returns the sizes for cohorts of up to `cohort` clients, or `None` if they wouldn't fit.

    With `one_round`, no block will have more than that.
    """
    target = series.target
    block_bytes = _CPU_BLOCK_BYTES if target.is_cpu else _BLOCK_PART * target.memory
    run_bytes = _CPU_RUN_BYTES if target.is_cpu else _RUN_PART * target.memory
    state_bytes = series.changing_bytes(STATE)
    client_bytes = series.changing_bytes(MEMORIES)
    steps = schedule.steps_of_clients
    usual_steps = math.ceil(cohort * schedule.mean_steps)

    written = state_bytes + series.changing_bytes(METRICS) + cohort * client_bytes
    places = max(usual_steps * schedule.batch_size, 1)
    fitting = min(_MOST_ROUNDS, block_bytes // written, _MOST_PLACES // places)
    # Spare room costs a CPU nothing, and with it one compiled program serves all its runs.
    rounds = 1 if one_round and not target.is_cpu else max(int(fitting), 1)

    most_steps = int(np.sort(steps)[-cohort:].sum())
    room = api.Room(
        calls=rounds,
        cohort=cohort,
        clients=rounds * cohort,
        elements=min(rounds * most_steps, 3 * rounds * usual_steps // 2 + most_steps),
        is_ragged=bool(np.ptp(steps)),
    )

    # The pools hold two blocks: the one that runs, and the one that the loop is taking.
    population = len(schedule.data)
    most_clients = room.clients if schedule.largest_cohort else max(room.clients, population)
    sizes = Sizes(
        room=room,
        most_clients=most_clients,
        states=2 * rounds + _SPARE_STATES + schedule.concurrency,
        client_states=api.bucket(2 + population + 2 * most_clients),
    )
    needed = sizes.states * state_bytes + sizes.client_states * client_bytes
    return sizes if needed <= run_bytes else None
