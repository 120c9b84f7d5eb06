"""Whatever the command does, Python can do, to the same bytes."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import tff_jax as tff
from helpers import DATA
from tff_jax import aggregators, data, learning
from tff_jax._cli import main

TABLE = DATA / "runs" / "table.csv"
FILES = "metrics.csv weights.safetensors task.json initialize.tffjax next.tffjax curves.png".split()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_as_the_command(flags, algorithm, task, sampler, **options):
    assert main(f"train --data {TABLE} --rounds 3 --out shell --quiet {flags}".split()) == 0
    options |= {"out": "python", "task": task, "save_computations": True, "progress": False}
    learning.train(
        algorithm, task.train, 3, sampler=sampler, seed=sampler.seed, test=task.test, **options
    )
    for name in FILES:
        assert Path("python", name).read_bytes() == Path("shell", name).read_bytes(), name


def test_a_built_in_model_and_the_files_of_its_run():
    task = data.load(TABLE, seed=4)
    model = learning.builtin_model("mlp", task, seed=4, frozen="dense_0")
    suggested, epochs = learning.suggest_optimizer(model, task.train, 10)

    def optimizer(round, rates):  # The command's rate is an argument of its round.
        return dataclasses.replace(suggested, rate=rates["lr"])(round)

    batch = task.train.batch_type(10)
    rates = {"lr": suggested.rate}
    algorithm = learning.fed_avg(model, batch, optimizer, seed=4, rates=rates)
    sampler = data.UniformSampler(3, 3, seed=4)
    assert_as_the_command("--freeze dense_0 --seed 4", algorithm, task, sampler, epochs=epochs)
    assert tff.load("python/initialize.tffjax")()["round"] == 0


@pytest.mark.slow
def test_a_private_run():
    public = {"standardize": False, "categories": {"label": ["no", "yes"]}}
    task = data.load(TABLE, test_fraction=0, **public)
    train, test = task.train.split_clients(0.5, independent=True)
    task = dataclasses.replace(task, train=train, test=test)
    sampler = data.PoissonSampler(len(train), 1, dropout=0.25)
    private = aggregators.private_mean(sampler, epsilon=8.0, rounds=3)
    assert private.privacy.clients_per_round == 0.75
    model = learning.builtin_model("linear", task)
    options = {"aggregator": private, "rates": {"lr": 0.1}}
    algorithm = learning.fed_avg(model, task.train.batch_type(10), "lr", **options)
    flags = "--model linear --epsilon 8 --clients-per-round 1 --dropout 0.25 --no-standardize"
    flags += " --categories label=no,yes --test-fraction 0.5 --noise-seed 7"
    assert_as_the_command(flags, algorithm, task, sampler, noise_seed=7)
    assert Path("python/privacy.json").read_text() == Path("shell/privacy.json").read_text()
    stored = json.loads(Path("python/config.json").read_text())["settings"]
    assert stored["noise_multiplier"] == private.privacy.noise_multiplier


@pytest.mark.slow
def test_k_means_from_random_examples():
    task = data.load(TABLE)
    algorithm = learning.k_means(2, task.train.batch_type(10), drawn_from=task.train)
    examples = np.concatenate([task.train[client]["x"] for client in task.train]).tolist()
    assert all(row in examples for row in algorithm.initialize().weights.params.tolist())
    assert_as_the_command("--algorithm kmeans", algorithm, task, data.UniformSampler(3, 3))


def test_plot_and_inspect(capsys):
    assert main(["plot", str(DATA / "runs" / "v1"), "-o", "shell.png"]) == 0
    learning.plot([DATA / "runs" / "v1"], "python.png")
    assert Path("python.png").read_bytes() == Path("shell.png").read_bytes()
    assert main(["inspect", str(TABLE)]) == 0
    columns = data.describe(data.load(TABLE)).partition("\n\n")[0]
    assert capsys.readouterr().out.endswith(f"{columns}\n\n{data.describe(data.read(TABLE))}\n")
