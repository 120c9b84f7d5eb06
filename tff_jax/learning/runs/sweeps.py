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

from tff_jax._language import contexts
from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.learning.runs import config, curves, logs, plots, summary
from tff_jax.learning.runs.run import Result
from tff_jax.learning.training import display, loop
from tff_jax.learning.training.divergence import DivergenceWarning
from tff_jax_proto.files import write_atomically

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
    validation data. Without such data none is chosen.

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
    if (folder / "config.json").exists():
        raise checks.Unsuitable(f"{folder} holds a single run. Give the sweep another folder.")
    places, goal = _folders(folder, settings), _goal(target)

    def one(seed: int, place: int) -> summary.Outcome:
        own = curves.seed_folder(places[place], seed)
        result = run(out=own, seed=seed, **settings[place])
        stored = config.stored(own)
        if not isinstance(result, Result) or stored is None:
            raise TypeError(
                "run must give train the `out` that it gets, and return train's result."
            )
        rows, known = result.metrics, stored["settings"]
        if progress:
            ending = "diverged" if "diverged" in rows[-1] else display.summary(summary.kept(rows))
            print(checks.printable(f"{own.relative_to(folder)}  {ending}\n"), end="", flush=True)
        monitor = known["monitor"] if known.get("validation_digest") else None
        return summary.outcome(seed, rows, monitor, goal)

    # A seed's settings come together, since they often share their data.
    jobs = list(itertools.product(numbers, range(len(settings))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DivergenceWarning)
        outcomes = list(_mapped(one, jobs, checks.integer("at_once", at_once)))
    each = [outcomes[place :: len(settings)] for place in range(len(settings))]
    rows = summary.summarized(settings, each)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name) for name in columns] for row in rows]
    write_atomically(folder / summary.NAME, logs.to_csv([columns, *cells]))
    by_setting = {place.name: [_rows(place, seed) for seed in numbers] for place in places}
    plots.draw(by_setting, folder / "curves.png")
    return [dict(zip(columns, own)) for own in cells]


def _rows(setting: Path, seed: int) -> list[Row]:
    return logs.read_csv(curves.seed_folder(setting, seed) / logs.NAME)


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
    if name in ("out", "seed", "seeds", "best", "monitor", "status"):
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
