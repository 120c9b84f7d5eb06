"""Nested aggregators run in the order of a round. `test_generated_rounds.py` has whole runs."""

import functools
import itertools
import json

import jax
import numpy as np
import pytest

from learning_helpers import without_plots
from tff_jax import aggregators as agg
from tff_jax import data, learning

GRADIENT = np.random.default_rng(0).normal(size=1000).astype(np.float32)
TOP_K = agg.top_k(0.01)
COMPRESSED_PRIVATE = agg.clipping(
    5.0, agg.top_k(0.5, agg.quantization(1, agg.gaussian(0, 0.01, 1), rotate=True))
)


def clients_with(gradients):
    """Returns clients that each have their own gradient, the same in every round."""
    return data.from_clients(
        {i: (np.float32([own]), np.zeros(1, "f")) for i, own in enumerate(gradients)}
    )


@functools.cache
def algorithm(aggregator, size, make):
    """Returns an algorithm for so many weights, whose clients' learning rate is 1."""
    first = np.zeros(size, "f")
    model = learning.from_jax(lambda w, x: x @ w, first, loss=lambda out, y: out + 0 * y)
    return make(model, clients_with([first]).batch_type(1), 1.0, aggregator=aggregator)


def train(aggregator, rounds=1, gradients=(GRADIENT,), make=learning.fed_avg, **options):
    built = algorithm(aggregator, len(gradients[0]), make)
    with without_plots():
        return learning.train(built, clients_with(gradients), rounds, progress=False, **options)


def error_of(result):
    (error,) = jax.tree.leaves(result.memories[0].aggregator)
    return error


@pytest.mark.parametrize(
    "aggregator",
    [agg.top_k(0.01, agg.quantization(4)), agg.quantization(4, agg.top_k(0.01))],
    ids=["top_k outside", "top_k inside"],
)
def test_top_k_with_quantization_moves_what_it_pays_for_and_remembers_the_rest(aggregator):
    result = train(aggregator)
    assert set(np.flatnonzero(result.weights)) == set(np.argsort(-abs(GRADIENT))[:10])
    assert result.metrics[0]["bytes_up"] == result.metrics[0]["bytes_per_client"] == 40 + 5 + 8
    np.testing.assert_allclose(error_of(result) - result.weights, GRADIENT, atol=1e-6)
    assert np.count_nonzero(error_of(result)) > 990


def test_the_error_of_one_bit_does_not_grow():
    result = train(agg.top_k(0.5, agg.quantization(1)), 300)
    np.testing.assert_allclose(-result.weights / 300, GRADIENT, atol=0.1)


def test_a_state_keeps_the_layout_of_its_nesting_which_checkpoints_have():
    wrappers = {
        "zeroing": (functools.partial(agg.zeroing, 9.0), 9.0),
        "clipping": (functools.partial(agg.clipping, 2.0), 2.0),
        "top_k": (functools.partial(agg.top_k, 0.5), None),
    }
    for order in itertools.permutations(wrappers.values()):
        aggregator = agg.mean(agg.secure_sum(1.0))
        for wrap, _ in reversed(order):
            aggregator = wrap(aggregator)
        outer, inner = (norm for _, norm in order if norm)
        assert aggregator.init(GRADIENT, jax.random.PRNGKey(0)) == (outer, (inner, ()))


def test_a_stale_update_over_the_bound_is_zeroed_though_its_discount_would_fit():
    fed_buff = functools.partial(learning.fed_buff, buffer=1, staleness=1.0)
    world = learning.World(speed=[1, 0.4])
    result = train(agg.zeroing(1.0), 3, [[0.5, 0], [0, 2]], fed_buff, world=world)
    assert (result.metrics[-1]["staleness"], result.metrics[-1]["zeroed"]) == (2, 1)
    assert result.weights.tolist() == [-1, 0]


def test_a_reports_own_factor_comes_after_clipping():
    def make(model, batch, rate, **options):
        plain = learning.optimizer_client(rate)
        client = plain._replace(finish=lambda *given: plain.finish(*given)._replace(factor=10))
        return learning.build(model, batch, client, learning.optimizer_server(), **options)

    np.testing.assert_allclose(train(agg.clipping(1.0), 1, [[3, 4]], make).weights, [-6, -8], 1e-6)


@pytest.mark.parametrize("size", [1e-3, 1e3, 1e37])
def test_no_compression_lets_a_client_move_a_private_sum_past_the_norm(size):
    models = [0 * GRADIENT]
    remember = [lambda state, row: models.append(np.array(state.weights.params))]
    train(COMPRESSED_PRIVATE, 4, [size * GRADIENT], callbacks=remember)
    assert np.linalg.norm(np.diff(models, axis=0), axis=1).max() <= 0.01 * (1 + 1e-5)


@pytest.mark.parametrize("version", [2, 3])
def test_fednova_drops_an_error_that_an_earlier_release_kept_in_other_units(version, tmp_path):
    options = {"make": learning.fed_nova, "out": tmp_path}
    error = error_of(train(TOP_K, **options))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"version": version}))
    assert error.any()
    resumed = error_of(train(TOP_K, **options))
    np.testing.assert_array_equal(resumed, error if version > 2 else 0)


def test_a_second_top_k_is_refused():
    with pytest.raises(ValueError, match="one top_k"):
        agg.top_k(0.5, agg.clipping(1.0, agg.top_k(0.1)))
