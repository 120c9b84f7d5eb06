"""The training loop."""

import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tff_jax._support.aliases import Row
from tff_jax.learning.algorithms.records import State
from tff_jax.learning.training.callbacks import Callback, call_all, has_ended
from tff_jax.learning.training.divergence import DivergenceWatch
from tff_jax.learning.training.experiment import Experiment, Progress
from tff_jax.learning.training.scheduling.schedule import ReadAhead

Listener = Callable[[Row], None]

# The loop calls this after each round. A sweep whose runs are on other threads sets it there, to
# pass Ctrl-C on to them.
AFTER_A_ROUND = contextvars.ContextVar[Callable[[], None]]("after_a_round", default=lambda: None)


class Ending(NamedTuple):
    """How a run ended."""

    state: State  # The best one if that is kept, and otherwise the last.
    rows: list[Row]  # The last one always has an evaluation.
    divergence: str | None  # If the run diverged, what happened and what to try.


def ignore(row: Row) -> None:
    """A listener that does nothing."""


def run(
    experiment: Experiment,
    progress: Progress,
    *,
    rounds: int,
    callbacks: Sequence[Callback],
    record: Listener,
    show: Listener,
) -> Ending:
    """Advances `progress` until `rounds` are done, the run is stopped early, or it diverges.

    `record` gets each round's row as soon as the callbacks have added to it. `show` gets the same
    rows, except that the last one comes with its final evaluation.
    """
    watch = DivergenceWatch(experiment)
    schedule = experiment.schedule.with_secret(progress.secret)

    def is_over() -> bool:
        if progress.rounds_done >= rounds or has_ended(progress, callbacks):
            return True
        selection = experiment.selection
        return selection is not None and selection.is_out_of_patience(progress.best, progress.rows)

    with ReadAhead(schedule) as read_ahead:
        while not is_over() and not watch.verdict(progress):
            round = progress.rounds_done  # A schedule counts rounds from 0.
            cohort = schedule.cohort(round)
            if round + 1 < rounds:
                read_ahead.start(round + 1)
            state_before = progress.state
            progress.advance(experiment.run_round(progress, cohort))
            try:
                call_all(callbacks, experiment.device_state, progress, state_before)
            finally:  # The round is finished, even if a callback fails.
                record(progress.rows[-1])
            AFTER_A_ROUND.get()()
            if not is_over():
                show(progress.rows[-1])

    # What is added to the last row from here on stays out of `progress`. So a run that is later
    # continued has the same rows as one that never stopped.
    best = progress.best
    last = progress.rows[-1]
    if last["round"] % experiment.eval_every:
        best, last = experiment.evaluate(best, last, progress.state, progress.client_states)
    if experiment.accountant:  # Rounds may have been noised and then lost since that row.
        last = last | experiment.accountant.row(progress.ledger)
    show(last)
    divergence = watch.verdict(progress, final_row=last)
    if divergence:
        last = last | {"diverged": 1}
    return Ending(best.state or progress.state, [*progress.rows[:-1], last], divergence)
