"""The training loop."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tff_jax._support import checks
from tff_jax.data._dataset import FederatedData, from_arrays
from tff_jax.data._samplers import Sampler
from tff_jax.learning.algorithms.builder import Algorithm
from tff_jax.learning.runs import folders
from tff_jax.learning.runs.logs import Row
from tff_jax.learning.runs.recorder import Recorder
from tff_jax.learning.training import display
from tff_jax.learning.training.experiment import Experiment, Progress, default_sampler
from tff_jax.learning.training.residence import Residence

Callback = Callable[[Any, Row], bool | None]


class Result(NamedTuple):
    state: Any
    weights: Any  # The model in its framework's own form.
    metrics: list[Row]  # A row for each round, as in metrics.csv.
    memories: dict[Any, Any]  # By id, of the clients that have any.


def train(
    algorithm: Algorithm,
    data: FederatedData,
    rounds: int,
    *,
    clients_per_round: int | None = None,
    sampler: Sampler | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    test: Any = None,
    eval_every: int = 1,
    delta: float | None = None,
    out: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | None = None,
    checkpoint_every: int | None = None,
    tensorboard: bool = False,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Result:
    """Runs `algorithm` in the current context until `rounds` rounds are done.

    Args:
        clients_per_round: By default all clients, or the number that a private aggregator expects.
        sampler: Instead, a function from the round, counted from 0, to positions in `data.ids`.
        epochs: Of local work in a round; by default one.
        steps: Instead, the number of batches.
        shuffle: Each client's examples, anew for each epoch.
        seed: Of the sampling and the shuffling.
        test: Data to evaluate on, as `evaluate` takes it, every `eval_every` rounds and at the end.
        delta: For a private algorithm's epsilon. By default 1e-5, or less for a large population.
        out: A folder for the metrics, a plot, checkpoints and the weights. A run in it is resumed.
        config: Settings of your own, to store there and to compare when resuming.
        checkpoint_every: In rounds. By default as often as costs about 3% of the time.
        tensorboard: Also write TensorBoard logs there.
        callbacks: Called after each round with the state and the row of metrics. One that returns
            `True` ends the run. On a GPU the state has `jax.Array`s, which stay there unless read.
        progress: Show a bar and some of the metrics.
    """
    if not isinstance(data, FederatedData):
        raise TypeError(
            f"Expected a FederatedData, such as a task's .train, got a {type(data).__name__}."
        )
    if sampler is not None and clients_per_round is not None:
        raise ValueError("Give clients_per_round or a sampler, not both.")
    if out is None and (tensorboard or checkpoint_every or config):
        raise ValueError("Checkpoints, TensorBoard logs and config need a folder: pass out=.")
    checks.integer("rounds", rounds)
    checks.integer("checkpoint_every", 1 if checkpoint_every is None else checkpoint_every)
    if algorithm.aggregator.privacy and delta is None:
        delta = default_delta(len(data))
    elif delta is not None and not algorithm.aggregator.privacy:
        raise ValueError("delta is for a private algorithm, and this one adds no noise.")
    experiment = Experiment(
        algorithm,
        data,
        sampler or default_sampler(algorithm, len(data), clients_per_round, seed),
        1 if epochs is None and steps is None else epochs,
        steps,
        shuffle,
        checks.seed(seed),
        test if test is None or isinstance(test, FederatedData) else from_arrays(test),
        checks.integer("eval_every", eval_every),
        delta if delta is None else checks.number("delta", delta, "(0, 1)"),
    )
    with contextlib.ExitStack() as stack:
        stack.callback(experiment.close)
        experiment.check(rounds)
        current, recorder = Progress(experiment.first_state()), None
        if out is not None:
            folder = Path(out).expanduser()
            settings = {**(config or {}), **experiment.settings(current.state), "delta": delta}
            stack.enter_context(folders.claim(folder, settings, experiment.program()))
            recorder = Recorder(
                folder, experiment, current.state, rounds, checkpoint_every, tensorboard
            )
            stack.callback(recorder.close)
            current = recorder.progress
        show: Callable[[Row], Any] = lambda row: None  # noqa: E731
        if progress:
            show = stack.enter_context(display.showing(len(current.rows), rounds, eval_every))
        rows = _run(experiment, current, rounds, recorder, callbacks, show)
        if recorder:
            recorder.finish(rows)
    memories = {data.ids[client]: memory for client, memory in current.memories.items()}
    state = experiment.residence.fetched(current.state)
    return Result(state, algorithm.model.weights(state), rows, memories)


def default_delta(population: int) -> float:
    return min(1e-5, 0.1 / max(population, 1))


def _call_back(
    callbacks: Sequence[Callback], residence: Residence, current: Progress, before: Any
) -> bool:
    """Whether one of them ends the run."""
    lent = residence.lent(current.state, before)
    answers = [callback(lent, dict(current.rows[-1])) for callback in callbacks]
    current.state = residence.returned(lent, current.state)
    return any(getattr(answer, "dtype", type(answer)) == bool and answer for answer in answers)


def _run(
    experiment: Experiment,
    current: Progress,
    rounds: int,
    recorder: Recorder | None,
    callbacks: Sequence[Callback],
    show: Callable[[Row], Any],
) -> list[Row]:
    is_whole, has_warned = True, False
    try:
        while len(current.rows) < rounds:
            state, changed, row = experiment.run_round(current)
            is_whole = False  # Ctrl-C may come between any two of the next lines.
            before, current.state = current.state, state
            current.memories.update(changed)
            current.rows.append(row)
            is_whole = True
            if recorder:
                recorder.record(row)
            if row.get("rejected") and not has_warned:
                has_warned = True
                warnings.warn(
                    f"In round {row['round']}, {row['rejected']} clients were left out because "
                    "their updates were not finite. Lower the learning rate, or check the data.",
                    stacklevel=3,
                )
            if callbacks and _call_back(callbacks, experiment.residence, current, before):
                break
            del before  # Or the device would hold it through the next round.
            if row["round"] < rounds:
                show(row)
    except BaseException:
        if recorder and is_whole:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                recorder.save()
        raise
    # An evaluation off the schedule stays out of `current`, so a longer run has the same rows.
    *rows, last = current.rows
    if last["round"] % experiment.eval_every:
        last = last | experiment.evaluate(current.state, current.memories)
    show(last)
    return [*rows, last]
