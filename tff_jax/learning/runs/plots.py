"""Draws the curves of one run or several."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tff_jax._support import checks
from tff_jax._support.aliases import Row
from tff_jax.learning.runs.logs import is_number, read_csv
from tff_jax_proto.files import write_atomically

DEFAULT_METRICS = ["train_loss", "test_loss", "test_accuracy", "test_r2", "epsilon"]


def plot(
    runs: Iterable[str | os.PathLike[str]] | Mapping[str, Sequence[Row]],
    path: str | os.PathLike[str],
    metrics: Sequence[str] = (),
) -> None:
    """Compares runs' curves, with a panel for each metric and a line for each run.

    Args:
        runs: Runs' folders, folders of those, or metrics files. Or a dict from a run's name to
            its `Result.metrics`.
        path: The picture to write: a .png, .svg or .pdf file.
        metrics: Columns of `metrics.csv`. By default the losses, the test accuracy or R², and
            epsilon.
    """
    if not isinstance(runs, Mapping):
        runs = _read([runs] if isinstance(runs, str | os.PathLike) else runs)
    metrics = [metrics] if isinstance(metrics, str) else metrics
    cells = (cell for rows in runs.values() for row in rows for cell in row.items())
    known = dict.fromkeys(name for name, value in cells if not isinstance(value, str | list))
    for name in metrics:
        if name not in known:
            raise checks.Unsuitable(
                f"No run has the metric {name!r}. {checks.choices(name, known)}"
            )
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    _draw(runs, target, metrics)


def _read(runs: Iterable[str | os.PathLike[str]]) -> dict[str, list[Row]]:
    files: list[Path] = []
    for run in (Path(run).expanduser() for run in runs):
        found = [*run.glob("metrics.csv")] or sorted(run.glob("*/metrics.csv"))
        if not found and not run.is_file():
            raise checks.Unsuitable(f"{run} has no metrics.csv. Give the folder of a run.")
        files += found or [run]
    names = [f.resolve().parent.name if f.name == "metrics.csv" else f.stem for f in files]
    if len(set(names)) < len(names):
        names = [str(file).removesuffix("/metrics.csv") for file in files]
    return {name: read_csv(file) for name, file in zip(names, files)}


def _draw(runs: Mapping[str, Sequence[Row]], path: Path, metrics: Sequence[str]) -> None:
    from matplotlib.figure import Figure  # It takes a while to import.
    from matplotlib.ticker import MaxNLocator

    def points(rows: Sequence[Row], metric: str) -> list[tuple[float, float]]:
        return [(row["round"], row[metric]) for row in rows if is_number(row.get(metric))]

    present = [m for m in DEFAULT_METRICS if any(points(rows, m) for rows in runs.values())]
    shown = metrics or present or DEFAULT_METRICS[:1]
    figure = Figure(figsize=(3.8 * len(shown), 3.2), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown):
        lines = []
        for curve in (points(rows, metric) for rows in runs.values()):
            x, y = [x for x, _ in curve], [y for _, y in curve]
            lines += axes.plot(x, y, marker="." if len(curve) < 25 else "", lw=1.3)
        axes.set_title(metric.replace("_", " "), parse_math=False)
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    if len(runs) > 1:
        # The space is there because a leading _ would hide a name.
        names = [" " + checks.printable(name).replace("$", r"\$") for name in runs]
        figure.legend(lines, names, loc="outside lower center", ncols=len(shown) + 1, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower() or "png", dpi=110, metadata=None)
    write_atomically(path, image.getvalue())
