"""The training loop: what it writes, and that a run which stops loses nothing."""

import contextlib
import csv
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from tensorboardX.proto.event_pb2 import Event

import tff_jax as tff
from helpers import assert_same, count_compiles
from learning_helpers import (
    CLIENTS,
    DATA,
    MODEL,
    SHARES_ALGORITHMS,
    START,
    TYPE,
    algorithm,
    fed_avg_at,
    run,
    without_plots,
)
from tff_jax import aggregators, data, learning
from tff_jax.learning.runs.folder import checkpoints, logs
from tff_jax.learning.training.scheduling import schedule

pytestmark = SHARES_ALGORITHMS

OUTPUTS = ["metrics.csv", "weights.safetensors"]


def train(name="scaffold", rounds=9, dataset=DATA, **options):
    built = algorithm(name) if isinstance(name, str) else name
    test = CLIENTS[0] if built.aggregator.privacy else DATA  # As a separate set.
    defaults = {"clients_per_round": 3, "test": test, "eval_every": 2, "progress": False}
    return learning.train(built, dataset, rounds, **defaults | options)


def outputs(folder):
    return [(folder / name).read_bytes() for name in OUTPUTS]


@pytest.fixture(autouse=True)
def no_plots(request):
    """Only the test that looks at the picture draws one."""
    draws = request.function is test_it_is_the_algorithm_on_the_samplers_cohorts_with_memories_kept
    with contextlib.nullcontext() if draws else without_plots():
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ["scaffold", "dp_fed_avg"]}
    with without_plots():
        for name, folder in folders.items():
            train(name, out=folder)
    return {name: outputs(folder) for name, folder in folders.items()}


def test_it_is_the_algorithm_on_the_samplers_cohorts_with_memories_kept(tmp_path, capsys):
    cohorts = [data.UniformSampler(6, 3, seed=5)(round) for round in range(9)]
    history, memories = run(algorithm("scaffold"), cohorts, epochs=2)
    options = {
        "epochs": 2,
        "seed": 5,
        "shuffle": False,
        "progress": True,
        "config": {"note": "mine"},
    }
    result = train(out=tmp_path, **options)
    assert_same(result.state, history[-1][0], rtol=0, atol=0)
    assert_same([result.memories[client] for client in sorted(result.memories)], memories)
    assert_same(
        safetensors.numpy.load_file(tmp_path / "weights.safetensors"), {"params": result.weights}
    )

    with open(tmp_path / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:4] == ["round", "train_loss", "test_loss", "test_accuracy"]
    assert [np.float32(row["train_loss"]) for row in rows] == [
        metrics["loss"] for _, metrics in history
    ]
    assert [int(row["round"]) for row in rows if row["test_loss"]] == [2, 4, 6, 8, 9]
    errors = np.concatenate([x @ result.weights - y for x, y in CLIENTS])
    assert float(rows[-1]["test_loss"]) == pytest.approx(np.mean(errors**2) / 2, 1e-5)
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["note"] == "mine"
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert f"round 9  train loss {history[-1][1]['loss']:.4f}" in capsys.readouterr().out


def test_on_the_cpu_a_callback_has_numpy_arrays_that_it_may_keep_or_change():
    kept = []

    def halve(state, row):
        kept.append(state.weights.params)
        state.weights.params[:] /= 2

    built, cohort = algorithm("fed_avg"), DATA.cohort(range(6), 4)
    with tff.create_local_execution_context(devices=jax.devices("cpu")[0]):
        result = train(built, 3, clients_per_round=6, shuffle=False, callbacks=[halve])
    state, expected = built.initialize(), []
    for _ in range(3):
        state = built.next(state, cohort).state
        halve(state, None)
        expected.append(state.weights.params)
    assert {type(weights) for weights in kept} == {np.ndarray}
    assert_same([*kept[:3], result.weights], [*expected, expected[-1]])


def test_a_new_dataset_of_a_similar_size_compiles_nothing():
    x, y = CLIENTS[3]
    datasets = [data.from_clients({"a": (x[:n], y[:n]), "b": (x, y)}) for n in range(5, 12)]
    options = {"clients_per_round": 2, "test": None}
    train("fed_avg", 1, datasets[0], **options)
    with count_compiles() as compiles:
        rows = [train("fed_avg", 1, each, **options).metrics[0] for each in datasets[1:]]
    assert [row["examples"] for row in rows] == list(range(20, 26))
    assert not compiles


