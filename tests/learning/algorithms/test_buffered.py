"""FedBuff, against a simulation in plain NumPy."""

import functools
import itertools

import numpy as np
import pytest

from helpers import assert_same
from learning_helpers import (
    DATA,
    MODEL,
    SIZES,
    START,
    TYPE,
    algorithm,
    numpy_sgd,
    run,
    train,
    without_plots,
)
from tff_jax import aggregators, data, learning

pytestmark = pytest.mark.xdist_group("named algorithms")

FULL = DATA.select([0, 1, 2, 3, 5])
SPEEDS = np.array([3.1, 0.13, 2.3, 17.0, 1.0, 0.71])


@functools.cache
def fed_buff():
    return learning.fed_buff(MODEL, TYPE, 0.1, 0.8, buffer=2)


def numpy_fed_buff(sampler, speeds, rounds, deadline=np.inf):
    """Each client computes its update as it begins. Gives the weights and each step's facts."""
    offers = itertools.chain.from_iterable(map(sampler, itertools.count()))
    w = START.astype(float)
    now = 0
    late = 0
    working = {}  # For each client: when it ends, the step at which it began, and its update.
    buffer = {}  # For each client: its staleness and its update.
    facts = []
    while len(facts) < rounds:
        while len(working) < sampler.clients_per_round:
            client = next(c for c in offers if c not in working and c not in buffer)
            seconds = SIZES[client] / speeds[client]
            update = w - numpy_sgd(w, client, 0.1) if seconds <= deadline else None
            working[client] = now + min(seconds, deadline), len(facts), update
        client = min(working, key=lambda c: working[c][0])
        now, began, update = working.pop(client)
        if update is None:
            late += 1
            continue
        buffer[client] = len(facts) - began, update
        if len(buffer) == 2:
            total = sum(SIZES[c] * update / np.sqrt(1 + age) for c, (age, update) in buffer.items())
            w = w - 0.8 * total / sum(SIZES[c] for c in buffer)
            facts.append([now, np.mean([age for c, (age, _) in buffer.items() if SIZES[c]]), late])
            buffer = {}
            late = 0
    return w, facts


@pytest.mark.seeds(4)
def test_it_is_the_papers_algorithm(seed):
    sampler = data.UniformSampler(6, 3, seed=seed)
    rng = np.random.default_rng(seed)
    speeds = SPEEDS * rng.uniform(0.9, 1.1, 6)
    deadline = 7.0 if seed % 2 else None  # Two clients miss it.
    world = learning.World(speeds, deadline=deadline)
    result = train(fed_buff(), 12, sampler=sampler, world=world)
    weights, facts = numpy_fed_buff(sampler, speeds, 12, deadline or np.inf)
    np.testing.assert_allclose(result.weights, weights, 1e-4, 1e-5)
    ours = [[row["time"], row["staleness"], row.get("late", 0)] for row in result.metrics]
    np.testing.assert_allclose(ours, facts)
    assert np.max(facts, axis=0)[1] >= 1


@pytest.mark.parametrize("world", [None, learning.World(speed=2 * FULL.sizes)])
def test_with_a_full_buffer_and_equal_times_it_is_fed_avg(world):
    options = {"clients_per_round": 2, "seed": 5, "epochs": 2, "world": world, "progress": False}
    ours = learning.train(fed_buff(), FULL, 8, **options)
    plain = learning.train(learning.fed_avg(MODEL, TYPE, 0.1, 0.8), FULL, 8, **options)
    assert_same(ours.weights, plain.weights)
    for row, wanted in zip(ours.metrics, plain.metrics):
        assert row == pytest.approx(wanted | {"staleness": 0}, rel=1e-5)


def test_scaffold_resumes_with_the_variates_that_stale_clients_were_sent(tmp_path):
    scaffold = learning.scaffold(MODEL, TYPE, 0.1, population=6, buffer=2)
    options = {"clients_per_round": 4, "world": learning.World(SPEEDS)}
    whole = train(scaffold, 8, **options)
    with without_plots():
        for rounds in 4, 8:
            resumed = train(scaffold, rounds, out=tmp_path, **options)
    assert whole.metrics[4]["staleness"] > 0
    assert_same(resumed.weights, whole.weights, rtol=0, atol=0)


def test_it_resumes_with_clients_still_at_work(tmp_path):
    options = {"clients_per_round": 4, "world": learning.World(SPEEDS, availability=0.7)}
    whole = train(fed_buff(), 14, **options)
    with without_plots():
        for rounds in 3, 4, 9, 14:
            resumed = train(fed_buff(), rounds, out=tmp_path, **options)
    assert max(row["staleness"] for row in whole.metrics) > 3
    assert resumed.metrics == whole.metrics
    assert_same(resumed.weights, whole.weights, rtol=0, atol=0)
    sent, arrived = (sum(row[f"bytes_{way}"] for row in whole.metrics) for way in ("down", "up"))
    assert arrived == 14 * 2 * 12 < sent <= arrived + 4 * 12


def test_called_by_itself_no_client_is_stale():
    fresh = learning.fed_buff(MODEL, TYPE, 0.1, staleness=lambda age: 1 / (1 + age))
    assert_same(run(fresh)[0][-1][0].weights, run(algorithm("fed_avg"))[0][-1][0].weights)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learning.mime(MODEL, TYPE, 0.1, buffer=2), "begins with a survey"),
        (
            lambda: learning.fed_buff(MODEL, TYPE, 0.1, aggregator=aggregators.gaussian(1, 1, 3)),
            "either the buffer or the noise",
        ),
        (lambda: train(fed_buff(), 1, DATA.select([0])), "needs 2 of the 1 clients"),
        (lambda: train(fed_buff(), 1, world=learning.World(1, deadline=0.5)), "raise the deadline"),
    ],
)
def test_what_cannot_be_buffered_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
