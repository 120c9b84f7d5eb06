"""Draws the curves of one run or several, and the spread over their clients."""

import functools
import io
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_jax._support import checks, destinations
from tff_jax._support.aliases import Row
from tff_jax.learning.runs import curves
from tff_jax.learning.runs.folder.logs import is_number, read_csv
from tff_jax_proto.files import write_atomically

DEFAULT_METRICS = [
    "train_loss", "test_loss", "test_accuracy", "test_personal_accuracy", "test_r2", "epsilon",
]  # fmt: skip
_DRAWING = threading.Lock()  # Fonts are shared, and so is a figure.

Seeds = Sequence[Sequence[Row]]


def plot(
    runs: Iterable[str | os.PathLike[str]] | Mapping[str, Sequence[Row] | Seeds],
    path: str | os.PathLike[str],
    metrics: Sequence[str] = (),
    *,
    against: str = "round",
) -> None:
    """Compares runs, with a panel for each metric and a line for each run.

    A sweep has a line for each setting: the mean over its seeds, in a band of one standard
    deviation, as far as all of them go.

    Args:
        runs: Runs' folders, folders of those such as a sweep's, or metrics files. Or a dict from a
            name to a `Result.metrics`, or to a list of several seeds'.
        path: The picture to write: a .png, .svg or .pdf file. It can't be a run's own curves.png.
        metrics: Columns of `metrics.csv`. By default the losses, the test accuracy or R², and
            epsilon.
        against: "round", "bytes" or the simulated "time". Or "clients", for boxes of the spread in
            `clients.csv`, with whiskers to the worst and the best client.
    """
    if against not in [*curves.AXES, "clients"]:
        raise checks.Unsuitable(f"Plot against round, bytes, time or clients, not {against!r}.")
    target = Path(path).expanduser()
    if isinstance(runs, Mapping):
        destinations.check(target)
        groups = _given(runs, against)
    else:
        files = curves.found([runs] if isinstance(runs, str | os.PathLike) else runs)
        destinations.check(target, [file for own in files.values() for file in own])
        groups = _read(files, against)
    draw(groups, target, [metrics] if isinstance(metrics, str) else metrics, against)


def draw(
    groups: Mapping[str, Seeds], target: Path, metrics: Sequence[str] = (), against: str = "round"
) -> None:
    """Plots each name's seeds. Runs and sweeps write their own pictures with this."""
    if against != "clients":
        _check_places(groups, against)
    rows = [row for seeds in groups.values() for own in seeds for row in own]
    cells = (cell for row in rows for cell in row.items())
    known = dict.fromkeys(name for name, value in cells if not isinstance(value, str | list))
    for name in metrics:
        if name not in known:
            raise checks.Unsuitable(
                f"No run has the metric {name!r}. {checks.choices(name, known)}"
            )
    present = [m for m in DEFAULT_METRICS if any(is_number(row.get(m)) for row in rows)]
    target.parent.mkdir(parents=True, exist_ok=True)
    with _DRAWING:
        _draw(groups, target, metrics or present or DEFAULT_METRICS[:1], against)


def load_matplotlib() -> None:
    """For a thread that would otherwise only wait."""
    with _DRAWING:
        _figure(1)


def _given(runs: Mapping[str, Any], against: str) -> dict[str, Seeds]:
    if against == "clients":
        raise ValueError("The spread over clients is in runs' folders. Give those.")
    return {n: [x] if not x or isinstance(x[0], Mapping) else x for n, x in runs.items()}


def _read(files: Mapping[str, list[Path]], against: str) -> dict[str, Seeds]:
    if against == "clients":
        return {name: [curves.of_clients(own)] for name, own in files.items()}
    return {name: list(map(read_csv, own)) for name, own in files.items()}


def _check_places(groups: Mapping[str, Seeds], against: str) -> None:
    for name, seeds in groups.items():
        if any(np.isnan(curves.places(rows, against)).any() for rows in seeds):
            fix = "Give its clients a speed." if against == "time" else "Train it anew."
            raise checks.Unsuitable(f"Not all rounds of {name!r} have their {against}. {fix}")