def test_a_private_run_samples_by_poisson_and_reports_epsilon_alone():
    built = algorithm("dp_fed_avg")  # It has a noise seed.
    rows = train(built, clients_per_round=None, delta=1e-3).metrics
    sampler = data.PoissonSampler(6, 3)
    assert [row["simulated_epsilon"] for row in rows] == [
        aggregators.epsilon(built.aggregator, sampler, r, 1e-3) for r in range(1, 10)
    ]
    expected = {"bytes_down": 3 * 12, "bytes_up": 3 * 12}  # Of the mean cohort, not the true one.
    assert all(expected.items() <= row.items() for row in rows)
    others = {"round", "skipped", "clipping_norm", "simulated_epsilon", "test_loss"}
    assert set(rows[-1]) == {*others, *expected}
    assert rows == train(built, clients_per_round=None, sampler=sampler, delta=1e-3).metrics
    with pytest.raises(ValueError, match="no privacy accounting"):
        train(built, clients_per_round=None, sampler=lambda round: [0])


class Killed(BaseException):
    pass


@contextlib.contextmanager
def dying_in(function, count, folder, die):
    """Calls `die` in the middle of the `count`th call of `function`, with its write half done."""
    owner = logs.Logs if function == "append" else os
    original = getattr(owner, function)
    calls = itertools.count(1)

    def deadly(*args):
        if next(calls) == count:
            if function == "append":
                with open(folder / "metrics.csv", "a") as file:
                    file.write("99,0.12")
            if function == "fsync":
                os.ftruncate(args[0], 100)
            die()
        return original(*args)

    with mock.patch.object(owner, function, deadly):
        yield


def killed_in(function, count, name, folder):
    """Leaves the folder as a run that was killed there would: no handler gets to tidy up."""
    snapshot = folder.with_name("snapshot")

    def die():
        shutil.copytree(folder, snapshot)
        raise Killed

    with dying_in(function, count, folder, die), pytest.raises(Killed):
        train(name, out=folder, checkpoint_every=2)
    shutil.rmtree(folder)
    snapshot.rename(folder)


def newest_checkpoint(folder):
    return checkpoints.Checkpoints(folder / "checkpoints", None).numbers()[-1]


@pytest.mark.filterwarnings("ignore:.*history.jsonl is missing or damaged")
@pytest.mark.parametrize("name", ["scaffold", "dp_fed_avg"])
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(name, unbroken, tmp_path):
    folder = tmp_path / "run"
    # Within a row, within a checkpoint, and just before the weights are in place.
    for function, count, newest in [("append", 4, 2), ("fsync", 5, 4), ("replace", 6, 9)]:
        killed_in(function, count, name, folder)
        assert newest_checkpoint(folder) == newest
    assert list(folder.rglob("*.tmp"))
    train(name, out=folder)
    assert outputs(folder) == unbroken[name]
    assert not list(folder.rglob("*.tmp"))


REALLY_KILLED = """
import pathlib, signal, sys
sys.path.append("../..")
import test_train

folder = pathlib.Path(sys.argv[1])
with test_train.dying_in("append", 4, folder, lambda: signal.raise_signal(signal.SIGKILL)):
    test_train.train("scaffold", out=folder, checkpoint_every=2)
"""


@pytest.mark.slow
def test_a_process_that_is_killed_frees_its_folder_for_another(unbroken, tmp_path):
    command = [sys.executable, "-c", REALLY_KILLED, str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, timeout=300)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert newest_checkpoint(tmp_path) == 2
    train("scaffold", out=tmp_path)
    assert outputs(tmp_path) == unbroken["scaffold"]


def stop_at(round, error):
    def callback(state, row):
        if row["round"] == round:
            raise error

    return callback


def test_more_rounds_ctrl_c_and_an_early_stop_all_continue(unbroken, tmp_path):
    train(rounds=3, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, callbacks=[stop_at(5, KeyboardInterrupt)])
    seen = []
    result = train(
        out=tmp_path, callbacks=[lambda _, row: seen.append(row["round"]) or row["round"] == 7]
    )
    assert (seen, len(result.metrics)) == ([6, 7], 7)
    (tmp_path / "metrics.csv").unlink()
    for _ in range(2):
        train(out=tmp_path)
        assert outputs(tmp_path) == unbroken["scaffold"]
    with pytest.raises(ValueError, match="has done 9 rounds already"):
        train(rounds=8, out=tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-20],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b'round\\": 6', b'round\\": 7'),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, unbroken, tmp_path):
    train(rounds=6, out=tmp_path, checkpoint_every=2)
    newest, seen = tmp_path / "checkpoints" / "00000006.safetensors", []
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="00000006.safetensors is damaged; falling back"):
        train(out=tmp_path, callbacks=[lambda _, row: seen.append(row["round"])])
    assert (seen[0], outputs(tmp_path)) == (5, unbroken["scaffold"])


