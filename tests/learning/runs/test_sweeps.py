"""Sweeps from Python: their folders, their summary and their curves."""

import contextlib
import csv
import functools
import json
import threading

import dp_accounting as dp
import numpy as np
import optax
import pytest

from learning_helpers import MODEL, START, TYPE, train, without_plots
from tff_jax import learning
from tff_jax.learning.runs import curves

BASE = learning.fed_avg(MODEL, TYPE, "lr", rates={"lr": 0.1})
WORLD = learning.World("lognormal:5,1")


@pytest.fixture(autouse=True)
def no_pictures():
    with without_plots():
        yield


def run(out, seed, lr, rounds=8, **options):
    options |= {"seed": seed, "clients_per_round": 3, "world": WORLD, "out": out}
    return train(BASE.varied(seed=seed, lr=lr), rounds, **options)


def test_the_summary_and_a_choice_that_ignores_the_test_data(tmp_path):
    x = np.eye(3, dtype=np.float32)
    results = {}
    sets = {"validation": (x, run(None, 0, 0.01).weights), "test": (x, run(None, 0, 0.1).weights)}

    def judged(out, seed, lr):
        results[lr, seed] = run(out, seed, lr, **sets)
        return results[lr, seed]

    goal = 0.05
    rates = {"lr": np.array([0.01, 0.1, 1e4])}
    rows = learning.sweep(
        judged, rates, tmp_path, seeds=3, target=("test_loss", goal), progress=False
    )
    slow, fast, wild = rows
    assert [row["best"] for row in rows] == [True, False, False]
    assert fast["test_loss_mean"] < slow["test_loss_mean"]
    each = [results[0.1, seed].metrics for seed in range(3)]
    reached = [next(row for row in own if row["test_loss"] <= goal) for own in each]
    for name, values in {
        "test_loss": [own[-1]["test_loss"] for own in each],
        "bytes_up": [8 * 3 * 12] * 3,
        "rounds_to_target": [row["round"] for row in reached],
        "bytes_to_target": [row["round"] * 3 * 24 for row in reached],
        "time_to_target": [row["time"] for row in reached],
    }.items():
        wanted = np.mean(values), np.std(values, ddof=1)
        assert (fast[f"{name}_mean"], fast[f"{name}_std"]) == pytest.approx(wanted)
    assert (slow["seeds_at_target"], slow["rounds_to_target_mean"]) == (0, None)
    assert (wild["status"], wild["test_loss_mean"]) == ("diverged with seed 0 1 2", None)
    with open(tmp_path / "summary.csv") as file:
        stored = list(csv.DictReader(file))
    assert [row["status"] for row in stored] == [row["status"] for row in rows]
    assert float(stored[1]["test_loss_mean"]) == pytest.approx(fast["test_loss_mean"])
    groups = curves.metrics_files([tmp_path])
    assert {name: len(files) for name, files in groups.items()} == dict.fromkeys(
        ["lr=0.01", "lr=0.1", "lr=10000.0"], 3
    )


@pytest.mark.parametrize("at_once", [1, 3])
def test_an_interrupted_sweep_resumes_to_the_same_summary(at_once, tmp_path):
    calls = []
    lock = threading.Lock()

    def count(state, row):
        with lock:
            calls.append(row["round"])
            if len(calls) == 13:
                raise KeyboardInterrupt

    def counted(out, seed, lr):
        return run(out, seed, lr, callbacks=[count])

    options = {"seeds": [4, 7], "progress": False}
    with pytest.raises(KeyboardInterrupt):
        learning.sweep(counted, {"lr": [0.02, 0.1]}, tmp_path / "a", at_once=at_once, **options)
    rows = learning.sweep(counted, {"lr": [0.02, 0.1]}, tmp_path / "a", at_once=at_once, **options)
    assert len(calls) == 4 * 8  # No round was done twice.
    assert rows == learning.sweep(run, {"lr": [0.02, 0.1]}, tmp_path / "b", **options)
    assert rows[0]["best"] is None


def test_any_text_names_a_folder_inside_and_stays_text(tmp_path):
    notes = ["../up", "..\\up", "=1+1", "é" * 300]
    learning.sweep(
        lambda out, seed, note: run(out, seed, 0.1, 1), {"note": notes}, tmp_path, progress=False
    )
    assert len(list(tmp_path.glob("*/seed-0/metrics.csv"))) == 4
    assert "\n'=1+1," in (tmp_path / "summary.csv").read_text()


