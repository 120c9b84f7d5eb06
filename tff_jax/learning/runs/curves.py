"""Finds runs' metrics files, and averages the curves of a setting's seeds."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.learning.runs.folder import logs

AXES = {"round": "round", "bytes": "bytes sent, up and down", "time": "simulated seconds"}
_MOST_POINTS = 2000  # In a curve that is a mean.


def seed_folder(setting: Path, seed: int) -> Path:
    """Returns the folder of one run of a sweep, inside that of its setting."""
    return setting / f"seed-{seed}"


def metrics_files(runs: Iterable[str | os.PathLike[str]]) -> dict[str, list[Path]]:
    """Returns the metrics files behind each line of a plot, by the line's name.

    Each of `runs` is a metrics file, a run's folder, or a folder of runs or of a sweep's settings.
    A setting's seeds make one line, unless they are given one by one.
    """
    lines: dict[Path, list[Path]] = {}
    for run in runs:
        path = Path(run).expanduser()
        file = path if path.is_file() else path / logs.NAME
        if file.exists():
            line = file.resolve().parent if file.name == logs.NAME else file
            lines[line] = [file]
            continue
        for file in _files_below(path):
            is_seed = re.fullmatch(r"seed-\d+", file.parent.name)
            line = file.parent.parent if is_seed else file.parent
            lines.setdefault(line, []).append(file)
    return dict(zip(_distinct_names(list(lines)), lines.values()))


def _files_below(folder: Path) -> list[Path]:
    files = [*folder.glob(f"*/{logs.NAME}"), *folder.glob(f"*/seed-*/{logs.NAME}")]
    if not files:
        raise checks.Unsuitable(f"{folder} has no metrics.csv. Give the folder of a run.")
    return sorted(file.resolve() for file in files)


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """Names each path by its last part, or if two would be alike, by all that they don't share."""
    names = [path.stem if path.is_file() else path.name for path in paths]
    if len(set(names)) == len(names):
        return names
    common = os.path.commonpath([path.resolve() for path in paths])
    return [os.path.relpath(path.resolve(), common) for path in paths]


def places(rows: Sequence[Row], axis: str) -> np.ndarray:
    """Returns where each row lies along one of the `AXES`, or NaN if that is not known."""
    if axis == "bytes":
        return np.cumsum(_column(rows, "bytes_up") + _column(rows, "bytes_down"))
    return _column(rows, axis)


def _column(rows: Sequence[Row], name: str) -> np.ndarray:
    """Returns each row's value, or NaN where it has no finite number."""
    return np.array([row[name] if logs.is_number(row.get(name)) else np.nan for row in rows], float)


def curve(seeds: Sequence[Sequence[Row]], metric: str, axis: str) -> np.ndarray:
    """Returns three rows: places along the axis, and the metric's mean and deviation there.

    The curve covers only the stretch that all the seeds have measured. Their points may lie at
    different places, so each seed is interpolated at all of them.
    """
    xs = []
    ys = []
    for rows in seeds:
        values = _column(rows, metric)
        is_measured = ~np.isnan(values)
        xs.append(places(rows, axis)[is_measured])
        ys.append(values[is_measured])
    if not all(len(x) for x in xs):
        return np.zeros((3, 0))
    if len(seeds) == 1:
        return np.stack([xs[0], ys[0], np.zeros_like(ys[0])])

    start = max(x[0] for x in xs)
    end = min(x[-1] for x in xs)
    grid = np.unique(np.concatenate(xs))
    grid = grid[(grid >= start) & (grid <= end)]
    grid = grid[:: len(grid) // _MOST_POINTS + 1]
    table = np.array([np.interp(grid, x, y) for x, y in zip(xs, ys)])
    return np.stack([grid, table.mean(axis=0), table.std(axis=0, ddof=1)])


def client_rows(files: Sequence[Path]) -> list[Row]:
    """Returns the rows of the `clients.csv` beside each of these metrics files, all in one list."""
    rows = []
    for file in files:
        path = file.with_name(logs.CLIENTS)
        if not path.exists():
            raise checks.Unsuitable(
                f"{path.parent} has no {path.name}. Give its command again with --per-client."
            )
        rows += logs.read_csv(path, needed="examples")
    return rows
