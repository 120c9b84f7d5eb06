"""Finds runs' metrics, and makes one curve of a setting's seeds."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.learning.runs.folder import logs

AXES = {"round": "round", "bytes": "bytes sent, up and down", "time": "simulated seconds"}
_MOST_POINTS = 2000  # In a mean.


def seed_folder(setting: Path, seed: int) -> Path:
    return setting / f"seed-{seed}"


def found(runs: Iterable[str | os.PathLike[str]]) -> dict[str, list[Path]]:
    """The metrics files by a name for each line. A setting's seeds are one, unless named singly."""
    groups: dict[Path, list[Path]] = {}
    for run in (Path(run).expanduser() for run in runs):
        files = [run] if run.is_file() else [*run.glob(logs.NAME)]
        groups |= {
            file.resolve().parent if file.name == logs.NAME else file: [file] for file in files
        }
        patterns = () if files else (f"*/{logs.NAME}", f"*/seed-*/{logs.NAME}")
        inner = sorted(file.resolve() for pattern in patterns for file in run.glob(pattern))
        if not (files or inner):
            raise checks.Unsuitable(f"{run} has no metrics.csv. Give the folder of a run.")
        for file in inner:
            is_seed = re.fullmatch(r"seed-\d+", file.parent.name)
            groups.setdefault(file.parents[bool(is_seed)], []).append(file)
    names = [place.stem if place.is_file() else place.name for place in groups]
    if len(set(names)) < len(names):
        common = os.path.commonpath([place.resolve() for place in groups])
        names = [os.path.relpath(place.resolve(), common) for place in groups]
    return dict(zip(names, groups.values()))


def places(rows: Sequence[Row], axis: str) -> np.ndarray:
    """Where each row is along one of `AXES`, or NaN if that is not known."""
    names = ["bytes_up", "bytes_down"] if axis == "bytes" else [axis]
    values = [[row[n] if logs.is_number(row.get(n)) else np.nan for n in names] for row in rows]
    own = np.array(values, float).reshape(len(rows), len(names)).sum(axis=1)
    return np.cumsum(own) if axis == "bytes" else own


def curve(seeds: Sequence[Sequence[Row]], metric: str, axis: str) -> np.ndarray:
    """Places, and the mean and the deviation there, as far as all the seeds go."""
    each = []
    for rows in seeds:
        is_measured = np.array([logs.is_number(row.get(metric)) for row in rows], bool)
        values = [row[metric] for row, is_there in zip(rows, is_measured) if is_there]
        each.append((places(rows, axis)[is_measured], np.array(values, float)))
    if len(each) == 1 or not all(len(x) for x, _ in each):
        x, y = min(each, key=lambda pair: len(pair[0]))
        return np.stack([x, y, 0 * y])
    grid = np.unique(np.concatenate([x for x, _ in each]))
    grid = grid[(grid >= max(x[0] for x, _ in each)) & (grid <= min(x[-1] for x, _ in each))]
    grid = grid[:: len(grid) // _MOST_POINTS + 1]
    table = np.array([np.interp(grid, x, y) for x, y in each])
    return np.stack([grid, table.mean(axis=0), table.std(axis=0, ddof=1)])


def of_clients(files: Sequence[Path]) -> list[Row]:
    """The rows of the `clients.csv` beside each."""
    rows = []
    for path in (file.with_name(logs.CLIENTS) for file in files):
        if not path.exists():
            raise checks.Unsuitable(
                f"{path.parent} has no {path.name}. Give its command again with --per-client."
            )
        try:
            rows += logs.read_csv(path, needed="examples")
        except csv.Error as error:
            raise ValueError(f"{path} is damaged ({error}).") from None
    return [{name.lower().replace(" ", "_"): x for name, x in row.items()} | row for row in rows]
