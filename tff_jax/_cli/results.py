"""The subcommands that use a run's trained model: `predict` and `evaluate`."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import tff_jax
from tff_jax._cli import options
from tff_jax._cli.options import PATH, Flags, option, section
from tff_jax._cli.output import say, table, tell_written
from tff_jax._support import destinations
from tff_jax._support.checks import printable
from tff_jax_proto.files import write_atomically

_LISTED = 100  # Clients.
_MODEL = option(
    "--model NAME", str, "The run's module:function, if it trained a model of your own."
)
_READING = section(
    "For data that differs from the run's",
    options.CLIENT_COLUMN,
    option("--split NAME", str, "The split or the sheet.  [default: test, or the only one]"),
    *options.SPELLING,
)


def _check_out(out: Path | None, run: Path, data: str, model: str | None) -> None:
    """The code of the user's own model is an input too."""
    module = (model or "").rpartition(":")[0]
    code = module if module.endswith(".py") else f"{module.replace('.', '/')}.py"
    if out is not None:
        destinations.check(out.expanduser(), [data, code], runs=[run])


def _keywords(flags: Flags) -> Flags:
    from tff_jax._cli import setup

    return flags | {"model": flags["model"] and functools.partial(setup.own_model, flags["model"])}


@click.command(cls=options.Sections)
@click.argument("run", type=PATH)
@click.argument("data")
@section("Options", option("--out FILE", PATH, "Write the CSV there, and don't print it."), _MODEL)
@_READING
def predict(run: Path, data: str, out: Path | None, **flags: Any) -> None:
    """Apply a run's model to new rows, and give a CSV of labels and probabilities.

    RUN is the run's folder. DATA is encoded as the run's own was, and needs no labels.
    """
    from tff_jax.learning.runs.inference.prediction import as_csv

    _check_out(out, run, data, flags["model"])
    columns = tff_jax.learning.predict(run, data, out, **_keywords(flags))
    if out is not None:
        return tell_written(out, f"Wrote {len(columns['row']):,} predictions to {out}")
    is_terminal = sys.stdout.isatty()
    for piece in as_csv(columns):
        click.echo(printable(piece.decode()) if is_terminal else piece, nl=False)


@click.command(cls=options.Sections)
@click.argument("run", type=PATH)
@click.argument("data")
@section(
    "Options",
    option("--metric NAME", str, "As for train, beside the run's own. Repeatable.", multiple=True),
    option("--out FILE", PATH, "Also write a CSV, whose first row is of all clients together."),
    option("--label-column NAME", str, "By default, the run's."),
    _MODEL,
)
@_READING
def evaluate(run: Path, data: str, out: Path | None, metric: tuple[str, ...], **flags: Any) -> None:
    """Measure a run's model on labelled data, overall and for each client.

    RUN is the run's folder. All rows of DATA count, so give rows that the run didn't train on.
    """
    from tff_jax.learning.runs.folder import logs

    _check_out(out, run, data, flags["model"])
    overall = tff_jax.learning.evaluate_run(run, data, metrics=metric, **_keywords(flags))
    clients = overall.pop("per_client", {})
    names = ["examples", *(name for name in overall if name != "examples")]
    rows = [[None, *(_plain(overall[name]) for name in names)]]
    rows += [[_plain(id), *(_plain(own[name]) for name in names)] for id, own in clients.items()]
    if out is not None:
        write_atomically(out.expanduser(), logs.to_csv([["client", *names], *rows]))
    say("\n".join(_table(["client", *names], rows[: _LISTED + 1])))
    if len(clients) > _LISTED:
        say(f"and {len(clients) - _LISTED:,} more clients, which --out gives")


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else value


def _table(names: list[str], rows: list[list[Any]]) -> Iterator[str]:
    def shown(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4f}" if 0.01 <= abs(value) < 1000 else f"{value:.5g}"
        return f"{value:,}" if isinstance(value, int) else str(value)

    lines = [names, *(["all" if id is None else repr(id), *map(shown, rest)] for id, *rest in rows)]
    return table(lines)
