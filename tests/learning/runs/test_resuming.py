"""What a folder remembers of its run, so that a rerun neither mixes runs nor loses anything."""

import csv
import json
import shutil

import dp_accounting as dp
import numpy as np
import optax
import pytest

from helpers import assert_same
from learning_helpers import (
    DATA,
    MODEL,
    SHARES_ALGORITHMS,
    START,
    TYPE,
    algorithm,
    secretly_noised,
    without_plots,
)
from tff_jax import aggregators, data, learning

pytestmark = SHARES_ALGORITHMS


@pytest.fixture(autouse=True)
def no_plots():
    with without_plots():
        yield


def train(built="fed_avg", rounds=4, **options):
    built = algorithm(built) if isinstance(built, str) else built
    return learning.train(built, DATA, rounds, progress=False, **options)


def logged(folder, name="metrics.csv"):
    return list(csv.DictReader((folder / name).read_text().splitlines()))


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def upgrade(config):
    config["program"] = {"digest": "other", "versions": {"jax": "0.0.1"}}


@pytest.mark.slow
def test_the_settings_are_recorded_and_others_are_refused_even_after_an_upgrade(tmp_path):
    def make(rate=0.03125, momentum=0.5, mu=0.5, norm=3.0, name="fed_prox"):
        options = {"aggregator": aggregators.zeroing(9.0, aggregators.clipping(norm))}
        options |= {"mu": mu} if name == "fed_prox" else {}
        return getattr(learning, name)(MODEL, TYPE, optax.sgd(rate, momentum), **options)

    original = make()

    def starting_at(weights):
        model = learning.from_jax(lambda w, x: x @ w, weights, loss=optax.l2_loss)
        return original.varied(weights_of=model)

    train(original, 1, out=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["algorithm"]["name"] == "fed_prox"
    assert config["algorithm"]["client_optimizer"]["relative"][:2] == [0.03125, 0.03125]
    inner = {"name": "clipping", "norm": 3.0, "inner": None}
    assert config["aggregator"] == {"name": "zeroing", "norm": 9.0, "inner": inner}
    edit_config(tmp_path, upgrade)
    for other, message in [
        (make(rate=0.03), "client_optimizer was"),
        (make(momentum=0.6), "client_optimizer was"),
        (make(mu=1), "mu was 0.5"),
        (make(norm=2.0), "inner's norm was 3.0"),
        (make(name="fed_avg"), "name was 'fed_prox'"),
        (starting_at(START[::-1]), "initial_weights was"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(other, out=tmp_path)
    assert len(train(starting_at(START * (1 + 2e-7)), out=tmp_path).metrics) == 4


@pytest.mark.slow
@pytest.mark.parametrize("accountant", ["rdp", "pld"])
def test_epsilon_is_composed_from_what_each_round_spent(accountant, tmp_path):
    def forget(config):
        upgrade(config)
        config["aggregator"] = {}
        del config["settings"]["noise_multiplier"]

    expected = dp.rdp.RdpAccountant() if accountant == "rdp" else dp.pld.PLDAccountant()
    for noise, done, rounds in (0.8, 0, 3), (20.0, 3, 2):
        built = secretly_noised(noise)
        rows = train(built, done + rounds, out=tmp_path, accountant=accountant).metrics
        expected.compose(dp.PoissonSampledDpEvent(0.5, dp.GaussianDpEvent(noise)), rounds)
        assert rows[-1]["epsilon"] == pytest.approx(expected.get_epsilon(1e-5), 1e-3)
        edit_config(tmp_path, forget)


def test_another_runs_checkpoint_is_refused_and_kept(tmp_path):
    train(rounds=2, out=tmp_path / "mine")
    train(rounds=3, out=tmp_path / "other", seed=1)
    stray = shutil.copy(
        tmp_path / "other/checkpoints/00000003.safetensors", tmp_path / "mine/checkpoints"
    )
    with pytest.raises(ValueError, match=r"00000003\.safetensors is of another run"):
        train(out=tmp_path / "mine")
    shutil.move(stray, tmp_path)
    assert train(out=tmp_path / "mine").metrics == train().metrics


def test_metrics_outlive_their_checkpoints(tmp_path):
    train(out=tmp_path, callbacks=[lambda _, row: {"mine": 1.5}])
    before = logged(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match=r"has done 4 rounds already.*Its checkpoint is gone"):
        train(rounds=2, out=tmp_path)
    assert logged(tmp_path) == before
    train(out=tmp_path)
    assert logged(tmp_path, "metrics.earlier-1.csv") == before
    shutil.rmtree(tmp_path / "checkpoints")
    train(out=tmp_path)  # Now it measures just the same again.
    assert len(list(tmp_path.glob("metrics.*"))) == 2


def test_a_damaged_history_is_recovered_from_the_metrics(tmp_path):
    train(rounds=3, out=tmp_path / "run")
    (tmp_path / "run/history.jsonl").write_text("{")
    with pytest.warns(UserWarning, match="3 of the 3 finished rounds were recovered"):
        train(out=tmp_path / "run")
    for name in "run", "unbroken":
        train(rounds=5, out=tmp_path / name)
    assert logged(tmp_path / "run") == logged(tmp_path / "unbroken")


def test_a_checkpoint_does_not_grow_with_the_rounds(tmp_path):
    sizes = []
    for rounds in 10, 99:
        train(rounds=rounds, out=tmp_path)
        sizes.append((tmp_path / f"checkpoints/{rounds:08}.safetensors").stat().st_size)
    assert sizes[1] - sizes[0] <= 2  # The digits of a length.


def test_a_run_stays_ended_until_that_callback_is_left_out(tmp_path):
    stop = [lambda state, row: row["round"] == 2]
    for rounds in 4, 4, 9:
        assert len(train(rounds=rounds, out=tmp_path, callbacks=stop).metrics) == 2
    assert train(out=tmp_path, callbacks=[lambda state, row: None]).metrics == train().metrics


def test_callbacks_add_metrics_that_are_kept_and_change_a_state_that_is_too(tmp_path):
    def first(state, row):
        state.weights.params[:] /= 2
        row["train_loss"] = "mine"
        return {"norm": np.linalg.norm(state.weights.params)} if row["round"] > 1 else None

    def second(state, row):
        row["=note"] = "=big" if row.get("norm", 0) > 0 else "007"

    options = {"callbacks": [first, second], "checkpoint_every": 1}
    train(rounds=2, out=tmp_path, **options)
    resumed, whole = train(out=tmp_path, **options), train(callbacks=[first, second])
    assert resumed.metrics == whole.metrics
    assert whole.metrics[-1]["norm"] == np.linalg.norm(whole.weights)
    assert [row["'=note"] for row in logged(tmp_path)] == ["007", *["'=big"] * 3]
    assert all(float(row["train_loss"]) > 0 for row in logged(tmp_path))


@pytest.mark.parametrize("limit", ["0", "30", "1G"], ids=["none", "two clients", "all"])
def test_memories_spill_past_the_limit_and_resume(limit, tmp_path, monkeypatch):
    expected = train("scaffold", 6, clients_per_round=3)
    monkeypatch.setenv("TFF_JAX_DATA_MEMORY", limit)
    for rounds in 3, 6:
        result = train("scaffold", rounds, clients_per_round=3, out=tmp_path)
    assert isinstance(result.memories, dict) == (limit == "1G")
    got = result.state, dict(result.memories)
    assert_same(got, (expected.state, expected.memories), rtol=0, atol=0)
    assert 99 not in result.memories


def test_a_schedule_needs_only_its_own_rounds(tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_JAX_DATA_MEMORY", "0")
    clients, cohorts = data.from_clients({id: DATA[id] for id in DATA}), [[0], [1, 2]]

    def run(rounds):
        options = {"sampler": cohorts.__getitem__, "out": tmp_path, "progress": False}
        return learning.train(algorithm("fed_avg"), clients, rounds, **options).metrics

    assert [row["clients"] for row in run(2)] == [1, 2]
    with pytest.raises(IndexError, match="sampler has no cohort for round 2"):
        run(3)
    cohorts.append([3])
    assert len(run(3)) == 3


async def test_released_values_stay_as_they_were_when_a_program_resumes(tmp_path):
    for key in 1, 2:
        values = {"site": "007", "sign": "-5", "loss": -0.5, "big": "1e3", "sum": "=1+1"}
        await learning.ReleaseManager(tmp_path / "out.csv").release(values, key)
    first, second = logged(tmp_path, "out.csv")
    assert first | {"round": "2"} == second
    assert list(first.values()) == ["1", "007", "'-5", "-0.5", "1e3", "'=1+1"]
