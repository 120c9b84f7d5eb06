import sys
from pathlib import Path

import numpy as np
import pytest

from tff_jax._cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with `table.csv`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    lines = ["Clinic;Weight;Height;Outcome"] + [
        f"{i % 8:03};{70 + 9 * a:.2f};{1700 + 90 * b:.1f};{'well' if a > b else 'ill'}".replace(
            ".", ","
        )
        for i, (a, b) in enumerate(np.random.default_rng(0).normal(size=(400, 2)))
    ]
    Path("table.csv").write_text("\n".join(lines))

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        assert not status or (err.startswith("Error: ") and err.count("\n") == 1)
        return err if status else out

    return run