def test_a_checkpoint_from_a_newer_version_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", checkpoints.VERSION + 1)
        train(rounds=1, out=tmp_path)
    with pytest.raises(ValueError, match="Upgrade tff-jax"):
        train(out=tmp_path)
    assert (tmp_path / "checkpoints" / "00000001.safetensors").exists()


def test_a_full_disk_loses_nothing_that_was_saved(unbroken, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        fill = lambda _, row: patch.setattr(os, "fsync", full) if row["round"] == 5 else None  # noqa: E731
        train(out=tmp_path, checkpoint_every=2, callbacks=[fill])
    assert sorted(path.name[7] for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4"]
    train(out=tmp_path)
    assert outputs(tmp_path) == unbroken["scaffold"]


def test_another_configuration_is_refused_and_nothing_is_touched(tmp_path):
    train("fed_avg", 2, out=tmp_path)
    before = outputs(tmp_path)
    moved = learning.from_jax(lambda w, x: x @ w, START + 1, loss=optax.l2_loss)
    other_loss = learning.from_jax(lambda w, x: x @ w, START, loss=optax.huber_loss)
    for change, message in [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"epochs": 2}, "epochs was 1"),
        ({"clients_per_round": 2}, "sampler's clients_per_round was 3"),
        ({"config": {"note": 1}}, "note was None"),
        ({"dataset": DATA.map(lambda own: own | {"y": -own["y"]})}, "data_digest"),
        ({"name": learning.fed_avg(MODEL, TYPE, 0.2)}, "client_optimizer was 0.1"),
        ({"name": learning.fed_avg(other_loss, TYPE, 0.1)}, "perhaps in a loss"),
        ({"name": algorithm("fed_avg").varied(seed=1)}, "algorithm_key"),
        ({"name": algorithm("fed_avg").varied(weights_of=moved)}, "initial_weights"),
    ]:
        with pytest.raises(ValueError, match=f"another configuration.*{message}"):
            train(**{"name": "fed_avg"} | change, out=tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileExistsError, match="another run's"):
        train("fed_avg", out=tmp_path)
    assert outputs(tmp_path) == before


def test_a_second_run_in_the_same_folder_is_refused(tmp_path):
    def intrude(*_):
        with pytest.raises(RuntimeError, match="Another run is using"):
            train(out=tmp_path)
        return True

    assert len(train(out=tmp_path, callbacks=[intrude]).metrics) == 1


def test_tensorboard_has_each_round_once(tmp_path):
    train(rounds=3, out=tmp_path, tensorboard=True)
    rows = train(rounds=5, out=tmp_path, tensorboard=True).metrics
    (path,) = (tmp_path / "tensorboard").iterdir()
    content, points = path.read_bytes(), []
    while content:
        length = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        points += [
            (event.step, x.simple_value) for x in event.summary.value if x.tag == "train_loss"
        ]
    assert points == [(row["round"], row["train_loss"]) for row in rows]


def test_data_in_files_is_read_ahead_and_trains_the_same(unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_JAX_DATA_MEMORY", "0")
    dataset, ahead = data.from_clients(enumerate(CLIENTS)), []
    monkeypatch.setattr(schedule, "_read", lambda _, clients: ahead.append(clients))
    train(dataset=dataset, test=dataset, out=tmp_path)
    assert outputs(tmp_path) == unbroken["scaffold"]
    assert ahead[0].tolist() == data.UniformSampler(6, 3)(1).tolist()


def test_a_million_clients():
    x = np.random.default_rng(0).normal(size=(1_000_000, 3)).astype(np.float32)
    population = data.partition_iid(data.from_arrays((x, x.sum(axis=1))), len(x))
    result = train("fed_avg", 100, population, clients_per_round=200, test=None)
    np.testing.assert_allclose(result.weights, 1, atol=1e-3)


def test_a_diverging_run_warns_once():
    with pytest.warns(learning.DivergenceWarning, match="Lower the learning rate") as caught:
        result = train(fed_avg_at(1e30), test=None)
    assert len(caught) == 1
    assert np.isfinite(result.weights).all()
