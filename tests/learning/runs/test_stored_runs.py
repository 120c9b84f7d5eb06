"""What version 1 of each stored format looks like. These samples never change."""

import csv
import json
import shutil

import safetensors.numpy

import tff_jax as tff
from helpers import DATA, assert_same
from tff_jax._cli import main

SAMPLES = DATA / "runs"
COMMAND = [
    *f"train --data {SAMPLES / 'table.csv'} --model linear --algorithm scaffold".split(),
    *"--top-k 0.5 --clients-per-round 2 --quiet".split(),
]


def rows(folder):
    with open(folder / "metrics.csv") as file:
        return list(csv.DictReader(file))


def test_a_stored_run_continues_as_if_it_had_never_stopped(tmp_path):
    old, new = shutil.copytree(SAMPLES / "v1", tmp_path / "old"), tmp_path / "new"
    for folder in old, new:
        assert main([*COMMAND, "--rounds", "6", "--out", str(folder)]) == 0
    assert rows(old)[:3] == rows(SAMPLES / "v1")
    assert_same(*(safetensors.numpy.load_file(f / "weights.safetensors") for f in (old, new)), 1e-4)


def test_a_stored_run_keeps_its_precision(tmp_path, capsys):
    folder = shutil.copytree(SAMPLES / "v1", tmp_path / "old")
    assert main([*COMMAND, "--rounds", "6", "--precision", "bfloat16", "--out", str(folder)]) == 1
    assert "bfloat16" in capsys.readouterr().err
    assert rows(folder) == rows(SAMPLES / "v1")


def test_a_stored_runs_other_files_open(tmp_path):
    folder = SAMPLES / "v1"
    assert json.loads((folder / "task.json").read_text())["classes"] == ["no", "yes"]
    assert safetensors.numpy.load_file(folder / "weights.safetensors")["output/kernel"].shape == (
        2,
        2,
    )
    assert tff.load(folder / "initialize.tffjax")()["round"] == 0
    assert "at clients" in tff.explain(tff.load(folder / "next.tffjax"))
    assert main(["plot", str(folder), "-o", str(tmp_path / "curves.png")]) == 0


async def test_a_stored_program_state_opens(tmp_path):
    source = tff.learning.DataSource(tff.data.from_arrays({"x": [1, 2, 3]}, "abc"), 1)
    manager = tff.learning.StateManager(shutil.copytree(SAMPLES / "program-v1", tmp_path / "copy"))
    state, version = await manager.load_latest({"w": 0, "note": "", "iterator": source.iterator()})
    assert (version, state["note"], state["w"].tolist()) == (7, "é", [0, 1, 2])
    assert json.loads(state["iterator"].to_bytes())["round"] == 1
