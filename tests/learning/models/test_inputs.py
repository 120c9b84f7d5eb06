"""A dict of arrays as `x`, against the same numbers in one array."""

import jax.numpy as jnp
import numpy as np

from helpers import assert_same
from tff_jax import data, learning

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(12, 3)))
Y = RNG.integers(0, 2, 12)
OWNERS = np.arange(12) % 3
PARTS = {"width": X[:, :1], "depth": X[:, 1:]}
START = np.float32(RNG.normal(size=(3, 2)))


def by_keywords(w, width, depth):
    return jnp.concatenate([width, depth], 1) @ w


def fit(apply, x):
    clients = data.from_arrays((x, Y), OWNERS)
    model = learning.from_jax(apply, START)
    algorithm = learning.fed_avg(model, clients.batch_type(3), 0.1)
    result = learning.train(algorithm, clients, 2, test=(x, Y), progress=False)
    return result.weights, result.metrics, learning.evaluate(model, result.state, clients)


def test_training_and_evaluation():
    expected = fit(lambda w, x: x @ w, X)
    assert_same(fit(by_keywords, PARTS), expected)
    assert_same(fit(lambda w, x: by_keywords(w, **x), PARTS), expected)


def test_a_batch_by_hand_may_have_its_keys_in_any_order():
    parts = {"width": X[:, :1], "depth": X[:, 1:2]}  # Of one shape, so that a swap would fit.
    batch = {"y": Y, "x": parts, "mask": np.ones(12, bool)}
    clients = data.from_arrays((parts, Y))
    model = learning.from_jax(by_keywords, START[:2])
    algorithms = [learning.fed_avg(model, form, 0.1) for form in (batch, clients.batch_type(12))]
    results = [
        algorithm.next(algorithm.initialize(), cohort).state
        for algorithm in algorithms
        for cohort in ([[batch]], clients.cohort([0], 12))
    ]
    logits = X[:, :2] @ START[:2]
    errors = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - np.eye(2)[Y]
    for state in results:
        np.testing.assert_allclose(
            model.weights(state), START[:2] - X[:, :2].T @ errors / 120, 1e-5
        )


def test_a_dataset_keeps_its_dicts_through_splits_and_maps():
    clients = data.from_clients({"a": (PARTS, Y)}).map(lambda own: own | {"y": own["x"]["width"]})
    for part in data.partition_iid(clients, 2).split_examples(0.5):
        for own in map(part.__getitem__, part.ids):
            assert sorted(own["x"]) == ["depth", "width"]
            np.testing.assert_array_equal(own["x"]["width"], own["y"])
