"""Attackers, against plain NumPy; and what a client of one's own can see and report."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import tff_jax as tff
from helpers import assert_same, gpu_path
from learning_helpers import CLIENTS, DATA, MODEL, SIZES, START, TYPE, numpy_sgd, run, train
from tff_jax import aggregators, data, learning

PRESENT = [client for client in range(6) if SIZES[client]]
# With ids that are no positions.
NAMED = data.from_clients((f"site {9 - client}", own) for client, own in enumerate(CLIENTS))


def numpy_rounds(
    forged, attackers, combine=lambda updates: np.average(updates, 0, DATA.sizes[PRESENT])
):
    """`forged(w, client, honest updates)` is what an attacker sends."""
    w = START
    for _ in range(3):
        own = {client: w - numpy_sgd(w, client, 0.1) for client in PRESENT}
        honest = np.array([x for client, x in own.items() if client not in attackers])
        w = w - combine([forged(w, c, honest) if c in attackers else x for c, x in own.items()])
    return w


def test_scaled_updates_meet_the_aggregator():
    attack = learning.scale_updates(1 / 3, -7, population=6)
    median = aggregators.median(capacity=6)
    first = learning.fed_avg(MODEL, TYPE, 0.1, attack=attack, aggregator=median)
    chosen = [first.varied(seed=seed) for seed in range(4)]
    assert len({each.attackers for each in chosen}) > 1
    for each in chosen:
        wanted = numpy_rounds(
            lambda w, client, _: -7 * (w - numpy_sgd(w, client, 0.1)),
            each.attackers,
            lambda updates: np.median(updates, 0),
        )
        result = train(each, 3, NAMED)
        np.testing.assert_allclose(result.weights, wanted, 1e-4)
        assert len(each.attackers) == 2
        assert result.metrics[0]["attackers"] == len({*each.attackers} & {*PRESENT})


@pytest.mark.parametrize("z", [None, 1.5])
def test_a_little_is_enough(z, tmp_path):
    attack = learning.little_is_enough(1 / 3, z, population=6)
    built = learning.fed_avg(MODEL, TYPE, 0.1, attack=attack, seed=0)
    assert {*built.attackers} < {*PRESENT}
    distance = z or stats.norm.ppf((5 - 2 - 1) / (5 - 2))  # Two of five need one more.
    wanted = numpy_rounds(lambda w, _, xs: xs.mean(0) - distance * xs.std(0), built.attackers)
    with gpu_path() if z else tff.create_local_execution_context():
        np.testing.assert_allclose(train(built, 3).weights, wanted, 1e-3)
    if not z:
        tff.save(built.next, tmp_path / "next")
        history, _ = run(built, [range(6)] * 3, next=tff.load(tmp_path / "next"))
        np.testing.assert_allclose(history[-1][0]["weights"]["params"], wanted, 1e-3)


def test_flipped_labels_are_training_on_other_data():
    rng = np.random.default_rng(0)
    clients = [(rng.normal(size=(6, 2)), [0, 1, 2, 3, 3, -100]) for _ in range(4)]
    model = learning.from_jax(lambda w, x: x @ w, np.zeros((2, 4)))
    given = data.from_clients(enumerate(clients))
    attack = learning.flip_labels(0.5, population=4, classes=4)
    attacked = learning.fed_avg(model, given.batch_type(4), 0.5, attack=attack)
    for client in attacked.attackers:
        clients[client] = clients[client][0], [3, 2, 1, 0, 0, -100]
    plain = learning.fed_avg(model, given.batch_type(4), 0.5)
    wanted = train(plain, 3, data.from_clients(enumerate(clients))).weights
    assert_same(train(attacked, 3, given).weights, wanted)


def test_an_attack_of_ones_own_that_sends_nan_is_left_out():
    attack = learning.Attack(1 / 3, 6, update=lambda inputs, own: own * jnp.nan)
    built = learning.fed_avg(MODEL, TYPE, 0.1, attack=attack, seed=0)
    with pytest.warns(UserWarning, match="2 clients were left out"):
        result = train(built, 1)
    honest = [client for client in PRESENT if client not in built.attackers]
    ends = [numpy_sgd(START, client, 0.1) for client in honest]
    np.testing.assert_allclose(result.weights, np.average(ends, 0, DATA.sizes[honest]), 1e-4)
    with pytest.raises(ValueError, match="attack has 6 clients, and the data 2"):
        train(built, 1, DATA.select([0, 1]))
    with pytest.raises(ValueError, match="is no attacker"):
        learning.scale_updates(0.05, population=6)


def test_a_client_sees_its_position_and_reports_metrics():
    def build(name):
        def measure(inputs, carry, params):
            tag = jnp.array([10, 20, 30, 40, 50, 60])[inputs.position]
            return {name: tag, "moved": abs(params - inputs.params)}

        return learning.fed_avg(MODEL, TYPE, 0.1, client_metrics=measure)

    built = build("tag")
    (row,) = train(built, 1, NAMED, sampler=lambda _: [5, 4, 1]).metrics
    assert row["tag"] == 40  # The empty one doesn't count.
    moved = [abs(numpy_sgd(START, client, 0.1) - START) for client in (5, 1)]
    np.testing.assert_allclose(row["moved"], np.mean(moved, 0), 1e-4)
    assert jax.device_get(run(built, [[0, 2]], NAMED)[0][0][1]["tag"]) == 20
    with pytest.raises(ValueError, match="'loss' already"):
        build("loss")
