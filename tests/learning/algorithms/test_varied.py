"""Rates, seeds and first weights as arguments, against the same as constants."""

from unittest import mock

import jax
import numpy as np
import optax
import pytest

import tff_jax as tff
from helpers import assert_same, count_compiles
from learning_helpers import DATA, MODEL, TYPE, run, train
from tff_jax import aggregators, learning
from tff_jax._language.tracing import tracer
from tff_jax.learning.algorithms import parts


def momentum(rate):
    return lambda round, rates: optax.sgd(parts.rate(rate, rates) * 0.9**round, 0.5)


MAKERS = [
    lambda m, a, b, **o: learning.fed_prox(m, TYPE, a, b, mu=b, **o),
    lambda m, a, b, **o: learning.fed_yogi(m, TYPE, momentum(a), b, **o),
    lambda m, a, b, **o: learning.ditto(m, TYPE, a, mu=b, **o),
    lambda m, a, b, **o: learning.fed_avgm(
        m, TYPE, a, b, aggregator=aggregators.quantization(9), **o
    ),
    lambda m, a, b, **o: learning.mime(m, TYPE, momentum(a), b, **o),
    lambda m, a, b, **o: learning.fed_nova(m, TYPE, momentum(a), b, **o),
    lambda m, a, b, **o: learning.scaffold(m, TYPE, a, b, population=6, **o),
]


@pytest.mark.slow
@pytest.mark.seeds(len(MAKERS))
def test_a_varied_algorithm_is_one_that_was_built_so_and_compiles_nothing(seed):
    make = MAKERS[seed % len(MAKERS)]
    rng = np.random.default_rng(seed)
    a = rng.uniform(0.01, 0.1)
    b = rng.uniform(0.1, 1)
    w = rng.normal(size=3)
    other = learning.from_jax(lambda w, x: x @ w, w, loss=optax.l2_loss)
    first = make(MODEL, "a", "b", rates={"a": 0.5, "b": 0.0})
    run(first)
    with count_compiles() as compiles, mock.patch.object(tracer, "trace") as traced:
        varied = first.varied(seed=seed + 1, weights_of=other, a=a, b=b)
        ours = run(varied)
    assert not compiles and not traced.called
    assert_same(ours, run(make(other, a, b, seed=seed + 1)), rtol=1e-4, atol=1e-5)
    assert learning.evaluate(varied.model, None, DATA) == learning.evaluate(other, None, DATA)


@pytest.fixture(scope="module")
def with_a_rate():
    return learning.fed_avg(MODEL, TYPE, "lr", rates={"lr": 9.0})


def test_a_saved_round_has_its_rates(with_a_rate, tmp_path):
    varied = with_a_rate.varied(lr=0.1)
    tff.save(varied.next, tmp_path / "next")
    loaded = tff.load(tmp_path / "next")
    assert loaded.type_signature.is_equivalent_to(varied.next.type_signature)
    assert_same(*(jax.tree.leaves(run(varied, next=x)[0][-1][1]) for x in (loaded, None)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mu": 1}, "no rate 'mu'. It has 'lr'"),
        ({"lr": -1}, "The rate 'lr' must be a number"),
        ({"weights_of": learning.from_jax(np.dot, np.zeros(4))}, "weights differ"),
    ],
)
def test_a_change_that_would_need_another_program_is_refused(with_a_rate, change, message):
    with pytest.raises(ValueError, match=message):
        with_a_rate.varied(**change)


def test_a_servers_optimizer_that_keeps_its_rate_in_its_state_follows_the_round_and_the_run():
    def make(sgd):
        def server(round, rates):
            return sgd(rates["server"] / (round + 1), 0.5)

        return learning.fed_avg(MODEL, TYPE, 0.1, server, rates={"server": 1.0}).varied(server=0.7)

    injected = train(make(optax.inject_hyperparams(optax.sgd)), 3)
    np.testing.assert_allclose(injected.weights, train(make(optax.sgd), 3).weights, rtol=1e-5)
