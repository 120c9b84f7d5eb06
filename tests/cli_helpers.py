"""For the tests of the command and of its spec."""

import csv
from pathlib import Path

import numpy as np

from tff_jax._cli import options, train

TABLE = "--data table.csv --client-column clinic --label-column outcome"


class Stop(BaseException):
    """Ends a command early, once a test has seen what it wanted to."""


def write_table():
    """Writes `table.csv`, as a German spreadsheet would: 400 patients at 8 clinics."""
    lines = ["Clinic;Weight;Height;Outcome"]
    for number, (a, b) in enumerate(np.random.default_rng(0).normal(size=(400, 2))):
        line = f"{number % 8:03};{70 + 9 * a:.2f};{1700 + 90 * b:.1f};{'well' if a > b else 'ill'}"
        lines.append(line.replace(".", ","))
    Path("table.csv").write_text("\n".join(lines))


def spec_of(flags):
    """Returns the spec that `tff-jax train` would run for those flags."""
    with train.train.make_context("train", flags.split()) as context:
        config = context.params.pop("config")
        return options.spec_of(context.params, config)


def metrics(folder="run"):
    with open(Path(folder, "metrics.csv")) as file:
        return list(csv.DictReader(file))
