"""`summary.csv`: what a sweep's settings came to, over their seeds."""

import contextlib
import csv
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.learning.runs import curves
from tff_jax.learning.runs.folder import logs, validation_file
from tff_jax.learning.runs.folder.logs import is_number
from tff_jax.learning.training.evaluating.selection import sign
from tff_jax.learning.training.privacy.guarantee import COLUMNS as EPSILONS
from tff_jax_proto.files import write_atomically

NAME = "summary.csv"
Target = tuple[str | None, float]  # Without a name, it is of the test accuracy, R² or loss.

_USUAL = ["test_accuracy", "test_r2", "test_loss", "train_loss"]
# The columns between a setting's and its results.
OWN_COLUMNS = ["best", "monitor", "judged_on", "status"]


class Judging(NamedTuple):
    """What a run was judged by. Only runs that share all of it can be compared."""

    monitor: str  # The column.
    definition: str  # A digest of what it computes.
    examples: str  # A digest of the validation set.


class Outcome(NamedTuple):
    """What one run came to."""

    seed: int
    has_diverged: bool
    values: Row
    judging: Judging | None  # `None` without validation data.


def results(rows: Sequence[Row], target: Target | None) -> Row:
    """Returns a run's metrics at the round whose weights it kept, and the costs of all rounds."""
    last = rows[-1]
    values = {}
    for name, value in kept(rows).items():
        is_metric = name.startswith(("train_", "validation_", "test_"))
        if is_metric and not isinstance(value, list | str):
            values[name] = value
    values["rounds"] = len(rows)
    for name in *EPSILONS, "time":  # Each row has the total so far.
        if name in last:
            values[name] = last[name]
    for name in "bytes_up", "bytes_down":
        values[name] = sum(row.get(name, math.nan) for row in rows)
    if target:
        values |= _costs_to_target(rows, *target)
    return values


def kept(rows: Sequence[Row]) -> Row:
    """Returns the row of the round whose weights the run ended with."""
    return rows[rows[-1].get("best_round", len(rows)) - 1]


def headline(row: Row, suffix: str = "") -> str | None:
    """Names the row's main metric. `suffix` is what follows that name in the row's columns."""
    return next((name for name in _USUAL if name + suffix in row), None)


def _costs_to_target(rows: Sequence[Row], metric: str | None, goal: float) -> Row:
    """Returns the rounds, bytes and time until the metric first met the goal, or else NaNs."""
    metric = metric or headline(rows[-1]) or ""
    if metric not in rows[-1]:
        raise checks.Unsuitable(
            f"The target is of {metric!r}, which the run lacks. {checks.choices(metric, rows[-1])}"
        )
    axes = {"rounds_to_target": "round", "bytes_to_target": "bytes"}
    if "time" in rows[-1]:
        axes["time_to_target"] = "time"
    for place, row in enumerate(rows):
        if is_number(row.get(metric)) and sign(metric) * (row[metric] - goal) >= 0:
            return {name: float(curves.places(rows, axis)[place]) for name, axis in axes.items()}
    return dict.fromkeys(axes, math.nan)


def row_of(setting: Mapping[str, Any], outcomes: Sequence[Outcome], target: Target | None) -> Row:
    """Sums up a setting's seeds. Rows that are `judged_on` the same can be ranked."""
    row = {**setting, "best": None, "monitor": None, "judged_on": None}
    judgings = sorted({each.judging for each in outcomes if each.judging})
    if judgings:
        row["monitor"] = judgings[0].monitor
        # The letters keep a spreadsheet from taking the digest for a number.
        row["judged_on"] = f"set-{validation_file.digest(judgings)[:8]}"
    row |= _over_seeds(outcomes)
    if target:
        metric, goal = target
        row["counted_to"] = f"{metric or headline(outcomes[0].values)}={goal}"
    return row


