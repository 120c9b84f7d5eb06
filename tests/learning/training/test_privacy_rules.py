"""The rules that keep a private run private hold from Python too."""

import functools
import json

import numpy as np
import optax
import pytest

import learning_helpers as small
from helpers import DATA
from tff_jax import aggregators, data, learning

TASK = data.load(DATA / "runs" / "table.csv")
RAW = data.load(DATA / "runs" / "table.csv", standardize=False)


@functools.cache
def private(noise=1.0):
    model, batch = learning.builtin_model("linear", TASK), TASK.train.batch_type(10)
    options = {"noise_multiplier": noise, "clip_norm": 1.0, "clients_per_round": 2}
    return learning.dp_fed_avg(model, batch, 0.1, **options)


@pytest.mark.slow
def test_data_that_was_standardized_by_its_own_statistics_gets_a_warning():
    algorithm = private()
    for clients in TASK.train, data.partition_iid(TASK.train, 5), TASK.train.map(dict):
        with pytest.warns(UserWarning, match="standardize=False") as caught:
            learning.train(algorithm, clients, 1, progress=False)
        assert caught[0].filename == __file__
    assert learning.train(algorithm, RAW.train, 1, progress=False).metrics[0]["epsilon"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": 1, "categories": {"kind": "a b".split()}}, "leave version=1 out"),
        ({}, "values in 'kind', one of which only one client has"),
        ({"categories": {"kind": "a b".split()}}, "independent=True"),
    ],
)
def test_whatever_ties_a_clients_data_to_others_gets_a_warning(options, message, tmp_path):
    rows = [f"{i % 4},{'b' if i == 5 else 'a'},{i % 7},{i // 4 % 2}" for i in range(40)]
    (tmp_path / "t.csv").write_text("\n".join(["client,kind,size,label", *rows]))
    clients = data.load(tmp_path / "t.csv", standardize=False, **options).train
    clients = clients.split_clients(0.25, independent="independent" not in message)[0]
    clients = clients.map(lambda own: own | {"x": own["x"][:, 1:]})
    with pytest.warns(UserWarning, match=f"Epsilon does not cover.*{message}") as caught:
        learning.train(private(), clients, 1, progress=False)
    assert len(caught) == 1


@pytest.mark.slow
def test_other_noise_is_refused_on_resuming_even_after_an_upgrade(tmp_path):
    learning.train(private(0.5), RAW.train, 1, out=tmp_path, progress=False)
    config = json.loads((tmp_path / "config.json").read_text())
    config["program"]["versions"]["jax"] = "0.1"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"noise_multiplier was 0\.5 and is now 5"):
        learning.train(private(5.0), RAW.train, 2, out=tmp_path, progress=False)


def test_a_tree_restarts_when_its_sampler_comes_round():
    sampler = data.CyclicSampler(12, 3)
    tree = aggregators.private_mean(sampler, noise_multiplier=2.0, tree=True)
    by_hand = aggregators.tree_aggregation(2.0, 1.0, 3, restart_every=4)
    assert tree.privacy == by_hand.privacy


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        (lambda round: [0], {"noise_multiplier": 1.0}, "no privacy accounting"),
        (data.WeightedSampler([1, 2], 1), {"epsilon": 1.0}, "no privacy accounting"),
        (data.PoissonSampler(9, 3), {}, "either noise_multiplier"),
        (data.PoissonSampler(9, 3), {"epsilon": 1.0}, "rounds must be"),
    ],
)
def test_a_private_mean_that_could_not_be_accounted_is_refused(sampler, options, message):
    with pytest.raises(ValueError, match=message):
        aggregators.private_mean(sampler, **options)


def test_private_k_means_does_not_start_from_clients_examples():
    options = {"drawn_from": RAW.train, "aggregator": aggregators.gaussian(1.0, 1.0, 2)}
    with pytest.raises(ValueError, match="no private aggregator"):
        learning.k_means(2, RAW.train.batch_type(10), **options)


def test_each_clients_results_do_not_depend_on_the_layers_that_it_keeps(tmp_path):
    weights = {"shared": np.zeros(3, np.float32), "own": np.ones(3, np.float32)}

    def predict(w, x):
        return x @ (w["shared"] + w["own"])

    model = learning.from_jax(predict, weights, loss=optax.l2_loss, local=lambda at: "own" in at)
    options = {"noise_multiplier": 0.5, "clip_norm": 1.0, "clients_per_round": 3}
    algorithm = learning.dp_fed_avg(model, small.TYPE, 0.1, **options)
    with pytest.warns(UserWarning, match="each client's results"):
        result = small.train(algorithm, 4, test=small.DATA, per_client=True, out=tmp_path)
    table = np.genfromtxt(tmp_path / "clients.csv", delimiter=",", names=True)
    first = result.weights | {"own": weights["own"]}
    wanted = [optax.l2_loss(predict(first, x), y).mean() for x, y in small.CLIENTS]
    np.testing.assert_allclose(table["test_loss"], wanted, 1e-4)
