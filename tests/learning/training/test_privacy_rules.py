"""The rules that keep a private run private hold from Python too."""

import functools
import json

import numpy as np
import optax
import pytest

import learning_helpers as small
from helpers import DATA
from tff_jax import aggregators, data, learning

LABELS = {"label": ["no", "yes"]}
TASK = data.load(DATA / "runs" / "table.csv", categories=LABELS)
RAW = data.load(DATA / "runs" / "table.csv", categories=LABELS, standardize=False)


@pytest.fixture(autouse=True)
def no_plots():
    with small.without_plots():
        yield


@functools.cache
def private(noise=1.0):
    model, batch = learning.builtin_model("linear", TASK), TASK.train.batch_type(10)
    options = {"noise_multiplier": noise, "clip_norm": 1.0, "clients_per_round": 2}
    return learning.dp_fed_avg(model, batch, 0.1, **options)


def train(clients, algorithm=None, **options):
    return learning.train(algorithm or private(), clients, 1, progress=False, **options).metrics[0]


def test_data_that_was_standardized_by_its_own_statistics_is_refused_unless_those_are_public():
    for clients in TASK.train, TASK.train.select(TASK.train.ids[:2]), TASK.train.map(dict):
        with pytest.raises(ValueError, match=r"--no-standardize or standardize=False"):
            train(clients)
    assert train(RAW.train)["epsilon"] == train(TASK.train, public_encoding=True)["epsilon"] > 0


KINDS = {"kind": ["a", "b"], "label": [0, 1]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": {"label": [0, 1]}}, "--categories 'kind=A,B'"),
        ({}, "of 'kind', 'label', .* --categories 'kind=A,B' --categories 'label=A,B' or"),
        ({"categories": KINDS}, "independent=True"),
    ],
)
def test_whatever_ties_a_clients_data_to_others_is_refused(options, message, tmp_path):
    rows = [f"{i % 4},{'b' if i % 5 else 'a'},{i % 7},{i // 4 % 2}" for i in range(40)]
    (tmp_path / "t.csv").write_text("\n".join(["client,kind,size,label", *rows]))
    clients = data.load(tmp_path / "t.csv", standardize=False, **options).train
    clients = clients.split_clients(0.25, independent="independent" not in message)[0]
    clients = clients.map(lambda own: own | {"x": own["x"][:, 1:]})
    with pytest.raises(ValueError, match=f"Epsilon would not cover.*{message}"):
        train(clients, public_encoding="--categories" not in message)


@pytest.mark.filterwarnings("ignore:The run in")
def test_a_split_of_the_first_release_is_refused_in_a_new_run():
    options = {"categories": LABELS, "standardize": False, "like": DATA / "runs" / "v1-python"}
    task = data.load(DATA / "runs" / "table.csv", **options)
    with pytest.raises(ValueError, match=r"would not cover a split.*load the data without like="):
        train(task.train, public_encoding=True)


def test_a_partition_may_not_split_a_client_or_a_person():
    with pytest.raises(ValueError, match=r"the data's own clients.*Leave out --partition"):
        train(data.partition_iid(RAW.train, 4))
    rows = np.arange(12)
    visits = {"ward": rows % 2, "patient": rows // 3, "a": rows, "b": rows, "label": rows % 2}
    public = {"standardize": False, "categories": {"label": [0, 1]}, "test_fraction": 0}
    by_ward = data.load(visits, client_column="ward", person_column="patient", **public)
    with pytest.raises(ValueError, match=r"one 'patient' are at several clients.*client_column="):
        train(by_ward.train)
    by_patient = data.load(visits, client_column="patient", ignore_columns=["ward"], **public)
    assert train(by_patient.train)["epsilon"] > 0


def test_it_measures_exactly_only_those_whom_it_does_not_train_on():
    first, second, third = RAW.train.ids
    central = data.from_arrays(RAW.train[first])
    dealt = data.partition_iid(central, 3)
    for clients, held in (RAW.train, RAW.test), (dealt, central), (dealt, dealt.select([1])):
        for name in "test", "validation":
            with pytest.raises(ValueError, match=f"the {name} metrics.*independent=True"):
                train(clients, **{name: held})
    others = data.partition_iid(data.from_arrays(RAW.test[first]), 2)
    assert train(dealt, test=others)["test_loss"] > 0
    assert train(RAW.train.select([first, second]), test=RAW.test.select([third]))["test_loss"] > 0


def test_exact_metrics_that_were_asked_for_may_not_choose_the_weights():
    private = aggregators.gaussian(1.0, 1.0, 3)
    exact = learning.fed_avg(
        small.MODEL, small.TYPE, 0.1, aggregator=private, unnoised_metrics=True
    )
    assert train(small.DATA, exact, validation=small.DATA)["validation_loss"] > 0
    for choice in {"keep_best": True}, {"patience": 2}:
        with pytest.raises(ValueError, match="the validation metrics"):
            train(small.DATA, exact, validation=small.DATA, **choice)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world": learning.World(speed=1)}, "the simulated time.*--deadline"),
        ({"world": learning.World(speed=1, deadline=5)}, "meet the deadline.*--steps"),
        ({"test": small.CLIENTS[0], "per_client": True}, "each client's results"),
    ],
)
def test_what_would_show_the_clients_sizes_or_labels_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(small.DATA, small.algorithm("dp_fed_avg"), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_rate_from_the_data_is_refused_however_it_is_wrapped():
    model, batch = learning.builtin_model("linear", RAW), RAW.train.batch_type(10)
    suggested, _ = learning.suggest_optimizer(model, RAW.train, 10)
    parts = learning.optimizer_client(lambda round: suggested(round)), learning.optimizer_server()
    algorithm = learning.build(model, batch, *parts, aggregator=aggregators.gaussian(1.0, 1.0, 2))
    with pytest.raises(ValueError, match=r"suggest_optimizer.*client_optimizer="):
        train(RAW.train, algorithm)


def test_attackers_who_see_the_honest_updates_are_refused():
    attack = learning.little_is_enough(0.2, population=6)
    private = aggregators.gaussian(1.0, 1.0, 3)
    algorithm = learning.fed_avg(small.MODEL, small.TYPE, 0.1, aggregator=private, attack=attack)
    with pytest.raises(ValueError, match="sees the honest updates"):
        train(small.DATA, algorithm)


@pytest.mark.slow
def test_other_noise_is_refused_on_resuming_even_after_an_upgrade(tmp_path):
    learning.train(private(), RAW.train, 1, out=tmp_path, progress=False)
    config = json.loads((tmp_path / "config.json").read_text())
    config["program"]["versions"]["jax"] = "0.1"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"noise_multiplier was 1\.0 and is now 5"):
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
    algorithm = learning.dp_fed_avg(model, small.TYPE, 0.1, unnoised_metrics=True, **options)
    result = small.train(algorithm, 4, test=small.DATA, per_client=True, out=tmp_path)
    table = np.genfromtxt(tmp_path / "clients.csv", delimiter=",", names=True)
    first = result.weights | {"own": weights["own"]}
    wanted = [optax.l2_loss(predict(first, x), y).mean() for x, y in small.CLIENTS]
    np.testing.assert_allclose(table["test_loss"], wanted, 1e-4)
