"""The training loop."""

import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tff_jax._support.aliases import Row
from tff_jax.learning.algorithms.records import State
from tff_jax.learning.training import callbacks as calling
from tff_jax.learning.training.callbacks import Callback
from tff_jax.learning.training.divergence import Watch
from tff_jax.learning.training.experiment import Experiment, Progress
from tff_jax.learning.training.scheduling.schedule import ReadAhead

Listener = Callable[[Row], None]

# Called after each round on this thread. A sweep that runs on several passes Ctrl-C on by it.
AFTER_A_ROUND = contextvars.ContextVar[Callable[[], None]]("after_a_round", default=lambda: None)


class Ending(NamedTuple):
    rows: list[Row]
    divergence: str | None
    state: State  # The best, if that is kept.


def run(
    experiment: Experiment,
    progress: Progress,
    rounds: int,
    callbacks: Sequence[Callback],
    record: Listener,
    show: Listener,
) -> Ending:
    """Advances `progress` until `rounds` are done, the run is ended early, or it diverges."""
    watch = Watch(experiment)
    schedule = experiment.schedule.with_secret(progress.secret)
    with ReadAhead(schedule) as reader:
        for round in range(len(progress.rows), rounds):
            if has_ended(progress, callbacks) or has_run_out(experiment, progress):
                break
            if watch.diverged(progress):
                break
            cohort = schedule.cohort(round)
            before = progress.state
            if round + 1 < rounds:
                reader.start(round + 1)
            progress.advance(experiment.run_round(progress, cohort))
            try:
                if callbacks:
                    calling.call(callbacks, experiment.residence, progress, before)
            finally:
                record(progress.rows[-1])
            AFTER_A_ROUND.get()()
            if round + 1 < rounds and not (progress.ended_by or has_run_out(experiment, progress)):
                show(progress.rows[-1])
    # An evaluation off the schedule stays out of `progress`, so a longer run has the same rows.
    best, (*rows, last) = progress.best, progress.rows
    if last["round"] % experiment.eval_every:
        best, last = experiment.assessed(best, last, progress.state, progress.memories)
    if experiment.budget:  # Rounds may have been noised and lost since that row.
        last = last | experiment.budget.row(progress.ledger)
    show(last)
    if divergence := watch.diverged(progress, last):
        last = last | {"diverged": 1}
    return Ending([*rows, last], divergence, best.state or progress.state)


def has_run_out(experiment: Experiment, progress: Progress) -> bool:
    """Whether validation has gone too long without improving."""
    selection = experiment.selection
    return selection is not None and selection.has_run_out(progress.best, progress.rows)


def has_ended(progress: Progress, callbacks: Sequence[Callback]) -> bool:
    """A run stays ended for as long as it is given the callback that ended it."""
    return progress.ended_by is not None and progress.ended_by in map(calling.signature, callbacks)
