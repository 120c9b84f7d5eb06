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
_DRAWING = threading.Lock()  # Threads share Matplotlib's fonts, and the figure for a single run.
_PANEL_WIDTH = 3.8  # In inches, as are the next two.
_PANEL_HEIGHT = 3.2
_LEGEND_ROW_HEIGHT = 0.22
_CHARACTERS_UNDER_A_PANEL = 42
_LINE_STYLES = ["-", "--", ":", "-."]  # The next one begins when the ten colours are used up.

Seeds = Sequence[Sequence[Row]]  # The rows of each run of one setting.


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
        groups = _from_results(runs, against)
    else:
        files = curves.metrics_files([runs] if isinstance(runs, str | os.PathLike) else runs)
        destinations.check(target, [file for seeds in files.values() for file in seeds])
        groups = _from_files(files, against)
    draw(groups, target, [metrics] if isinstance(metrics, str) else metrics, against)


def draw(
    groups: Mapping[str, Seeds], target: Path, metrics: Sequence[str] = (), against: str = "round"
) -> None:
    """Plots each name's seeds, to any file. Runs and sweeps write their own pictures with this."""
    if against != "clients":
        _check_axis(groups, against)
    rows = [row for seeds in groups.values() for run in seeds for row in run]
    _check_metrics(rows, metrics)
    if not metrics:
        metrics = [name for name in DEFAULT_METRICS if any(is_number(r.get(name)) for r in rows)]
    target.parent.mkdir(parents=True, exist_ok=True)
    with _DRAWING:
        _draw(groups, target, metrics or DEFAULT_METRICS[:1], against)


def load_matplotlib() -> None:
    """Loads it ahead of the first picture, on a thread that would otherwise only wait."""
    with _DRAWING:
        _figure(1)


def _from_results(runs: Mapping[str, Any], against: str) -> dict[str, Seeds]:
    if against == "clients":
        raise ValueError("The spread over clients is in runs' folders. Give those.")
    groups = {}
    for name, given in runs.items():
        is_one_run = not given or isinstance(given[0], Mapping)
        groups[name] = [given] if is_one_run else given
    return groups


def _from_files(files: Mapping[str, list[Path]], against: str) -> dict[str, Seeds]:
    if against == "clients":
        return {name: [curves.client_rows(paths)] for name, paths in files.items()}
    return {name: [read_csv(path) for path in paths] for name, paths in files.items()}


def _check_axis(groups: Mapping[str, Seeds], against: str) -> None:
    for name, seeds in groups.items():
        if any(np.isnan(curves.places(rows, against)).any() for rows in seeds):
            fix = "Give its clients a speed." if against == "time" else "Train it anew."
            raise checks.Unsuitable(f"Not all rounds of {name!r} have their {against}. {fix}")


def _check_metrics(rows: Sequence[Row], metrics: Sequence[str]) -> None:
    known = dict.fromkeys(
        name for row in rows for name, value in row.items() if not isinstance(value, str | list)
    )
    for name in metrics:
        if name not in known:
            raise checks.Unsuitable(
                f"No run has the metric {name!r}. {checks.choices(name, known)}"
            )


def _figure(panels: int, **options: Any) -> Any:
    from matplotlib.figure import Figure  # It takes a while to import.

    figure = Figure(figsize=(_PANEL_WIDTH * panels, _PANEL_HEIGHT), **options)
    for axes in figure.subplots(1, panels, squeeze=False)[0]:
        axes.grid(alpha=0.3)
        axes.tick_params(bottom=False, left=False, pad=1)  # The grid marks their places.
        axes.spines[["top", "right"]].set_visible(False)
    return figure