def merged(earlier: Sequence[Row], rows: Sequence[Row], has_trained: bool) -> list[Row]:
    """Returns the new `rows`, with the earlier rows of the settings that they don't have.

    A sweep that trained nothing, and only asked for fewer seeds, leaves the earlier rows alone.
    """
    old = {_key(row): row for row in earlier}
    new = {_key(row): row for row in rows}
    if not has_trained and all(_has_more(old.get(key), row) for key, row in new.items()):
        return list(earlier)
    others = [row for key, row in old.items() if key not in new]
    if not others or not old.keys() >= new.keys():
        return [*rows, *others]
    return list((old | new).values())  # A narrower sweep keeps the order.


def _has_more(old: Row | None, new: Row) -> bool:
    """Whether the earlier row says all that the new one does, of more seeds."""
    if old is None or new.get("counted_to") not in (None, old.get("counted_to")):
        return False
    return old["seeds"] > new["seeds"]


def judged_on(rows: Sequence[Row], new: Sequence[Row]) -> set[str | None]:
    """Returns what the settings of the `new` rows were judged on, as `rows` has them."""
    keys = set(map(_key, new))
    return {row.get("judged_on") for row in rows if _key(row) in keys}


def ranked(rows: Sequence[Row], shared: set[str | None]) -> list[Row]:
    """Marks the best of the rows that were judged on what is `shared`, if that is one thing."""
    judged = {place: row["judged_on"] for place, row in enumerate(rows) if row.get("judged_on")}
    rivals = [place for place, own in judged.items() if {own} == shared]
    scores = {}
    for place in rivals:
        monitor = rows[place]["monitor"]
        mean = rows[place].get(f"{monitor}_mean")
        if mean is not None:
            scores[place] = sign(monitor) * mean
    best = max(scores, key=scores.__getitem__, default=None)
    marks = {place: place == best for place in rivals}
    return [row | {"best": marks.get(place)} for place, row in enumerate(rows)]


def setting_of(row: Row) -> Row:
    """Returns a row's setting, which is in the cells before the sweep's own columns."""
    return dict(itertools.takewhile(lambda cell: cell[0] not in OWN_COLUMNS, row.items()))


def _key(row: Row) -> frozenset[tuple[str, str]]:
    """Tells settings apart, whether they are as given or as the file has them."""

    def text(value: Any) -> str:
        with contextlib.suppress(ValueError):
            return f"{float(_truth(value)):.9g}"
        return str(value)

    cells = setting_of(row).items()
    return frozenset((name, text(value)) for name, value in cells if value not in (None, ""))


def _truth(cell: Any) -> Any:
    """Turns the texts "True" and "False" back into booleans, and leaves other cells alone."""
    if not isinstance(cell, str):
        return cell
    return {"true": True, "false": False}.get(cell.lower(), cell)


def read(folder: Path) -> list[Row]:
    """Gives the rows of earlier sweeps. A file of that name that no sweep wrote is refused."""
    path = folder / NAME
    if not path.exists():
        return []
    rows = []
    with contextlib.suppress(ValueError, csv.Error):
        rows = logs.read_csv(path, needed="seeds")
    if not rows or not all("status" in row for row in rows):
        raise checks.Unsuitable(
            f"{path} is no sweep's summary, and would be overwritten. Move it, or give the sweep "
            "another folder."
        )
    return [{name: _truth(cell) for name, cell in row.items()} for row in rows]


def write(folder: Path, rows: Sequence[Row]) -> list[Row]:
    """Writes the file, and returns its rows, each with all the columns."""
    settings = [name for row in rows for name in setting_of(row)]
    columns = list(dict.fromkeys(itertools.chain(settings, OWN_COLUMNS, *rows)))
    cells = [[row.get(name) for name in columns] for row in rows]
    write_atomically(folder / NAME, logs.to_csv([columns, *cells]))
    return [dict(zip(columns, own)) for own in cells]


def _over_seeds(outcomes: Sequence[Outcome]) -> Row:
    """Returns each value's mean and deviation over the seeds.

    If a seed diverged there are none, since those of the other seeds would flatter the setting.
    """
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
