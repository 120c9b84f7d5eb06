"""Sampling by size, with a mean that weighs by size too."""

import functools
import itertools

import numpy as np
import pytest

from learning_helpers import without_plots
from tff_jax import data, learning

SIZES = np.array([1, 2, 3, 20, 40, 0])
GRADIENTS = np.eye(6, dtype=np.float32)  # So a step shows each client's share of the mean.
CLIENTS = data.from_clients(
    {i: (np.tile(GRADIENTS[i], (n, 1)), np.zeros(n, "f")) for i, n in enumerate(SIZES)}
)
MODEL = learning.from_jax(lambda w, x: x @ w, np.zeros(6, "f"), loss=lambda out, y: out + 0 * y)


@functools.cache
def fed_sgd():
    return learning.fed_sgd(MODEL, CLIENTS.batch_type(40), 1.0)


class Fixed(data.WeightedSampler):
    """Always draws its `cohort`."""

    def _choose(self, rng, round):
        return np.array(self.cohort)


def shares(weights, cohort, algorithm=None):
    """Each client's part of the mean, if a sampler with these weights draws `cohort`."""
    sampler = Fixed(weights, len(cohort))
    sampler.cohort = cohort
    algorithm = algorithm or fed_sgd()
    return -learning.train(algorithm, CLIENTS, 1, sampler=sampler, progress=False).weights


def chance(cohort):
    """Of drawing these clients by size, in any order."""
    total = 0
    for order in itertools.permutations(cohort):
        drawn = SIZES[list(order)]
        total += np.prod(drawn / (SIZES.sum() - drawn.cumsum() + drawn))
    return total


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_on_average_a_client_counts_by_its_size_once(count):
    cohorts = list(itertools.combinations(range(5), count))
    expected = sum(chance(cohort) * shares(SIZES, cohort) for cohort in cohorts)
    # A mean over a cohort is a ratio, which has a bias under uniform sampling too.
    members = np.array([np.isin(range(6), cohort) * SIZES for cohort in cohorts])
    uniform = (members / members.sum(axis=1, keepdims=True)).mean(axis=0)
    wanted = SIZES / SIZES.sum()
    assert np.abs(expected - wanted).max() <= np.abs(uniform - wanted).max() / 5 + 1e-6


@pytest.mark.parametrize("weights", [SIZES / 66, [1, 2, 4, 25, 49, 0]], ids=["scaled", "unsplit"])
def test_weights_that_follow_the_sizes_are_taken_for_them(weights):
    np.testing.assert_allclose(shares(weights, [0, 1]), [0.5, 0.5, 0, 0, 0, 0], atol=0.03)


@pytest.mark.parametrize("weights", [np.ones(6), [9, 1, 5, 1, 1, 1]], ids=["equal", "other"])
def test_other_weights_leave_the_mean_as_it_is(weights):
    np.testing.assert_allclose(shares(weights, [0, 2]), [0.25, 0, 0.75, 0, 0, 0], atol=1e-6)


def test_an_unweighted_mean_stays_so():
    unweighted = learning.fed_sgd(MODEL, CLIENTS.batch_type(40), 1.0, weighted=False)
    np.testing.assert_allclose(shares(SIZES, [0, 4], unweighted), [0.5, 0, 0, 0, 0.5, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("weight_of", "wanted"),
    [
        pytest.param(lambda inputs: 2 * inputs.weight, [1 / 2, 1 / 2], id="from the weight"),
        pytest.param(lambda inputs: inputs.size, [1 / 2, 1 / 2], id="the size itself"),
        pytest.param(lambda inputs: 2 * inputs.size, [1 / 3, 2 / 3], id="from the size"),
    ],
)
def test_which_weights_of_a_client_of_ones_own_are_corrected(weight_of, wanted):
    plain = learning.optimizer_client(1.0)

    def finish(inputs, carry, params):
        return plain.finish(inputs, carry, params)._replace(weight=weight_of(inputs))

    client = plain._replace(finish=finish)
    own = learning.build(MODEL, CLIENTS.batch_type(40), client, learning.optimizer_server())
    np.testing.assert_allclose(shares(SIZES, [0, 1], own)[:2], wanted, atol=0.03)


def test_a_run_resumes(tmp_path):
    options = {"sampler": data.WeightedSampler(SIZES, 2), "progress": False}
    whole = learning.train(fed_sgd(), CLIENTS, 4, **options)
    with without_plots():
        for rounds in 2, 4:
            resumed = learning.train(fed_sgd(), CLIENTS, rounds, out=tmp_path, **options)
    np.testing.assert_array_equal(resumed.weights, whole.weights)
