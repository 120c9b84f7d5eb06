"""Ditto, against plain NumPy."""

import numpy as np
import pytest

from learning_helpers import (
    CLIENTS,
    DATA,
    MODEL,
    SIZES,
    START,
    TYPE,
    linear,
    numpy_sgd,
    train,
    without_plots,
)
from tff_jax import data, learning
from tff_jax.data import _partitions

COHORTS = [[0, 1, 3], [1, 2, 4], [0, 3], [3, 2]]  # Client 5 never takes part.


def losses(w, client):
    x, y = CLIENTS[client]
    return (x @ w - y) ** 2 / 2


def test_it_is_the_papers_algorithm_and_each_client_is_tested_on_its_own_model(tmp_path):
    w = START
    own = {}
    for cohort in COHORTS:
        for client in cohort:
            own[client] = numpy_sgd(own.get(client, START), client, 0.2, 2, mu=0.6, anchor=w)
        ends = [numpy_sgd(w, client, 0.1, 2) for client in cohort]
        w = np.average(ends, 0, [SIZES[client] for client in cohort])

    ditto = learning.ditto(MODEL, TYPE, 0.1, mu=0.6, personal_optimizer=0.2)
    options = {"sampler": COHORTS.__getitem__, "epochs": 2, "test": DATA, "out": tmp_path}
    with without_plots():
        for rounds in 2, 4:
            result = train(ditto, rounds, per_client=True, **options)
    np.testing.assert_allclose(result.weights, w, 1e-4)
    for client in range(4):
        ours = MODEL.weights(result.state, result.memories[client])
        np.testing.assert_allclose(ours, own[client], 1e-4)

    personal = [losses(own.get(client, w), client) for client in range(6)]
    shared = np.concatenate([losses(w, client) for client in range(6)])
    last = result.metrics[-1]
    assert last["test_loss"] == pytest.approx(shared.mean(), 1e-4)
    assert last["test_personal_loss"] == pytest.approx(np.concatenate(personal).mean(), 1e-4)
    assert last["bytes_up"] == last["bytes_down"] == 2 * START.nbytes
    table = np.genfromtxt(tmp_path / "clients.csv", delimiter=",", names=True)
    assert table["examples"].tolist() == SIZES
    wanted = [each.mean() if len(each) else np.nan for each in personal]
    np.testing.assert_allclose(table["test_personal_loss"], wanted, 1e-4)


def test_a_central_test_set_is_dealt_out_by_each_clients_labels():
    task = data.load("digits")
    clients = data.partition_shards(task.train, 5)
    dealt = _partitions.like(task.test, clients, 0)
    assert dealt.sizes.sum() == 359
    for client in clients:
        have, got = (np.bincount(each[client]["y"], minlength=10) for each in (clients, dealt))
        assert not got[have == 0].any()
        assert np.abs(have / have.sum() - got / got.sum()).max() < 0.2


def test_local_layers_are_refused():
    with pytest.raises(ValueError, match="no local layers"):
        learning.ditto(linear(local=lambda _: True), TYPE, 0.1, mu=1)
