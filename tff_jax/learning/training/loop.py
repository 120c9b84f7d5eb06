"""The training loop."""

import warnings
from collections.abc import Callable, Sequence

from tff_jax._support.aliases import Row
from tff_jax.learning.algorithms.round import State
from tff_jax.learning.training.experiment import Experiment, Progress
from tff_jax.learning.training.schedule import ReadAhead

Callback = Callable[[State, Row], bool | None]
Listener = Callable[[Row], None]


def run(
    experiment: Experiment,
    progress: Progress,
    rounds: int,
    callbacks: Sequence[Callback],
    record: Listener,
    show: Listener,
) -> list[Row]:
    """Advances `progress` until `rounds` are done or a callback ends the run. Gives all rows."""
    has_warned = False
    with ReadAhead(experiment.schedule) as reader:
        for round in range(len(progress.rows), rounds):
            cohort, before = experiment.schedule.cohort(round), progress.state
            reader.start(round + 1)
            progress.advance(experiment.run_round(progress, cohort))
            row = progress.rows[-1]
            record(row)
            if row.get("rejected") and not has_warned:
                has_warned = True
                warnings.warn(
                    f"In round {row['round']}, {row['rejected']} clients were left out because "
                    "their updates were not finite. Lower the learning rate, or check the data.",
                    stacklevel=3,
                )
            if callbacks and _call_back(callbacks, experiment, progress, before):
                break
            if row["round"] < rounds:
                show(row)
    # An evaluation off the schedule stays out of `progress`, so a longer run has the same rows.
    *rows, last = progress.rows
    if last["round"] % experiment.eval_every:
        last = last | experiment.evaluate(progress.state, progress.memories)
    show(last)
    return [*rows, last]


def _call_back(
    callbacks: Sequence[Callback], experiment: Experiment, progress: Progress, before: State
) -> bool:
    """Whether one of them ends the run."""
    lent = experiment.residence.lent(progress.state, before)
    answers = [callback(lent, dict(progress.rows[-1])) for callback in callbacks]
    progress.state = experiment.residence.returned(lent, progress.state)
    return any(getattr(answer, "dtype", type(answer)) == bool and answer for answer in answers)
