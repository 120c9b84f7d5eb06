"""The learning layer in the sites' context, from Python."""

import numpy as np
import pytest

from site_helpers import Federation, recording
from tff_jax import aggregators, data, learning

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("learning at sites")]


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("sites")) as federation:
        yield federation.start()


@pytest.fixture
def task(federation):
    with federation.server() as sites:
        yield data.load(sites)


def fed_avg(task, **options):
    model = learning.builtin_model("linear", task)
    return learning.fed_avg(model, task.train.batch_type(10), 0.1, **options)


def test_the_servers_own_examples_stay_at_the_server(federation, task):
    algorithm, own = fed_avg(task), data.load(federation.data, label_column="outcome")
    state = learning.train(algorithm, task.train, 2, progress=False).state
    with recording("send") as frames:
        here = learning.evaluate(algorithm.model, state, own.test, per_client=True)
        with pytest.raises(ValueError, match=r"This data is here. Simulate it outside"):
            learning.train(algorithm, own.train, 1)
    assert not frames
    del here["per_client"]
    assert learning.evaluate(algorithm.model, state, task.test) == pytest.approx(here, 1e-5)


def test_a_cohort_has_each_site_at_most_once(task):
    algorithm = fed_avg(task)
    state = algorithm.initialize()
    assert algorithm.next(state, task.train.cohort([2, 0, 1], 10)).metrics["clients"] == 3
    with pytest.raises(ValueError, match="all the sites of its roster, and this one lacks north"):
        algorithm.next(state, task.train.cohort([2, 0], 10))
    with pytest.raises(ValueError, match="in a cohort only once"):
        algorithm.next(state, task.train.cohort([0, 0, 1], 10))
    with pytest.raises(ValueError, match="needs at least two sites"):
        algorithm.next(state, task.train.cohort([0], 10))


def test_a_cohort_cant_be_smaller_than_the_minimum(federation):
    with federation.server(min_sites=3) as sites:
        task = data.load(sites)
        with pytest.raises(ValueError, match="3 sites are to remain, of only 2"):
            learning.train(fed_avg(task), task.train.select(["east", "west"]), 1, progress=False)


def test_what_a_run_at_sites_cant_have(task):
    algorithm, central = fed_avg(task), (np.zeros((4, 6), np.float32), np.zeros(4, np.int32))
    for options, cause in [
        ({"clients_per_round": 2}, "sampling"),
        ({"test": central}, "a test or a validation set that is not theirs"),
        ({"world": learning.World(speed=1.0)}, "a simulated world"),
    ]:
        with pytest.raises(ValueError, match=f"can't have {cause}"):
            learning.train(algorithm, task.train, 1, **options)
    tree = fed_avg(task, aggregator=aggregators.tree_aggregation(1.0, 0.5, 3))
    with pytest.raises(ValueError, match="Tree aggregation's noise"):
        learning.train(tree, task.train, 1)
    with pytest.raises(ValueError, match="Tree aggregation's noise"):
        tree.next(tree.initialize(), task.train.cohort(range(3), 10))
    with pytest.raises(ValueError, match="The examples are at the sites"):
        task.train["east"]