@functools.lru_cache(maxsize=1)
def _reusable_figure(panels: int) -> Any:
    """Returns a figure with a fixed layout, for the picture of a single run.

    To make axes and fit their layout each time would take a sixth of a small run in a sweep.
    """
    figure = _figure(panels)
    figure.subplots_adjust(
        left=0.19 / panels, bottom=0.15, right=1 - 0.04 / panels, top=0.9, wspace=0.25
    )
    for axes in figure.axes:  # Otherwise all the ticks are measured once more, to place these.
        axes.xaxis.set_label_coords(0.5, -0.12)
        axes.yaxis.set_label_coords(0, 0)
    return figure


def _draw(groups: Mapping[str, Seeds], path: Path, metrics: Sequence[str], against: str) -> None:
    runs = [rows for seeds in groups.values() for rows in seeds]
    is_one_run = against == "round" and len(runs) == 1
    # In a reused figure, a panel with no points would keep the limits of the picture before.
    if is_one_run and all(curves.curve(runs, metric, against).size for metric in metrics):
        figure = _reusable_figure(len(metrics))
    else:
        figure = _figure(len(metrics), layout="constrained")
    for axes, metric in zip(figure.axes, metrics):
        for line in list(axes.lines):
            line.remove()
        axes.relim()
        if against == "clients":
            handles = _draw_boxes(axes, groups, metric)
        else:
            handles = _draw_lines(axes, groups, metric, against)
        axes.set_title(metric.replace("_", " "), y=1, parse_math=False)
    if len(groups) > 1:
        _add_legend(figure, handles, list(groups))
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower() or "png", dpi=110, metadata=None)
    write_atomically(path, image.getvalue())


def _add_legend(figure: Any, handles: list[Any], names: list[str]) -> None:
    # Matplotlib would hide a name that starts with _, and take what is between $ for a formula.
    labels = [" " + checks.printable(name).replace("$", r"\$") for name in names]
    column_width = max(map(len, labels)) + 8  # In characters, with the sample of the line.
    columns = max(_CHARACTERS_UNDER_A_PANEL * len(figure.axes) // column_width, 1)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    extra_rows = (len(labels) - 1) // columns
    figure.set_figheight(_PANEL_HEIGHT + _LEGEND_ROW_HEIGHT * extra_rows)


def _draw_lines(axes: Any, groups: Mapping[str, Seeds], metric: str, against: str) -> list[Any]:
    """Draws each group's curve, and returns the lines in the order of the groups."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    settings = list(groups.values())
    has_diverged = [any(rows and rows[-1].get("diverged") for rows in seeds) for seeds in settings]
    lines = {}
    # Those that diverged come last, once the others have set the limits.
    for number in sorted(range(len(settings)), key=has_diverged.__getitem__):
        if has_diverged[number] and not all(has_diverged):
            axes.set_ylim(axes.get_ylim())
        x, mean, deviation = curves.curve(settings[number], metric, against)
        colour = f"C{number}"
        (lines[number],) = axes.plot(
            x,
            mean,
            color=colour,
            linestyle=_LINE_STYLES[number // 10 % len(_LINE_STYLES)],
            linewidth=1.3,
            marker="." if len(x) < 25 else "",
        )
        if len(settings[number]) > 1:
            axes.fill_between(x, mean - deviation, mean + deviation, facecolor=colour, alpha=0.2)
    axes.set_xlabel(curves.AXES[against])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=against != "time", steps=[1, 2, 5, 10]))
    if against == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    return [lines[number] for number in sorted(lines)]


def _draw_boxes(axes: Any, groups: Mapping[str, Seeds], metric: str) -> list[Any]:
    """Draws the spread over each group's clients, and returns the boxes."""
    values = [
        [row[metric] for row in clients if is_number(row.get(metric))]
        for (clients,) in groups.values()
    ]
    drawn = axes.boxplot(values, whis=(0, 100), patch_artist=True, medianprops={"color": "black"})
    for number, box in enumerate(drawn["boxes"]):
        box.set_facecolor(f"C{number}")
    axes.set_xticks([])
    axes.set_xlabel("over clients")
    return drawn["boxes"]
