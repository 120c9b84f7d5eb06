"""`tff-jax sweep`: `train` for each setting and seed."""

import contextlib
import csv
import hashlib
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from tff_jax._cli import options, train_options
from tff_jax._cli.options import COUNT, Flags, option, section
from tff_jax._cli.output import say, table
from tff_jax._cli.train import train
from tff_jax._support.aliases import Row

_FIXED = "seed out monitor quiet device deterministic scheduler shares".split()
_OF_THE_SWEEP = ["vary", "seeds", "target"]
_WITH_COMMAS = "data aggregator".split()  # Whose values are never a plain number.
_MOST_AT_ONCE = 16


@click.command(cls=options.Sections)
@section(
    "Sweep",
    option(
        "--vary NAME=A,B,C",
        str,
        "An option below, and the values to try; none leaves it out. Put a value that has a comma "
        "in double quotes. Repeatable, for all combinations.",
        multiple=True,
    ),
    option("--seeds N", COUNT, "How many for each setting, counted from --seed.", 1),
    option(
        "--target VALUE",
        str,
        "A test accuracy or R², or METRIC=VALUE, to count the rounds, bytes and time to.",
    ),
)
@options.stacked(train_options.SECTIONS)
def sweep(vary: tuple[str, ...], seeds: int, target: str | None, **flags: Any) -> None:
    """Train with several settings and seeds, and sum them up. Give it again to resume.

    Each run is what train would make of its options. One that has no effect in some settings is
    left out of those. With --validation-fraction, the best setting is chosen on that data, if
    all settings share it and the monitored metric.
    """
    from tff_jax import learning
    from tff_jax._cli import runner
    from tff_jax.learning.runs.sweeping import sweeps

    lists = dict(map(_varied, vary))
    if len(lists) < len(vary) or lists.keys() & options.given():
        raise click.UsageError("Give each option once: either a value of it, or one --vary.")
    tried, goal = _runs(flags, sweeps.settings_of(lists, seeds)), _target(target)
    out = flags["out"] or _default_folder(runner.completed(flags, options.given()), list(lists))
    said, has_run = set[str](), threading.Event()

    def tell(text: str) -> None:
        """Of the first runs."""
        if not (flags["quiet"] or has_run.is_set() or text in said):
            said.add(text)
            say(text)

    def run(out: Path, seed: int, **setting: Any) -> learning.Result:
        result = running.run(tried[tuple(setting.items())] | {"seed": seed}, out)
        has_run.set()
        return result

    running, settings = runner.Runner(tell, False), list(map(dict, tried))
    with runner.context(flags) as workers, _warning_once():
        rows = learning.sweep(
            run,
            settings,
            out,
            seeds=range(flags["seed"], flags["seed"] + seeds),
            target=goal,
            at_once=_at_once(list(tried.values()), workers),
            progress=not flags["quiet"],
        )
    if not flags["quiet"]:
        say("\n".join(["", *_report(rows)]))
        say(f"Wrote the runs, summary.csv and curves.png to {out}")


def _varied(spec: str) -> tuple[str, list[Any]]:
    flag, _, text = spec.partition("=")
    context = click.get_current_context()
    of_train = {param.name: param for param in train.params}
    known = {name: of_train[name] for name in of_train if name in context.params.keys() - _FIXED}
    name = flag.strip().removeprefix("--").replace("-", "_")
    if name in _FIXED or name in _OF_THE_SWEEP:
        fix = "Use --seeds." if name in ("seed", "seeds") else "Make a sweep for each value."
        raise click.UsageError(f"{flag} can't be varied. {fix}")
    if name in of_train and name not in known:
        raise click.UsageError(
            f"{flag} can't be varied. It is for real sites, and a sweep simulates its clients. Run "
            "train for each value."
        )
    if name not in known or not text.strip():
        close = "".join(f" Did you mean {x}?" for x in get_close_matches(name, map(str, known), 1))
        raise click.UsageError(
            f"--vary must be such as lr=0.1,0.01, with an option's name; got {spec!r}.{close}"
        )
    texts, line = list[str](), " ".join(text.splitlines())
    for piece in map(str.strip, next(csv.reader([line], skipinitialspace=True))):
        if name in _WITH_COMMAS and texts and ":" in texts[-1] and re.fullmatch(r"[\d.]+", piece):
            texts[-1] += f",{piece}"
        else:
            texts.append(piece)
    param = known[name]
    values = [None if x.lower() == "none" else param.type.convert(x, param, context) for x in texts]
    if len(set(values)) < len(values) or "" in texts:
        raise click.UsageError(f"In --vary {spec}, a value is empty or given twice.")
    return name, values


