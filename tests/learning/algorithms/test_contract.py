"""What holds for every algorithm and every aggregator."""

import jax
import numpy as np
import pytest

import tff_jax as tff
from helpers import FACTOR, assert_same, gpu_path
from learning_helpers import BATCH, COHORTS, DATA, EVERYTHING, algorithm, run
from tff_jax_executor.values import pytrees

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("named algorithms"),
    pytest.mark.usefixtures("shared_executables"),
]


def leaves(tree):
    """In the order of the TFF type, which loaded computations keep in other containers."""
    node = pytrees.open_node(tree)
    return [leaf for child in node.children for leaf in leaves(child)] if node else [tree]


@pytest.mark.parametrize("name", EVERYTHING)
def test_contract(name, tmp_path):
    built = algorithm(name)
    parameter, result = built.next.type_signature.parameter, built.next.type_signature.result
    assert built.initialize.type_signature.result.is_equivalent_to(parameter[0])
    assert result[0].is_equivalent_to(parameter[0])
    assert result[2].is_equivalent_to(parameter[2])

    expected = run(built, seed=3)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    assert not np.allclose(expected[0][0][0].weights.params, expected[0][-1][0].weights.params)
    cohort = DATA.cohort(COHORTS[0], BATCH, seed=3)
    assert "reference engine" not in tff.profile(built.next, built.initialize(), cohort)

    again = algorithm.__wrapped__(name)  # Built anew, past the cache.
    assert again.next.to_proto() == built.next.to_proto()
    assert_same(run(again, seed=3), expected, rtol=0, atol=0)

    loaded = {}
    for part in "initialize", "next":
        tff.save(getattr(built, part), tmp_path / part)
        loaded[part] = tff.load(tmp_path / part)
    assert_same(leaves(run(built, **loaded, seed=3)), leaves(expected), rtol=0, atol=0)

    with tff.create_local_execution_context(engine="reference"):
        assert_same(run(built, seed=3), expected, rtol=1e-4, atol=1e-5)
        unshuffled = run(built)
    with gpu_path(group_size=2):  # One program then takes every cohort, some with a padded group.
        assert_same(run(built), unshuffled, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["scaffold", "compressed", "median"])
@pytest.mark.parametrize("options", [{"group_size": 2}, {"devices": "cpu", "keep_on_device": True}])
def test_other_strategies_agree(name, options):
    expected = run(algorithm(name), seed=3)
    with tff.create_local_execution_context(**options):
        assert_same(run(algorithm(name), seed=3), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", EVERYTHING if FACTOR > 1 else ["scaffold", "compressed", "median"])
def test_the_groups_that_a_gpu_chooses_agree(name):
    expected = run(algorithm(name))
    with gpu_path():
        assert_same(run(algorithm(name)), expected, rtol=1e-4, atol=1e-5)