def _figure(panels: int, **options: Any) -> Any:
    from matplotlib.figure import Figure  # It takes a while to import.

    figure = Figure(figsize=(3.8 * panels, 3.2), **options)
    for axes in figure.subplots(1, panels, squeeze=False)[0]:
        axes.grid(alpha=0.3)
        axes.tick_params(bottom=False, left=False, pad=1)  # The grid marks their places.
        axes.spines[["top", "right"]].set_visible(False)
    return figure


@functools.lru_cache(maxsize=1)
def _figure_for_a_run(panels: int) -> Any:
    """Making axes and fitting their layout would take a sweep a sixth of a small run's time."""
    figure = _figure(panels)
    figure.subplots_adjust(0.19 / panels, 0.15, 1 - 0.04 / panels, 0.9, 0.25)
    for axes in figure.axes:  # Otherwise all the ticks are measured once more, to place these.
        axes.xaxis.set_label_coords(0.5, -0.12)
        axes.yaxis.set_label_coords(0, 0)
    return figure


def _draw(groups: Mapping[str, Seeds], path: Path, metrics: Sequence[str], against: str) -> None:
    seeds = [rows for own in groups.values() for rows in own]
    # A panel with no points would keep the limits of the picture before.
    has_points = (curves.curve(seeds, metric, against).size for metric in metrics)
    if against == "round" and len(seeds) == 1 and all(has_points):
        figure = _figure_for_a_run(len(metrics))
    else:
        figure = _figure(len(metrics), layout="constrained")
    for axes, metric in zip(figure.axes, metrics):
        for line in list(axes.lines):
            line.remove()
        axes.relim()
        marks = (_boxes if against == "clients" else _lines)(axes, groups, metric, against)
        axes.set_title(metric.replace("_", " "), y=1, parse_math=False)
    if len(groups) > 1:
        # The space is there because a leading _ would hide a name.
        names = [" " + checks.printable(name).replace("$", r"\$") for name in groups]
        columns = max(42 * len(metrics) // (max(map(len, names)) + 8), 1)
        figure.legend(marks, names, loc="outside lower center", ncols=columns, frameon=False)
        figure.set_figheight(3.2 + 0.22 * ((len(names) - 1) // columns))
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower() or "png", dpi=110, metadata=None)
    write_atomically(path, image.getvalue())


def _lines(axes: Any, groups: Mapping[str, Seeds], metric: str, against: str) -> list[Any]:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    lines, each = {}, list(groups.values())
    is_wild = [any(row.get("diverged") for rows in seeds for row in rows[-1:]) for seeds in each]
    for number in np.argsort(is_wild, kind="stable").tolist():
        if is_wild[number] and not all(is_wild):
            axes.set_ylim(axes.get_ylim())
        x, mean, deviation = curves.curve(each[number], metric, against)
        style = {"color": f"C{number}", "ls": ["-", "--", ":", "-."][number // 10 % 4]}
        (lines[number],) = axes.plot(x, mean, marker="." if len(x) < 25 else "", lw=1.3, **style)
        if len(each[number]) > 1:
            axes.fill_between(x, mean - deviation, mean + deviation, fc=f"C{number}", alpha=0.2)
    axes.set_xlabel(curves.AXES[against])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=against != "time", steps=[1, 2, 5, 10]))
    if against == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    return [lines[number] for number in sorted(lines)]


def _boxes(axes: Any, groups: Mapping[str, Seeds], metric: str, against: str) -> list[Any]:
    values = [[r[metric] for r in rows if is_number(r.get(metric))] for (rows,) in groups.values()]
    drawn = axes.boxplot(values, whis=(0, 100), patch_artist=True, medianprops={"color": "black"})
    for number, box in enumerate(drawn["boxes"]):
        box.set_facecolor(f"C{number}")
    axes.set_xticks([])
    axes.set_xlabel("over clients")
    return drawn["boxes"]
