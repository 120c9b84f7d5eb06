"""`sweep`: a run for each setting and seed."""

import collections
import contextlib
import hashlib
import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from tff_jax._language.running import contexts
from tff_jax._support import checks, destinations
from tff_jax._support.aliases import Row
from tff_jax.learning.runs import curves, plots
from tff_jax.learning.runs.folder import config, logs, privacy_file
from tff_jax.learning.runs.run import Result
from tff_jax.learning.runs.sweeping import summary, yardsticks
from tff_jax.learning.training import display, loop
from tff_jax.learning.training.divergence import DivergenceWarning
from tff_jax.learning.training.privacy.guarantee import COLUMNS as EPSILONS
from tff_jax.learning.training.privacy.guarantee import Guarantee

Setting = Mapping[str, Any]

MAX_RUNS = 100_000
_LONGEST_NAME = 120  # Bytes.


def sweep(
    run: Callable[..., Result],
    vary: Mapping[str, Iterable[Any]] | Sequence[Setting],
    out: str | os.PathLike[str],
    *,
    seeds: int | Sequence[int] = 1,
    target: float | tuple[str, float] | None = None,
    at_once: int = 1,
    progress: bool = True,
) -> list[Row]:
    """Trains with each setting and each seed, and sums the runs up. Call it again to resume.

    The best setting is that with the best mean of the metric that its runs monitor on their
    validation data. None is chosen without such data, or if the settings differ in that data or in
    what the metric means, as class weights make a loss do.

    Settings of an earlier sweep in the same folder keep their rows. If the runs are private, the
    folder gets `privacy.json`, and each row the `composed_epsilon`, of all its runs together.

    Args:
        run: Called as `run(out=folder, seed=seed, **setting)`, it calls `train` with that folder
            and returns the result. With `Algorithm.varied`, all runs share one compiled round.
        vary: For each name its values, which are numbers or texts, to try in all combinations. Or
            a list of the settings themselves, each a dict.
        out: The folder. It gets `SETTING/seed-N` for each run, `summary.csv` and `curves.png`.
        seeds: Their number, counted from 0, or a list of them.
        target: A test accuracy or R² to count the rounds, bytes and time to. Or a column of
            `metrics.csv` and its value, such as `("test_loss", 0.5)`.
        at_once: How many runs go side by side, on threads. That keeps a cluster busy.
        progress: Print a line for each run.

    Returns:
        The rows of `summary.csv`: a setting, whether it is the `best` by its `monitor`, its
        `status`, and such as `test_accuracy_mean` and `test_accuracy_std`, which are `None` if a
        seed diverged.

    Example:
        >>> import tempfile
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> clients, held = task.train.split_examples(0.1)
        >>> model, batch = learning.builtin_model("linear", task), clients.batch_type(10)
        >>> algorithm = learning.fed_avg(model, batch, "lr", rates={"lr": 0.1})
        >>> def run(out, seed, lr):
        ...     options = {"seed": seed, "validation": held, "out": out, "progress": False}
        ...     return learning.train(algorithm.varied(seed=seed, lr=lr), clients, 5, **options)
        >>> with tempfile.TemporaryDirectory() as out:
        ...     rows = learning.sweep(run, {"lr": [1e-6, 0.01]}, out, progress=False)
        >>> [row["lr"] for row in rows if row["best"]]
        [0.01]
    """
    numbers = seeds if isinstance(seeds, Sequence) else range(checks.integer("seeds", seeds))
    settings, folder = settings_of(vary, len(numbers)), Path(out).expanduser()
    if not numbers or len(set(map(checks.seed, numbers))) < len(numbers):
        raise ValueError("seeds must be a number, or a list of different seeds.")
    _check_folder(folder)
    earlier = summary.read(folder)
    places, goal = _folders(folder, settings), _goal(target)
    has_trained = threading.Event()

    def one(seed: int, place: int) -> summary.Outcome:
        own = curves.seed_folder(places[place], seed)
        done = len(logs.readable_rows(own / logs.NAME))
        result = run(out=own, seed=seed, **settings[place])
        stored = config.stored(own)
        if not isinstance(result, Result) or stored is None:
            raise TypeError(
                "run must give train the `out` that it gets, and return train's result."
            )
        rows = result.metrics
        if len(rows) != done:
            has_trained.set()
        if progress:
            ending = "diverged" if "diverged" in rows[-1] else display.summary(summary.kept(rows))
            print(checks.printable(f"{own.relative_to(folder)}  {ending}\n"), end="", flush=True)
        judging = _judged_by(own, stored["settings"], settings[place])
        has_diverged = bool(rows[-1].get("diverged"))
        return summary.Outcome(seed, has_diverged, summary.results(rows, goal), judging)

    # A seed's settings come together, since they often share their data.
    jobs = list(itertools.product(numbers, range(len(settings))))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DivergenceWarning)
            outcomes = list(_mapped(one, jobs, checks.integer("at_once", at_once)))
    finally:
        guarantee = _store_guarantee(folder)  # A sweep that is broken off has spent epsilon too.
    if guarantee and progress:
        print(f"All the sweep's runs together: {guarantee}", flush=True)

    each = [outcomes[place :: len(settings)] for place in range(len(settings))]
    new = [summary.row_of(setting, own, goal) for setting, own in zip(settings, each)]
    rows = summary.merged(earlier, new, has_trained.is_set())
    judged_on = summary.judged_on(rows, new)
    rows = summary.ranked(rows, judged_on)
    rows = summary.write(folder, _with_epsilon(rows, guarantee))
    _plot(folder, places)
    if len(judged_on) > 1:
        warnings.warn(_why_none_is_best(each), stacklevel=2)
    return rows


