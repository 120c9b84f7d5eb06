import contextlib
import sys

import pytest

from cli_helpers import write_table
from learning_helpers import without_plots
from tff_jax._cli import main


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
