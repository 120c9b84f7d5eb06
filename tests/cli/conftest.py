import sys

import pytest

from cli_helpers import write_table
from tff_jax._cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with `table.csv`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_table()

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        assert not status or (err.startswith("Error: ") and err.count("\n") == 1)
        return err if status else out

    return run