def _check_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise checks.Unsuitable(f"{folder} is no folder. Give the sweep one.")
    if (folder / "config.json").exists():
        raise checks.Unsuitable(f"{folder} holds a single run. Give the sweep another folder.")
    destinations.check_new_sweep(folder)


def _judged_by(run: Path, stored: config.Json, setting: Setting) -> summary.Judging | None:
    """Gives what another run must share with this one to be ranked beside it."""
    yardstick = yardsticks.read(run)
    if yardstick is None:
        return None
    examples = yardstick.examples
    if yardstick.labels and "data" in stored:
        # Rows of one source that have the same labels are the same, however they are encoded.
        source = [stored["data"], setting.get("data"), stored.get("split")]
        examples = yardsticks.digest([source, yardstick.labels])
    return summary.Judging(yardstick.monitor, yardstick.definition, examples)


def _why_none_is_best(each: Sequence[Sequence[summary.Outcome]]) -> str:
    """Names what the settings don't share, and what would let them be ranked."""
    judged = [[outcome.judging for outcome in outcomes if outcome.judging] for outcomes in each]
    start = "No setting is chosen as the best, because"
    if len({frozenset(one.examples for one in own) for own in judged}) > 1:
        return (
            f"{start} the settings differ in their validation examples or in those examples' "
            "weights, so that no monitored metric compares them. Make a sweep for each such set."
        )
    monitors = list(dict.fromkeys(own[0].monitor for own in judged))
    if len(monitors) > 1:
        problem = f"they are judged by different metrics: {' and '.join(monitors)}"
    else:
        problem = f"{monitors[0]} is not the same function in all, as under other class weights"
    return (
        f"{start} {problem}. Sweep in another folder, and give --monitor or monitor= a metric that "
        "they share, such as accuracy."
    )


def _runs_in(folder: Path) -> list[Path]:
    """Lists the folders of all the runs that have begun, in this sweep or an earlier one."""
    return [path.parent for path in sorted(folder.glob(f"*/seed-*/{logs.NAME}"))]


def _store_guarantee(folder: Path) -> Guarantee | None:
    """Composes what the folder's runs have spent, and stores that if any of them is private."""
    guarantee = privacy_file.composed(_runs_in(folder))
    if guarantee:
        privacy_file.write(folder, guarantee)
    else:
        (folder / privacy_file.NAME).unlink(missing_ok=True)
    return guarantee


def _with_epsilon(rows: Sequence[Row], guarantee: Guarantee | None) -> list[Row]:
    """Gives all rows today's composed epsilon, in place of an earlier sweep's."""
    outdated = [f"composed_{column}" for column in EPSILONS]
    rows = [{name: x for name, x in row.items() if name not in outdated} for row in rows]
    composed = {f"composed_{guarantee.column}": guarantee.epsilon} if guarantee else {}
    return [row | composed for row in rows]