@pytest.mark.parametrize(
    ("vary", "options", "message"),
    [
        ({"lr": [0.1, 0.1]}, {}, "lr=0.1 twice"),
        ({"lr": []}, {}, "from 1 to 100,000 runs"),
        (dict.fromkeys("abcdefghij", range(10)), {}, "from 1 to 100,000 runs"),
        ({"lr": [BASE]}, {}, "a number or a text"),
        ({"seed": [1]}, {}, "uses the name 'seed' itself"),
        ({"lr": [0.1]}, {"target": ("test_accuracy", 90)}, "target must be"),
        ({"lr": [0.1]}, {"target": ("f1", 0.5)}, "'f1', which the run lacks"),
    ],
)
def test_mistakes_are_named(vary, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        learning.sweep(run, vary, tmp_path, progress=False, **options)


def test_a_mean_curve_goes_as_far_as_all_its_seeds():
    def rows(times, losses):
        cells = {"bytes_up": 3, "bytes_down": 4}
        return [
            cells | {"round": n, "time": t, "loss": x}
            for n, (t, x) in enumerate(zip(times, losses), 1)
        ]

    seeds = [rows([1, 2, 6], [8, None, 3]), rows([2, 3, 4, 9], [5, 4, 2, 0])]
    x, mean, deviation = curves.curve(seeds, "loss", "time")
    table = np.array([[7, 6, 5, 3], [5, 4, 2, 1.2]])
    np.testing.assert_allclose(
        [x, mean, deviation], [[2, 3, 4, 6], table.mean(0), table.std(0, ddof=1)]
    )
    assert curves.curve(seeds[:1], "loss", "bytes").tolist() == [[7, 21], [8, 3], [0, 0]]
    with pytest.raises(ValueError, match="Give its clients a speed"):
        learning.plot({"a": train(BASE, 1).metrics}, "unwritten.png", against="time")


def stored_rows(folder):
    with open(folder / "summary.csv") as file:
        return list(csv.DictReader(file))


HELD = np.eye(3, dtype=np.float32), np.float32([1, -1, 2])


def validated(out, seed, lr, note=None):
    return run(out, seed, lr, 3, validation=HELD)


def test_a_narrower_sweep_leaves_the_summary_as_it_was(tmp_path):
    options = {"target": ("validation_loss", 9.0), "progress": False}
    wide = {"lr": [1e-5, 0.1, 1 / 30], "note": [None, True, "a,b"]}
    learning.sweep(validated, wide, tmp_path, seeds=2, **options)
    before = stored_rows(tmp_path)
    assert [row["best"] for row in before].count("True") == 1
    for seeds in 2, 1:
        narrow = {"lr": [1 / 30], "note": [True, None]}
        rows = learning.sweep(validated, narrow, tmp_path, seeds=seeds, **options)
        assert stored_rows(tmp_path) == before
        assert [str(row["best"]) for row in rows] == [row["best"] for row in before]


def test_earlier_rows_stay_and_are_ranked_only_if_they_were_judged_alike(tmp_path):
    def otherwise(out, seed, rate):
        return run(out, seed, rate, 3, validation=(HELD[0], 0 * HELD[1]))

    learning.sweep(validated, {"lr": [0.01]}, tmp_path, progress=False)
    rows = learning.sweep(validated, {"lr": [0.1]}, tmp_path, progress=False)
    losses = [row["validation_loss_mean"] for row in rows]
    assert [row["best"] for row in rows] == [loss == min(losses) for loss in losses]
    rows = learning.sweep(otherwise, {"rate": [0.1]}, tmp_path, progress=False)
    assert [(row["rate"], row["lr"], row["best"]) for row in rows] == [
        (0.1, None, True),
        (None, 0.1, None),
        (None, 0.01, None),
    ]


def huber(delta):
    return lambda outputs, y: optax.huber_loss(outputs, y, delta=delta)


@functools.cache
def with_huber_loss(delta, lr):
    model = learning.from_jax(lambda w, x: x @ w, START, loss=huber(delta), metrics=["mae"])
    return learning.fed_avg(model, TYPE, "lr", rates={"lr": lr})


@pytest.mark.parametrize(
    ("varied", "monitor", "reason"),
    [
        ("delta", None, "not the same function"),
        ("delta", "mae", None),
        ("lr", None, None),
        ("label", "mae", "differ in their validation examples"),
        ("input", "mae", "differ in their validation examples"),
        ("weight", "mae", "differ in their validation examples"),
    ],
)
def test_settings_are_ranked_only_by_what_they_share(varied, monitor, reason, tmp_path):
    def one(out, seed, delta=0.2, lr=0.2, label=1.0, input=1.0, weight=1.0):
        held = {"x": input * HELD[0], "y": label * HELD[1], "example_weight": [1.0, 1.0, weight]}
        return train(with_huber_loss(delta, lr), 1, out=out, validation=held, monitor=monitor)

    with pytest.warns(UserWarning, match=reason) if reason else contextlib.nullcontext():
        rows = learning.sweep(one, {varied: [0.01, 0.2]}, tmp_path, progress=False)
    assert {row["best"] for row in rows} == ({None} if reason else {False, True})


def test_private_runs_have_their_own_noise_and_one_composed_epsilon(tmp_path, capsys):
    private = learning.dp_fed_avg(
        MODEL, TYPE, 0.0, noise_multiplier=2.0, clip_norm=1.0, clients_per_round=3
    )
    noises = []

    def one(out, seed, rounds):
        return train(private.varied(seed=seed), rounds, seed=seed, out=out, callbacks=[keep])

    def keep(state, row):
        noises.append(float(state.weights.params[0]))

    def spent(rounds):
        event = dp.PoissonSampledDpEvent(3 / 6, dp.GaussianDpEvent(2.0))
        return dp.rdp.RdpAccountant().compose(event, rounds).get_epsilon(1e-5)

    learning.sweep(one, {"rounds": [1, 2]}, tmp_path, seeds=2, progress=False)
    rows = learning.sweep(one, {"rounds": [3]}, tmp_path)
    assert len(set(noises)) == len(noises) == 9
    assert [row["composed_epsilon"] for row in rows] == pytest.approx([spent(9)] * 3)
    assert rows[0]["epsilon_mean"] == pytest.approx(spent(3))
    assert json.loads((tmp_path / "privacy.json").read_text())["epsilon"] == pytest.approx(spent(9))
    assert f"Epsilon {spent(9):.3g}" in capsys.readouterr().out

    rows = learning.sweep(run, {"lr": [0.1]}, tmp_path, progress=False)
    assert rows[0]["composed_epsilon"] == np.inf


@pytest.mark.parametrize("name", ["summary.csv", "curves.png"])
def test_a_file_that_no_sweep_wrote_is_spared(name, tmp_path):
    (tmp_path / name).write_text("age,label\n1,2\n")
    with pytest.raises(ValueError, match="would overwrite"):
        learning.sweep(run, {"lr": [0.1]}, tmp_path, progress=False)
    assert [path.name for path in tmp_path.iterdir()] == [name]
