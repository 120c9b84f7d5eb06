"""Bytes, simulated time, deadlines, availability and clients' own epochs."""

import numpy as np
import pytest
from scipy import stats

from learning_helpers import DATA, SHARES_ALGORITHMS, SIZES, START, algorithm, numpy_sgd, train
from tff_jax import data, learning
from tff_jax.learning.algorithms.algorithm import traced_round_of
from tff_jax.learning.training.scheduling import world
from tff_jax.learning.training.scheduling.schedule import Schedule

pytestmark = SHARES_ALGORITHMS

MANY = data.from_arrays({"x": np.zeros(4000)}, [f"phone {n}" for n in range(4000)])


@pytest.mark.parametrize(
    ("name", "down", "up"),
    [
        ("fed_avg", 12, 12),  # Three numbers of four bytes.
        ("scaffold", 24, 24),  # And a variate.
        ("mime_lite", 36, 24),  # The momentum and the whole gradient go down, and its own goes up.
        ("compressed", 12, 18),  # Two positions of four bytes, two levels of one, and the two ends.
        ("k_means", 24, 32),
    ],
)
def test_the_bytes_of_a_round(name, down, up):
    (row,) = train(algorithm(name), 1, sampler=lambda _: [0, 2, 3]).metrics
    assert (row["bytes_down"], row["bytes_up"]) == (3 * down, 3 * up)
    assert "time" not in row


def test_a_private_runs_bytes_and_time_dont_tell_who_took_part():
    rows = train(algorithm("dp_fed_avg"), 6, world=learning.World(2, deadline=10)).metrics
    assert {(row["bytes_up"], row.get("late")) for row in rows} == {(36, None)}
    assert [row["time"] for row in rows] == [10, 20, 30, 40, 50, 60]


def test_a_round_lasts_as_its_slowest_client_or_until_the_deadline():
    speeds, epochs = [3, 1, 2, 1, 1, 4], {0: 2, 1: 5, 2: 1, 3: 1, 4: 1, 5: 3}
    cohorts, given = [[0, 1, 3], [2, 5], [3]], learning.World(speeds, 48, None, epochs, 10)
    result = train(algorithm("fed_avg"), 3, sampler=cohorts.__getitem__, world=given)
    w = START
    for on_time in [0, 1], [2, 5]:  # Client 3 would take 14.5 seconds.
        ends = [numpy_sgd(w, client, 0.1, epochs[client]) for client in on_time]
        w = np.average(ends, 0, [SIZES[client] for client in on_time])
    np.testing.assert_allclose(result.weights, w, 1e-4)
    names = "time late clients bytes_down bytes_up".split()
    assert [[row[name] for name in names] for row in result.metrics] == [
        [10, 1, 2, 36, 24],
        [10 + 3 * 6 / 4 + 24 / 48, 0, 2, 24, 24],
        [25, 1, 0, 12, 0],
    ]


def test_steps_take_the_time_of_the_examples_in_them():
    given = {"sampler": lambda _: [0], "steps": 5, "world": learning.World(2)}
    assert train(algorithm("fed_avg"), 1, **given).metrics[0]["time"] == (4 + 4 + 1 + 4 + 4) / 2


@pytest.mark.parametrize("name", ["fed_avg", "dp_fed_avg"])
def test_only_those_online_take_part_and_others_stand_in_unless_it_is_private(name):
    devices = world.devices(learning.World(availability=[1, 1, 1, 0.5, 0, 0]), DATA, 0)
    schedule = Schedule(
        data=DATA,
        sampler=data.UniformSampler(6, 2),
        batch_size=4,
        devices=devices,
        traced_round=traced_round_of(algorithm(name)),
    )
    counts = np.bincount(np.concatenate([schedule.plan(n).clients for n in range(3000)]), None, 6)
    wanted = [7 / 12] * 3 + [1 / 4] if name == "fed_avg" else [1 / 3] * 3 + [1 / 6]
    np.testing.assert_allclose(counts / 3000, [*wanted, 0, 0], atol=0.03)


def test_the_distributions_are_those_named_and_a_client_keeps_its_draw():
    given = learning.World("lognormal:50,0.7", "uniform:2,6", "choice:0,1,1", "uniform:1,3")
    speed, bandwidth, availability, epochs, _ = world.devices(given, MANY, 1)
    assert stats.kstest(speed, stats.lognorm(0.7, scale=50).cdf).pvalue > 0.01
    assert stats.kstest(bandwidth, stats.uniform(2, 4).cdf).pvalue > 0.01
    assert availability.mean() == pytest.approx(2 / 3, abs=0.03)
    np.testing.assert_allclose(np.bincount(epochs) / 4000, [0, 1 / 3, 1 / 3, 1 / 3], atol=0.03)
    assert np.abs(np.corrcoef([speed, bandwidth, availability, epochs]) - np.eye(4)).max() < 0.06
    assert world.devices(given, MANY.select(["phone 7"]), 1).speed == speed[7]
    assert world.devices(given, MANY, 2).speed[7] != speed[7]


def test_another_world_is_another_run(tmp_path):
    train(algorithm("fed_avg"), 1, out=tmp_path, config={"world": "mine"})
    with pytest.raises(ValueError, match="world was 'mine'"):
        train(algorithm("fed_avg"), 2, out=tmp_path, world=learning.World(3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"speed": "normal:1,2"}, "must be a number, uniform:LOW,HIGH"),
        ({"speed": [1, 2]}, "one for each of the 6 clients"),
        ({"speed": {0: 1}}, "no speed for the client 1"),
        ({"bandwidth": [1, 1, np.nan, 1, 1, 1]}, "above 0, and that of 2 is nan"),
        ({"availability": 80}, "from 0 to 1"),
        ({"availability": 0}, "only 0 can take part"),
        ({"epochs": 1.5}, "must be whole"),
        ({"deadline": 5}, "needs a speed or a bandwidth"),
        ({"speed": 1, "deadline": 0.5}, "The fastest takes 1 s"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        train(algorithm("fed_avg"), 1, world=learning.World(**given))