def _plot(folder: Path, places: Sequence[Path]) -> None:
    """Draws all that the folder holds, with this sweep's settings first."""
    groups: dict[str, list[list[Row]]] = {place.name: [] for place in places}
    for run in _runs_in(folder):
        if rows := logs.readable_rows(run / logs.NAME):
            groups.setdefault(run.parent.name, []).append(rows)
    plots.draw(groups, folder / "curves.png")


def settings_of(vary: Mapping[str, Iterable[Any]] | Sequence[Setting], seeds: int) -> list[Setting]:
    settings: Iterable[Any] = vary
    if isinstance(vary, Mapping):
        lists = [[x] if isinstance(x, str) else list(x) for x in vary.values()]
        settings = (dict(zip(vary, values)) for values in itertools.product(*lists))
    found = list(itertools.islice(settings, MAX_RUNS + 1))
    if not found or len(found) * seeds > MAX_RUNS:
        raise checks.Unsuitable(
            f"A sweep has from 1 to {MAX_RUNS:,} runs. Change the values or seeds."
        )
    return [{name: _plain(name, value) for name, value in each.items()} for each in found]


def _plain(name: str, value: Any) -> Any:
    if name in ("out", "seed", "seeds", *summary.OWN_COLUMNS):
        raise checks.Unsuitable(f"A sweep uses the name {name!r} itself. Vary it under another.")
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"A setting names a folder, so {name!r} must be a number or a text, not a "
            f"{type(value).__name__}. Vary a name for it, and look that up in run."
        )
    return value


def _name(setting: Setting) -> str:
    """Of its folder. One that had to be changed gets a digest, unless only a colon was."""
    cells = (f"{name}={'none' if value is None else value}" for name, value in setting.items())
    whole = ",".join(cells).replace(":", "-") or "default"
    safe = re.sub(r"[^\w.,=+-]", "_", whole).encode()[:_LONGEST_NAME].decode(errors="ignore")
    digest = hashlib.sha256(whole.encode(errors="surrogatepass")).hexdigest()[:6]
    return safe if safe == whole else f"{safe}-{digest}"


def _folders(folder: Path, settings: Sequence[Setting]) -> list[Path]:
    names = list(map(_name, settings))
    for twice in [each for each, count in collections.Counter(names).items() if count > 1][:1]:
        raise checks.Unsuitable(f"The sweep has the setting {twice} twice. Give each value once.")
    return [folder / each for each in names]


def _goal(target: float | tuple[str, float] | None) -> summary.Target | None:
    if target is None:
        return None
    metric, value = target if isinstance(target, tuple | list) else (None, target)
    is_accuracy = metric is None or metric.endswith("accuracy")
    return metric, checks.number("The target", value, "(-inf, 1]" if is_accuracy else "(-inf, inf)")


def _mapped(
    function: Callable[..., Any], jobs: list[tuple[int, int]], at_once: int
) -> Iterator[Any]:
    """After an error or Ctrl-C, the runs on other threads save their last round and end."""
    if at_once == 1:
        yield from itertools.starmap(function, jobs)
        return
    context, stop, is_compiled = contexts.current(), threading.Event(), threading.Event()

    def after_a_round() -> None:
        is_compiled.set()
        if stop.is_set():
            raise KeyboardInterrupt

    def work(job: tuple[int, int]) -> Any:
        loop.AFTER_A_ROUND.set(after_a_round)
        with context if isinstance(context, contexts.LocalContext) else contextlib.nullcontext():
            return function(*job)

    with futures.ThreadPoolExecutor(at_once, "tff-jax-run") as pool:
        try:
            first = pool.submit(work, jobs[0])  # The others wait, or each would compile too.
            first.add_done_callback(lambda _: is_compiled.set())
            plots.load_matplotlib()
            is_compiled.wait()
            if first.done():
                first.result()
            submitted = [first, *(pool.submit(work, job) for job in jobs[1:])]
            for each in futures.as_completed(submitted):
                each.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    yield from (each.result() for each in submitted)
