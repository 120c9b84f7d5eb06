"""`summary.csv`: what a sweep's settings came to, over their seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.learning.runs import curves
from tff_jax.learning.runs.logs import is_number
from tff_jax.learning.training.selection import sign

NAME = "summary.csv"
Target = tuple[str | None, float]  # Without a name, it is of the test accuracy, R² or loss.

_USUAL = ["test_accuracy", "test_r2", "test_loss", "train_loss"]


class Outcome(NamedTuple):
    """Of one run."""

    seed: int
    has_diverged: bool
    values: Row
    monitor: str | None  # The column that it was judged by.


def outcome(seed: int, rows: Sequence[Row], monitor: str | None, target: Target | None) -> Outcome:
    """Its metrics are of the round whose weights it kept, and its costs of all its rounds."""
    last, cells = rows[-1], kept(rows).items()
    measured = {n: x for n, x in cells if n.startswith(("train_", "validation_", "test_"))}
    values = {name: x for name, x in measured.items() if not isinstance(x, list | str)}
    values |= {"rounds": len(rows)} | {n: last[n] for n in ("epsilon", "time") if n in last}
    values |= {n: sum(row.get(n, math.nan) for row in rows) for n in ("bytes_up", "bytes_down")}
    values |= _to_target(rows, *target) if target else {}
    return Outcome(seed, bool(last.get("diverged")), values, monitor)


def kept(rows: Sequence[Row]) -> Row:
    """The round whose weights the run ended with."""
    return rows[rows[-1].get("best_round", len(rows)) - 1]


def headline(row: Row, suffix: str = "") -> str | None:
    return next((name for name in _USUAL if name + suffix in row), None)


def _to_target(rows: Sequence[Row], metric: str | None, goal: float) -> Row:
    metric = metric or headline(rows[-1]) or ""
    if metric not in rows[-1]:
        raise checks.Unsuitable(
            f"The target is of {metric!r}, which the run lacks. {checks.choices(metric, rows[-1])}"
        )
    values = (row[metric] if is_number(row.get(metric)) else math.nan for row in rows)
    first = next((n for n, x in enumerate(values) if sign(metric) * (x - goal) >= 0), None)
    axes = {"rounds": "round", "bytes": "bytes"} | ({"time": "time"} if "time" in rows[-1] else {})
    return {
        f"{name}_to_target": math.nan if first is None else float(curves.places(rows, axis)[first])
        for name, axis in axes.items()
    }


def summarized(
    settings: Sequence[Mapping[str, Any]], each: Sequence[Sequence[Outcome]]
) -> list[Row]:
    """A row for each setting, from the outcomes of its seeds."""
    rows = list(map(_over_seeds, each))
    monitors = [outcomes[0].monitor for outcomes in each]
    scores = {
        place: sign(name) * row[f"{name}_mean"]
        for place, (name, row) in enumerate(zip(monitors, rows))
        if name and row.get(f"{name}_mean") is not None
    }
    best = max(scores, key=scores.__getitem__, default=None)
    names = dict.fromkeys(name for setting in settings for name in setting)
    return [
        names
        | dict(setting)
        | {"best": place == best if any(monitors) else None}
        | {"monitor": monitors[place]}
        | row
        for place, (setting, row) in enumerate(zip(settings, rows))
    ]


def _over_seeds(outcomes: Sequence[Outcome]) -> Row:
    """A mean without the seeds that failed would flatter, so then there is none."""
    failed = " ".join(str(each.seed) for each in outcomes if each.has_diverged)
    row: Row = {
        "status": f"diverged with seed {failed}" if failed else "done",
        "seeds": len(outcomes),
    }
    if "rounds_to_target" in outcomes[0].values:
        row["seeds_at_target"] = sum(is_number(x.values["rounds_to_target"]) for x in outcomes)
    for name in dict.fromkeys(name for each in outcomes for name in each.values):
        values = [each.values.get(name, math.nan) for each in outcomes]
        is_whole = not failed and all(map(is_number, values))
        row[f"{name}_mean"] = statistics.mean(values) if is_whole else None
        row[f"{name}_std"] = statistics.stdev(values) if is_whole and len(values) > 1 else None
    return row
