"""Runs in blocks, with generated settings, against the same rounds run one at a time."""

import contextlib
import functools
import warnings
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import learning_helpers
from helpers import assert_same, gpu_path
from learning_helpers import (
    CLIENTS,
    DATA,
    MODEL,
    SHARES_ALGORITHMS,
    SIZES,
    START,
    TYPE,
    one_at_a_time,
    without_plots,
)
from tff_jax import data, learning
from tff_jax.learning.training.experiment import Experiment

pytestmark = [pytest.mark.slow, SHARES_ALGORITHMS]

POPULATION = len(SIZES)
HELD_OUT = CLIENTS[0], CLIENTS[3]


def with_local_layers():
    """A model with a local weight, a moving statistic and a key, all of which clients keep."""

    def apply(params, state, x):
        key, own = jax.random.split(state["key"])
        noise = 0.01 * jax.random.uniform(own)
        outputs = x @ params["w"] + params["own"] + noise
        return outputs, {"key": key, "seen": state["seen"] + 1}

    params = {"w": START, "own": np.float32(0)}
    state = {"key": jax.random.key(0), "seen": np.int32(0)}
    model = learning.from_jax(apply, params, state, loss=optax.l2_loss, local="own")
    return learning.fed_avg(model, TYPE, 0.1)


OWN = {
    "buffered": lambda: learning.scaffold(MODEL, TYPE, 0.1, population=POPULATION, buffer=2),
    "ditto": lambda: learning.ditto(MODEL, TYPE, 0.1, mu=0.4),
    "local": with_local_layers,
}
# They differ in structure: in their stages, their checks, and what the clients remember.
NAMES = ["fed_adam", "scaffold", "mime", "dp_fed_avg", "median", "compressed", "secure", *OWN]
ON_A_GPU = ["fed_adam", "mime", "buffered"]


@functools.cache
def algorithm(name):
    return OWN[name]() if name in OWN else learning_helpers.algorithm(name)


def halving(state, row):
    if row["round"] % 3 == 0:
        state.weights.params[...] /= 2


def generated(name, rng, on_a_gpu):
    """Returns options for `train` that the algorithm allows."""

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    seed = int(rng.integers(100))
    options = {"seed": seed, "shuffle": one_of(True, False), "eval_every": one_of(1, 1, 4)}
    work = one_of({}, {"epochs": 2}, {"steps": 3})
    if name == "dp_fed_avg":
        return options | work

    lists = [rng.choice(POPULATION, rng.integers(5)) for _ in range(200)]  # Some clients repeat.
    samplers = [data.UniformSampler(POPULATION, 4, seed=seed, dropout=one_of(0, 0.4))]
    if name != "buffered" and not on_a_gpu:  # There, each size of a list's cohorts would compile.
        samplers += [lists.__getitem__, data.CyclicSampler(POPULATION, 3)]
    options["sampler"] = one_of(*samplers)
    options |= {} if on_a_gpu else work
    options["world"] = learning.World(speed=rng.uniform(0.5, 4, POPULATION))
    if name in ("ditto", "local"):
        return options | {"test": DATA}

    options["test"] = HELD_OUT[0]
    options["validation"] = HELD_OUT[1]
    options["keep_best"] = one_of(True, False)
    options["patience"] = one_of(None, 6, 20)
    if not on_a_gpu:
        options["callbacks"] = one_of([], [], [halving], [lambda _, row: row["round"] == 11])
    return options


def trained(name, rounds, **options):
    with warnings.catch_warnings(), without_plots():
        warnings.simplefilter("ignore", learning.DivergenceWarning)
        return learning.train(algorithm(name), DATA, rounds, progress=False, **options)


def assert_alike(result, expected, **tolerance):
    assert_same(result.state, expected.state, **tolerance)
    assert [list(row) for row in result.metrics] == [list(row) for row in expected.metrics]
    assert_same(result.metrics, expected.metrics, **tolerance)
    assert list(result.memories) == list(expected.memories)
    assert_same(result.memories, expected.memories, **tolerance)


@pytest.mark.seeds(1)
@pytest.mark.parametrize(
    ("name", "on_a_gpu"), [*((n, False) for n in NAMES), *((n, True) for n in ON_A_GPU)]
)
def test_generated_runs_in_blocks_are_those_of_single_rounds(name, on_a_gpu, seed, tmp_path):
    rng = np.random.default_rng([seed, NAMES.index(name)])
    context = gpu_path if on_a_gpu else contextlib.nullcontext
    for number in range(4):
        options = generated(name, rng, on_a_gpu)
        rounds = int(rng.integers(12, 90))
        with one_at_a_time():
            expected = trained(name, rounds, **options)
        with context(), mock.patch.object(Experiment, "train", side_effect=AssertionError):
            whole = trained(name, rounds, **options)
            options |= {"out": tmp_path / str(number), "checkpoint_every": [None, 5][number % 2]}
            trained(name, int(rng.integers(1, 12)), **options)
            resumed = trained(name, rounds, **options)
        exactly = {"rtol": 0, "atol": 0}
        assert_alike(resumed, whole, **exactly)
        # LLVM's optimizer may fuse other multiplications and additions in a very small loop.
        is_exact = jax.config.values["jax_disable_most_optimizations"] and not on_a_gpu
        assert_alike(whole, expected, **(exactly if is_exact else {"rtol": 2e-3, "atol": 1e-4}))
