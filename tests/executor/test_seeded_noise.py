"""Which programs the server of real sites refuses, because their noise would be no secret."""

import jax
import numpy as np
import pytest

import tff_jax as tff
from learning_helpers import algorithm
from tff_jax_executor.kernels import programs
from tff_jax_executor.plan import seeded_noise

KEY = tff.FederatedType(tff.TensorType(np.uint32, [2]), tff.SERVER)
VALUES = tff.FederatedType(np.float32, tff.CLIENTS)

draw = tff.jax_computation(lambda key: jax.random.normal(key))
add = tff.jax_computation(lambda x, y: x + y)


def check(computation):
    seeded_noise.refuse(programs.from_computation(computation).plan.stages)


def in_one_step(key, values):
    noised = tff.jax_computation(lambda key, total: total + jax.random.normal(key))
    return tff.federated_map(noised, (key, tff.federated_sum(values)))


def in_two_steps(key, values):
    return tff.federated_map(add, (tff.federated_map(draw, key), tff.federated_sum(values)))


@pytest.mark.parametrize("function", [in_one_step, in_two_steps])
def test_unmarked_noise_on_a_sum_is_refused_after_saving(function, tmp_path):
    tff.save(tff.federated_computation(function, KEY, VALUES), tmp_path / "noisy.tffjax")
    with pytest.raises(ValueError, match="noise from a seed"):
        check(tff.load(tmp_path / "noisy.tffjax"))


def test_of_the_stock_aggregators_only_a_tree_is_refused():
    for name in "dp_fed_avg", "gaussian", "compressed":
        check(algorithm(name).next)
    with pytest.raises(ValueError, match="Tree aggregation"):
        check(algorithm("tree").next)


def test_random_weights_that_the_sites_get_are_no_noise():
    def step(key, values):
        weights = tff.federated_map(draw, key)
        moved = tff.federated_map(add, (tff.federated_broadcast(weights), values))
        return tff.federated_map(add, (weights, tff.federated_sum(moved)))

    computation = tff.federated_computation(step, KEY, VALUES)
    check(computation)
    key = jax.random.PRNGKey(0)
    assert computation(key, [1.0]) == pytest.approx(2 * float(jax.random.normal(key)) + 1, 1e-5)
