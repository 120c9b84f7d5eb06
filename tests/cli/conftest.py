import contextlib
import sys

import pytest

from cli_helpers import write_table
from learning_helpers import without_plots
from tff_jax._cli import main
from tff_jax.experiment import algorithms


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with `table.csv`, and returns what it printed.

    Only `plot` draws a picture, since that takes longer than a small run.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_table()

    def run(line, status=0):
        is_plot = line.startswith("plot")
        with contextlib.nullcontext() if is_plot else without_plots():
            assert main(line.split()) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        assert not status or (err.startswith("Error: ") and err.count("\n") == 1)
        return err if status else out

    return run


_TRACED = {}


@pytest.fixture
def shared_rounds(monkeypatch):
    """Lets commands share traced rounds, as a sweep's runs do. It is for linear classifiers."""
    make = algorithms.make

    def make_once(spec, sets, sampler, model, **more):
        assert spec.model.name == "linear" and sets.task.classes and not spec.privacy.is_private
        rates = algorithms.rates(spec.algorithm)
        outside = ["seed", "rounds", "monitor", "keep_best", "patience", "start_from", *rates]
        inside = spec.with_options(**dict.fromkeys(outside))
        shapes = sets.train.features, len(sets.task.classes), len(sets.train)
        key = repr([inside.algorithm, inside.model, inside.federation, list(rates), shapes, more])
        if key not in _TRACED:
            _TRACED[key] = make(spec, sets, sampler, model, **more)
        return _TRACED[key].varied(seed=spec.algorithm.seed, weights_of=model, **rates)

    monkeypatch.setattr(algorithms, "make", make_once)
