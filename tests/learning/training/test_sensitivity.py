"""One client changes a private round by no more than its own clipped update."""

import functools
import tempfile
from pathlib import Path

import federated_language as fl
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_jax import aggregators, data, learning
from tff_jax_proto import programs

CLIP, BATCH = 0.05, 2
CATEGORIES = {"colour": ["red", "blue", "rare"], "label": [0, 1, 2]}


def load(clients, seed):
    rows = [
        f"{name},{rng.normal():.3f},{rng.choice(['red', 'blue', 'rare'], p=[0.5, 0.45, 0.05])},"
        f"{rng.integers(3)}"
        for name, (size, own) in clients.items()
        for rng in [np.random.default_rng(own)] * size
    ]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "table.csv")).write_text(
            "\n".join(["client,size,colour,label", *rows])
        )
        task = data.load(path, standardize=False, categories=CATEGORIES, seed=seed)
    return task.train.split_clients(0.2, seed, independent=True)[0]


@functools.cache
def private():
    """With dropout, local layers and random rounding, and a norm that clips every update."""

    def apply(params, x, key):
        return (x * jax.random.bernoulli(key, 0.7, x.shape)) @ params["w"] + params["b"]

    model = learning.from_jax(apply, {"w": np.zeros((4, 3)), "b": np.zeros(3)}, local="b")
    aggregator = aggregators.quantization(2, aggregators.gaussian(0.0, CLIP, 1))
    batch = data.from_arrays((np.zeros((1, 4)), [0])).batch_type(BATCH)
    return learning.fed_avg(model, batch, 5.0, aggregator=aggregator, noise_seed=0)


def total(clients, seed):
    """Everyone takes part, and the divisor is 1."""
    if not len(clients):
        return np.zeros((4, 3))
    options = {"clients_per_round": len(clients), "epochs": 2, "seed": seed, "progress": False}
    return learning.train(private(), clients, 1, **options).weights["w"]


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.dictionaries(
        st.text("abc012", min_size=1, max_size=3),
        st.tuples(st.integers(2, 9), st.integers(0, 99)),
        min_size=8,
        max_size=16,
    ),
    st.integers(0, 7),
    st.integers(0, 9),
)
def test_adding_or_removing_a_client_moves_the_sum_by_at_most_the_norm(clients, place, seed):
    others = {name: own for name, own in clients.items() if name != list(clients)[place]}
    change = total(load(clients, seed), seed) - total(load(others, seed), seed)
    assert np.linalg.norm(change) <= CLIP * (1 + 1e-4)


@pytest.mark.parametrize("size", [1, 7])
def test_a_split_holds_out_its_fraction_whatever_the_sizes_and_the_order(size):
    rows = np.arange(3000 * size)
    everyone = data.from_arrays({"x": rows}, [f"c{row // size}" for row in rows])
    rest, held = everyone.split_examples(0.2, 3)
    assert held.sizes.sum() / len(rows) == pytest.approx(0.2, abs=0.02)
    assert set(held.sizes) == {size // 5, size // 5 + 1}
    some = everyone.select(everyone.ids[:0:-7]).split_examples(0.2, 3)[0]
    assert all(np.array_equal(some[client]["x"], rest[client]["x"]) for client in some)
    assert everyone.split_examples(0.2, 4)[1].sizes.tolist() != held.sizes.tolist()


def test_with_an_exact_count_a_client_displaces_one_other_at_most():
    everyone = data.from_arrays({"x": np.arange(200)}, np.arange(200))
    held = set(everyone.split_clients(0.25)[1])
    assert len(held) == 50
    for gone in range(0, 200, 9):
        others = everyone.select(client for client in everyone if client != gone)
        assert len((set(others.split_clients(0.25)[1]) ^ held) - {gone}) <= 1


def test_a_private_round_sums_nothing_but_the_clipped_updates():
    def summed(**options):
        aggregator = aggregators.zeroing(9.0, aggregators.gaussian(1.0, 1.0, 3))
        model = learning.from_jax(lambda w, x: x @ w, np.zeros((4, 3)), metrics="f1")
        batch = data.from_arrays((np.zeros((1, 4)), [0])).batch_type(BATCH)
        built = learning.fed_avg(model, batch, 0.1, aggregator=aggregator, **options)
        kinds = "federated_sum", "federated_aggregate", "federated_mean", "federated_secure"
        nodes = programs.subcomputations(built.next.to_proto())
        sums = (node for node in nodes if node.intrinsic.uri.startswith(kinds))
        return [str(fl.Type.from_proto(node.type).result) for node in sums]

    assert summed() == ["<float32[4,3],<>>@SERVER"]
    assert len(summed(unnoised_metrics=True)) == 2