def _runs(flags: Flags, settings: Sequence[Any]) -> dict[tuple[tuple[str, Any], ...], Flags]:
    """The flags of each setting, by the part of it that has an effect."""
    from tff_jax._cli import needs, runner

    repeatable = {param.name for param in train.params if param.multiple}

    def filled(setting: Any) -> Flags:
        own = {n: (x,) if n in repeatable else x for n, x in setting.items() if x is not None}
        return runner.completed(flags | own, {*options.given(), *own})

    each = list(map(filled, settings))
    idle = list(map(needs.idle, each))
    # An option that is of no use to any setting is a mistake, which `check` then names.
    used = {n for own, no in zip(each, idle) for n in own.keys() - no if needs.is_set(own[n])}
    runs = {}
    for setting, own, unused in zip(settings, each, idle):
        own |= {n: needs.unset(own[n]) for n in unused if n in used}
        needs.check(own)
        runs[tuple((n, x) for n, x in setting.items() if n not in unused)] = own
    return runs


def _at_once(each: list[Flags], workers: int) -> int:
    """On one machine, a second run fills the gaps in a small one's rounds."""
    from tff_jax.learning.models.builtin import BUILTIN

    is_small = all((flags["model"] or "mlp").lower() in BUILTIN for flags in each)
    return min(max(workers, 1 + is_small), _MOST_AT_ONCE)


def _target(text: str | None) -> float | tuple[str, float] | None:
    metric, _, value = (text or "").rpartition("=")
    try:
        number = None if text is None else float(value)
    except ValueError:
        raise click.UsageError(
            f"--target must be such as 0.9 or test_loss=0.5; got {text!r}."
        ) from None
    return (metric.strip(), number) if metric and number is not None else number


def _default_folder(flags: Flags, names: list[str]) -> Path:
    """More values or seeds go on in the same one."""
    from tff_jax._cli import runner

    single = runner.default_folder(flags).name
    digest = hashlib.sha256(f"{single} {names}".encode()).hexdigest()[:6]
    return Path("runs", f"{single.rsplit('-', 2)[0]}-sweep-{digest}")


@contextlib.contextmanager
def _warning_once() -> Iterator[None]:
    show, seen = warnings.showwarning, set[str]()

    def once(message: Any, *details: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            show(message, *details)

    with warnings.catch_warnings():
        warnings.showwarning = once  # type: ignore[assignment]
        yield


def _note(row: Row, has_best: bool) -> str:
    if row["status"] != "done":
        return row["status"]
    if row["best"]:
        return "best"
    return "not ranked" if has_best and row["best"] is None else ""


def _report(rows: list[Row]) -> Iterator[str]:
    from tff_jax.learning.runs.sweeping.summary import headline, setting_of
    from tff_jax.learning.training.display import shown

    def cell(row: Row, name: str) -> str:
        mean, deviation = row[f"{name}_mean"], row[f"{name}_std"]
        spread = "" if deviation is None else f" ± {shown(name, deviation)}"
        return "-" if mean is None else shown(name, mean) + spread

    names = list(setting_of(rows[0]))
    tested = headline(rows[0], "_mean") or ""
    wanted = [*dict.fromkeys(row["monitor"] for row in rows), tested]
    wanted += [tested.replace("_", "_personal_"), "rounds_to_target", "time_to_target"]
    metrics = [name for name in wanted if f"{name}_mean" in rows[0]]
    lines = [[name.replace("_", " ") for name in [*names, *metrics, ""]]]
    has_best = any(row["best"] for row in rows)
    for row in rows:
        values = ["none" if row.get(name) is None else str(row[name]) for name in names]
        lines.append([*values, *(cell(row, name) for name in metrics), _note(row, has_best)])
    yield from table(lines)
    if len(rows) > 1 and not any(row["monitor"] for row in rows):
        yield "No setting is chosen on test data. To choose one, add --validation-fraction."
