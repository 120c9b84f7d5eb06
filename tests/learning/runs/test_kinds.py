"""A new kind of task is one record and its registration."""

import json

import numpy as np
import pytest

from learning_helpers import without_plots
from tff_jax import data, learning
from tff_jax._cli import main
from tff_jax.data.tasks import kinds
from tff_jax.data.tasks.encoding import Encoding, encoded_rows
from tff_jax.data.tasks.kinds import decoding
from tff_jax.data.tasks.kinds.kind import InputSummary, Kind, NewModel
from tff_jax.data.tasks.task import details_of


def fit(problem):
    label, classes = problem.fit_labels()
    return Encoding([{"column": "bearing", "turn": 360}], label, classes)


def encode(encoding, rows, note):
    def point_on_a_circle(piece):
        angles = 2 * np.pi * piece["bearing"] / encoding.inputs[0]["turn"]
        return {"x": np.stack([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)}

    return encoded_rows(encoding, rows, point_on_a_circle)


def own_model(models, task):
    return models.from_jax(lambda w, x: x @ w, np.zeros((2, len(task.classes)), np.float32))


def decode(encoding, outputs):
    return {"heading": decoding.labels(encoding, outputs)["prediction"]}


COMPASS = Kind(
    name="compass",
    suits=lambda problem: problem.inputs == ["bearing"],
    fit=fit,
    encode=encode,
    model=lambda models, task, options: NewModel(own_model(models, task)),
    restore=lambda models, run: own_model(models, run.task),
    decode=decode,
    summarize=lambda encoding, entry: InputSummary("Angles", " (degrees)", "an angle"),
)


def test_a_registered_kind_trains_loads_again_and_predicts(tmp_path, monkeypatch, capsys):
    table = tmp_path / "bearings.csv"
    run = tmp_path / "run"
    rows = [f"{turn % 360}.5,north\n{turn + 180}.5,south\n" for turn in range(-40, 40, 2)]
    table.write_text("bearing,label\n" + "".join(rows))
    with monkeypatch.context() as patch, without_plots():
        patch.setattr(kinds, "KINDS", [COMPASS, *kinds.KINDS])
        assert main(f"train --data {table} --clients 2 --rounds 2 --out {run}".split()) == 0
        assert "Angles: bearing (degrees)" in capsys.readouterr().out
        assert json.loads((run / "task.json").read_text())["kind"] == "compass"
        again = data.load(table, like=run)
        assert (len(again.of_run.train), again.test.features["x"][1]) == (2, (2,))
        found = learning.predict(run, {"bearing": [359, 1, 181]})
        assert found["heading"].tolist() == ["north", "north", "south"]
    with pytest.raises(ValueError, match="of the kind 'compass'"):
        learning.predict(run, {"bearing": [359]})


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("table", {"age": [1.5, 2.5], "ward": ["a", "b"]}),
        ("text", {"note": ["ab", "b"]}),
        ("image", {"pixels": [[0.5, 1.0], [1.0, 0.0]]}),
    ],
)
def test_each_kind_takes_its_own_data(name, columns, tmp_path):
    np.savez(tmp_path / "a.npz", **columns, label=[0, 1])
    assert details_of(data.load(tmp_path / "a.npz", test_fraction=0)).encoding.kind == name
