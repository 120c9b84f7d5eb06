"""The training loop."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tff_jax._support.aliases import Row
from tff_jax.learning.training import callbacks as calling
from tff_jax.learning.training.callbacks import Callback
from tff_jax.learning.training.divergence import Watch
from tff_jax.learning.training.experiment import Experiment, Progress
from tff_jax.learning.training.schedule import ReadAhead

Listener = Callable[[Row], None]


class Ending(NamedTuple):
    rows: list[Row]
    divergence: str | None


def run(
    experiment: Experiment,
    progress: Progress,
    rounds: int,
    callbacks: Sequence[Callback],
    record: Listener,
    show: Listener,
) -> Ending:
    """Advances `progress` until `rounds` are done, a callback ends the run, or it diverges."""
    watch = Watch(experiment)
    with ReadAhead(experiment.schedule) as reader:
        for round in range(len(progress.rows), rounds):
            if has_ended(progress, callbacks) or watch.diverged(progress):
                break
            cohort, before = experiment.schedule.cohort(round), progress.state
            if round + 1 < rounds:
                reader.start(round + 1)
            progress.advance(experiment.run_round(progress, cohort))
            try:
                if callbacks:
                    calling.call(callbacks, experiment.residence, progress, before)
            finally:
                record(progress.rows[-1])
            if round + 1 < rounds and not progress.ended_by:
                show(progress.rows[-1])
    # An evaluation off the schedule stays out of `progress`, so a longer run has the same rows.
    *rows, last = progress.rows
    if last["round"] % experiment.eval_every:
        last = last | experiment.tested(progress.state, progress.memories)
    show(last)
    return Ending([*rows, last], watch.diverged(progress, last))


def has_ended(progress: Progress, callbacks: Sequence[Callback]) -> bool:
    """A run stays ended for as long as it is given the callback that ended it."""
    return progress.ended_by is not None and progress.ended_by in map(calling.signature, callbacks)
