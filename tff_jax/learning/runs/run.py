"""`train`: a whole run, from its settings to its result and its folder."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tff_jax._language.running import sites
from tff_jax._support import checks
from tff_jax._support.aliases import Native, Row
from tff_jax.data import Task
from tff_jax.data._dataset import ClientId, Examples, FederatedData, from_arrays
from tff_jax.data._remote import Remote
from tff_jax.data._samplers import Sampler
from tff_jax.data.tasks.loading import details_of
from tff_jax.learning.algorithms import size_sampling
from tff_jax.learning.algorithms.algorithm import Algorithm, traced_round_of
from tff_jax.learning.algorithms.records import Memory, State
from tff_jax.learning.models.model import network_of
from tff_jax.learning.runs import plots
from tff_jax.learning.runs.folder import config as configs
from tff_jax.learning.runs.folder import folders, privacy_file, sites_file, task_file
from tff_jax.learning.runs.folder.archive import Checkpointer
from tff_jax.learning.runs.folder.logs import Logs
from tff_jax.learning.runs.folder.recorder import Recorder
from tff_jax.learning.runs.sweeping import yardsticks
from tff_jax.learning.training import at_sites, display, loop
from tff_jax.learning.training.callbacks import Callback
from tff_jax.learning.training.divergence import DivergenceWarning
from tff_jax.learning.training.evaluating import selection as selections
from tff_jax.learning.training.evaluating.assessment import Evaluators
from tff_jax.learning.training.experiment import Experiment, Progress
from tff_jax.learning.training.memories import ById
from tff_jax.learning.training.privacy import private
from tff_jax.learning.training.privacy.budget import PrivacyAccountant
from tff_jax.learning.training.scheduling import world as worlds
from tff_jax.learning.training.scheduling.schedule import Schedule, default_sampler
from tff_jax.learning.training.scheduling.world import World


class Result(NamedTuple):
    """What `train` gives.

    Attributes:
        state: The algorithm's last or, with `keep_best`, its best; for `evaluate` or its `next`.
        weights: The trained model, in its framework's own form.
        metrics: A dict for each round, as in `metrics.csv`: `round`, `train_loss`, `test_loss`...
        memories: By id, of the clients that have any. It is a dict up to 100,000 clients and the
            data limit, and past that a mapping that reads each when asked.
    """

    state: State
    weights: Native
    metrics: list[Row]
    memories: Mapping[ClientId, Memory]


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
    test: FederatedData | Examples = None,
    eval_every: int = 1,
    delta: float | None = None,
    out: str | os.PathLike[str] | None = None,
    config: Mapping[str, Any] | None = None,
    checkpoint_every: int | None = None,
    tensorboard: bool = False,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    task: Task | None = None,
    save_computations: bool = False,
    accountant: str | None = None,
    validation: FederatedData | Examples = None,
    monitor: str | None = None,
    keep_best: bool = False,
    patience: int | None = None,
    world: World | None = None,
    per_client: bool = False,
    noise_seed: int | None = None,
    public_encoding: bool = False,
) -> Result:
    """Runs an algorithm for many rounds in the current context, with evaluation and checkpoints.

    A private algorithm's run reports `epsilon`, and refuses whatever that would not cover. Its
    noise and its cohorts follow from a secret, which only its checkpoints hold. A run that diverges
    stops early, with a `DivergenceWarning`.

    Args:
        algorithm: Such as `fed_avg(...)`.
        data: The clients, such as a task's `train` or a partition of it. Real sites all take part
            in each round, and keep their memories.
        rounds: In all, counting those that the run in `out` has done.
        clients_per_round: By default all clients, or the number that a private aggregator expects.
        sampler: Instead, a function from the round, counted from 0, to positions in `data.ids`.
        epochs: Of local work in a round; by default one.
        steps: Instead, the number of batches.
        shuffle: Each client's examples, anew for each epoch.
        seed: Of the shuffling, and of the sampling unless that is private.
        test: Data to evaluate on, as `evaluate` takes it. If private, of other clients.
        eval_every: The rounds between evaluations. The last round always has one.
        delta: For a private algorithm's epsilon. By default `private_mean`'s, or else 1e-5, or
            less for a large population.
        out: A folder for the metrics, a plot, checkpoints and the weights. A run in it is resumed.
        config: Settings of your own, to store there and to compare when resuming.
        checkpoint_every: In rounds. By default as often as costs about 3% of the time.
        tensorboard: Also write TensorBoard logs there.
        callbacks: Called after each round with the state and the row of metrics. One adds metrics
            by returning a dict or by adding to the row, and ends the run by returning `True`. On a
            GPU the state has `jax.Array`s, which stay there unless read.
        progress: Show a bar and some of the metrics.
        task: The one that `data` is from. The folder gets `task.json`, which `predict` needs.
        save_computations: The folder gets `initialize.tffjax` and `next.tffjax`, for `load`.
        accountant: Of a private algorithm's epsilon: "rdp" or "pld", as in `aggregators.epsilon`.
        validation: Data to judge the rounds on, such as a part from `data.split_examples`.
        monitor: Its metric that they are judged by; by default the loss. One of your own must end
            in `_score` if more is better, and in `_error` or `_loss` if less is.
        keep_best: End with the best round's state and weights, and log that as `best_round`.
        patience: Stop after so many evaluations in a row that are no better than the best.
        world: The clients' speeds, availability and epochs, and a deadline.
        per_client: The folder gets `clients.csv`, with each client's test results. A central test
            set is dealt out for that, so that each client has its own mix of labels.
        noise_seed: Repeats a private run, with noise from this and cohorts from the sampler's seed.
            That protects nobody, so it reports a `simulated_epsilon`.
        public_encoding: In a private run, take as public knowledge the categories, vocabulary and
            scales that `data.load` found in the data.

    Returns:
        The `Result`: the last `state`, the `weights`, all `metrics` and the clients' `memories`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("digits")
        >>> clients = data.partition_iid(task.train, 20)
        >>> model = learning.builtin_model("linear", task)
        >>> algorithm = learning.fed_avg(model, clients.batch_type(10), 0.5)
        >>> result = learning.train(algorithm, clients, 20, test=task.test, progress=False)
        >>> result.metrics[-1]["test_accuracy"] > 0.9
        True
    """
    if not isinstance(data, FederatedData):
        kind = type(data).__name__
        raise TypeError(f"Expected a FederatedData, such as a task's .train, got a {kind}.")
    if sampler is not None and clients_per_round is not None:
        raise ValueError("Give clients_per_round or a sampler, not both.")
    files = tensorboard, checkpoint_every, config, task, save_computations, per_client
    if out is None and any(files):
        raise ValueError("Checkpoints, logs, config and other files need a folder: pass out=.")
    checks.integer("rounds", rounds)
    checks.integer("eval_every", eval_every)
    checks.integer("checkpoint_every", 1 if checkpoint_every is None else checkpoint_every)
    privacy, seed = algorithm.aggregator.privacy, checks.seed(seed)
    for_privacy = {
        "delta": delta,
        "accountant": accountant,
        "noise_seed": noise_seed,
        "public_encoding": public_encoding or None,
    }
    for name, given in for_privacy.items():
        if given is not None and not privacy:
            raise ValueError(f"{name} is for a private algorithm, and this one adds no noise.")

    folder = None if out is None else Path(out).expanduser()
    sampler = sampler or default_sampler(privacy, len(data), clients_per_round, seed)
    devices, design = worlds.devices(world, data, seed), traced_round_of(algorithm)
    sets, kinds = _sets(test=test, validation=validation), (Evaluators, Experiment)
    if isinstance(data, Remote):
        at_sites.check(data, sets, algorithm, sampler, devices, checkpoint_every)
        data, sets = at_sites.in_run(sites_file.run_in(folder), data, sets)
        checkpoint_every, kinds = 1, (at_sites.SiteEvaluators, at_sites.SiteExperiment)
    elif sites.are_current():
        raise ValueError("This data is here. Simulate it outside the `with` of the sites' context.")
    else:
        algorithm = size_sampling.counting_once(algorithm, sampler, data.sizes)
    if devices.epochs is not None and (epochs or steps):
        raise ValueError("The world gives each client its epochs. Leave epochs= and steps= out.")
    work = algorithm.batch_size, 1 if epochs is None and steps is None else epochs, steps
    began_in = configs.began_in(folder) if folder else configs.VERSION
    schedule = Schedule(data, sampler, *work, shuffle, seed, began_in > 1, devices, design)
    schedule.check()
    assessment = kinds[0](algorithm, data, sets, seed)
    if per_client and test is None:
        raise ValueError("per_client gives the clients' results on a test set. Pass test=.")
    selection = selections.chosen(algorithm, assessment, monitor, keep_best, patience)
    budget = None
    caveat = None
    if privacy:
        terms = private.Terms(
            rounds=rounds,
            delta=delta,
            accountant=accountant,
            noise_seed=noise_seed,
            public_encoding=public_encoding,
            per_client=per_client,
            chooses_a_round=keep_best or patience is not None,
            client_column=_client_column(task, data),
            is_old=began_in < configs.FIRST_WITH_SECRETS,
        )
        algorithm, budget, caveat = private.prepared(algorithm, schedule, sets, terms)
    experiment = kinds[1](algorithm, schedule, assessment, eval_every, budget, selection)

    current = experiment.start()
    record: loop.Listener = lambda row: None  # noqa: E731
    show = record
    with contextlib.ExitStack() as stack:
        if folder:
            configuration = configs.describe(experiment, current.state, config or {})
            configuration = stack.enter_context(folders.claim(folder, configuration))
            archive = Checkpointer(folder, configuration, network_of(algorithm.model).shared)
            archive.restore(current, budget)
            if isinstance(experiment, at_sites.SiteExperiment):
                sites_file.keep(folder, experiment, current, task)
            elif current.secret is not None:
                archive.keep_secret(current)
            logs = Logs(folder, experiment.columns(current), tensorboard)
            logs.keep_beyond(len(current.rows), rounds)
            recorder = stack.enter_context(Recorder(archive, current, logs, checkpoint_every))
            record = recorder.record
        if caveat:
            warnings.warn(caveat, stacklevel=2)
        if budget:
            rounds = _within(budget, current, rounds)
            if folder:  # In advance, so that it never says too little, however the run ends.
                planned = budget.guarantee(current.ledger, rounds - len(current.rows))
                privacy_file.write(folder, planned)
        if progress:
            done, has_ended = len(current.rows), loop.has_ended(current, callbacks)
            show = stack.enter_context(display.showing(done, rounds, eval_every, has_ended))
        rows, divergence, state = loop.run(experiment, current, rounds, callbacks, record, show)
        if folder:
            recorder.finish(rows)
            yardsticks.write(folder, experiment)
            if budget:
                privacy_file.write(folder, budget.guarantee(current.ledger))
            places = folders.write_weights(folder, algorithm.model, state)
            by_client = assessment.by_client(state, current.memories) if per_client else {}
            folders.write_clients(folder, by_client)
            plots.draw({"": [rows]}, folder / "curves.png")
            if task is not None:
                task_file.write(folder, task, algorithm)
            if save_computations:
                folders.write_computations(folder, algorithm, places)
    if budget and progress:
        display.tell(str(budget.guarantee(current.ledger)))
    if divergence:
        warnings.warn(divergence, DivergenceWarning, stacklevel=2)
    memories: Mapping[ClientId, Memory] = ById(current.memories, data)
    if isinstance(data, Remote):
        memories = {}
    elif current.memories.is_small:
        memories = dict(zip(memories, current.memories.values()))
    state = experiment.residence.fetched(state)
    return Result(state, algorithm.model.weights(state), rows, memories)


def _client_column(task: Task | None, data: FederatedData) -> str | None:
    """The column whose values are the clients of `data`, if the task shows that."""
    if task is None or data.ids is not task.train.ids:
        return None
    report = details_of(task).report
    return report.client or report.person


def _within(budget: PrivacyAccountant, progress: Progress, rounds: int) -> int:
    """The round to end with. It is before `rounds` if lost rounds have spent a part of epsilon."""
    done = len(progress.rows)
    last = done + budget.affordable(progress.ledger, rounds - done)
    if last == 0:
        raise ValueError(
            "Rounds that were broken off have spent this run's epsilon, and it has no finished one."
        )
    if last < rounds:
        warnings.warn(
            f"The run ends after round {last}, since another would exceed its epsilon.",
            stacklevel=3,
        )
    return last


def _sets(**given: FederatedData | Examples) -> dict[str, FederatedData]:
    return {
        name: data if isinstance(data, FederatedData) else from_arrays(data)
        for name, data in given.items()
        if data is not None
    }
