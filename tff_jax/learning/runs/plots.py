"""Draws the curves of one run or several."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from tff_jax.learning.runs.logs import Row, is_number
from tff_jax_proto.files import write_atomically

DEFAULT_METRICS = ["train_loss", "test_loss", "test_accuracy", "epsilon"]


def plot(runs: Mapping[str, Sequence[Row]], path: Path, metrics: Sequence[str] = ()) -> None:
    """A panel for each metric, and a line for each run. `path`'s suffix gives the format."""
    from matplotlib.figure import Figure  # It takes a while to import.
    from matplotlib.ticker import MaxNLocator

    def points(rows: Sequence[Row], metric: str) -> list[tuple[float, float]]:
        return [(row["round"], row[metric]) for row in rows if is_number(row.get(metric))]

    present = [m for m in DEFAULT_METRICS if any(points(rows, m) for rows in runs.values())]
    shown = metrics or present or DEFAULT_METRICS[:1]
    figure = Figure(figsize=(3.8 * len(shown), 3.2), layout="constrained")
    lines = []
    for axes, metric in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown):
        curves = [points(rows, metric) for rows in runs.values()]
        lines = [
            axes.plot([x for x, _ in c], [y for _, y in c], marker="." * (len(c) < 25), lw=1.3)[0]
            for c in curves
        ]
        axes.set_title(metric.replace("_", " "), parse_math=False)
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    if len(runs) > 1:
        names = [" " + name.replace("$", r"\$") for name in runs]  # A leading _ would hide it.
        figure.legend(lines, names, loc="outside lower center", ncols=len(shown) + 1, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower() or "png", dpi=110, metadata=None)
    write_atomically(path, image.getvalue())
