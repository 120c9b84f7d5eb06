"""`tff-jax plot`."""

from pathlib import Path

import click

from tff_jax._cli.output import printable, say
from tff_jax._support import checks


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--metric", multiple=True, metavar="NAME", help="A column of metrics.csv. Repeatable."
)
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    default="curves.png",
    show_default=True,
    help="A .png, .svg or .pdf file.",
)
def plot(runs: tuple[Path, ...], metric: tuple[str, ...], out: Path) -> None:
    """Compare runs' curves. Give their folders, a folder of those, or metrics files."""
    from tff_jax.learning.runs import logs, plots

    files = [file for run in runs for file in _metrics_files(run)]
    names = [
        file.resolve().parent.name if file.name == "metrics.csv" else file.stem for file in files
    ]
    if len(set(names)) < len(names):
        names = [str(file).removesuffix("/metrics.csv") for file in files]
    rows = {printable(name): logs.read_csv(file) for name, file in zip(names, files)}
    columns = {
        name: None
        for run in rows.values()
        for row in run
        for name, x in row.items()
        if not isinstance(x, str)
    }
    for name in metric:
        if name not in columns:
            raise click.UsageError(
                f"No run has the metric {name!r}. {checks.choices(name, columns)}"
            )
    out.parent.mkdir(parents=True, exist_ok=True)
    plots.plot(rows, out, metric)
    say(f"Wrote {out}")


def _metrics_files(run: Path) -> list[Path]:
    files = (
        [run] if run.is_file() else [*run.glob("metrics.csv")] or sorted(run.glob("*/metrics.csv"))
    )
    if not files:
        raise click.UsageError(f"{run} has no metrics.csv. Give the --out folder of a run.")
    return files
