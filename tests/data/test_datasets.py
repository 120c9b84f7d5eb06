"""The dataset type, its cohorts, the partitioners and the samplers."""

import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import tff_jax as tff
from helpers import STRATEGIES, assert_same, clients
from tff_jax import data
from tff_jax.data import _storage
from tff_jax.data._dataset import rows_of

POOL = data.from_arrays({"row": np.arange(3000), "y": np.arange(3000) % 10})


def rows(dataset):
    return [dataset[client]["row"].tolist() for client in dataset]


def assert_has_every_row_once(*datasets):
    assert sorted(row for each in datasets for own in rows(each) for row in own) == list(
        range(3000)
    )


@pytest.fixture(params=["memory", "files"])
def storage(request, monkeypatch):
    if request.param == "files":
        monkeypatch.setenv("TFF_JAX_DATA_MEMORY", "0")
    return request.param


def test_ids_are_opaque_and_examples_keep_their_order(storage):
    ids = ["007", 7, b"7\0", "007", "7", 7]
    texts = ["a", "", "é\0", "d", "e", "f"]
    dataset = data.from_arrays({"row": np.arange(6), "text": texts}, ids)
    assert rows_of(dataset).table.is_in_files == (storage == "files")
    assert dataset.ids == ("007", 7, b"7\0", "7")
    assert rows(dataset) == [[0, 3], [1, 5], [2], [4]]
    assert dataset[b"7\0"]["text"].tolist() == ["é\0"]
    assert rows(dataset.select(["7", 7])) == [[4], [1, 5]]
    assert rows(dataset.map(lambda own: {"row": own["row"][1:] * 2})) == [[6], [10], [], []]
    with pytest.raises(KeyError, match="No client has the id 8"):
        dataset[8]


def test_later_floats_widen_earlier_integers(storage):
    dataset = data.from_clients({"none": {"row": []}, "a": {"row": [1, 2]}, "b": {"row": [0.5]}})
    assert rows(dataset) == [[], [1, 2], [0.5]]


def test_a_dataset_does_not_change_with_the_arrays_it_was_made_from():
    array = np.arange(3)
    dataset = data.from_arrays({"row": array})
    array[:] = dataset[0]["row"][:] = 9
    assert rows(dataset) == [[0, 1, 2]]


def test_splits():
    dataset = data.partition_quantity(POOL, 40)
    rest, held = dataset.split_clients(0.25, seed=1)
    assert (len(rest), len(held)) == (30, 10)
    assert_has_every_row_once(rest, held)
    rest, held = dataset.split_examples(0.2, seed=1)
    assert held.sizes.sum() == 600
    assert np.abs(held.sizes - 0.2 * dataset.sizes).max() < 1
    assert [sorted(a + b) for a, b in zip(rows(rest), rows(held))] == list(
        map(sorted, rows(dataset))
    )
    assert (
        rows(held)
        == rows(dataset.split_examples(0.2, seed=1)[1])
        != rows(dataset.split_examples(0.2)[1])
    )


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.lists(st.integers(0, 12), min_size=1, max_size=5), st.integers(1, 5), st.integers(1, 3)
)
def test_each_epoch_has_each_example_once_whatever_the_cohort(sizes, batch_size, epochs):
    dataset = data.from_arrays({"row": np.arange(sum(sizes))}, np.repeat(range(len(sizes)), sizes))
    cohort = dataset.cohort(range(len(dataset)), batch_size, epochs=epochs, seed=(1, 2))
    for index, (client, own) in enumerate(zip(cohort, rows(dataset))):
        assert (client["index"], client["size"]) == (index, len(own))
        assert len(client["batches"]) == epochs * -(-len(own) // batch_size)
        seen = np.concatenate([batch["row"][batch["mask"]] for batch in client["batches"]])
        assert np.sort(seen.reshape(epochs, -1)).tolist() == [own] * epochs
        assert all(set(batch["row"]) <= set(own) for batch in client["batches"])
        assert_same(dataset.cohort([index], batch_size, epochs=epochs, seed=(1, 2))[0], client)


def test_shuffles_are_uniform_and_differ_by_epoch_client_and_seed():
    dataset = data.from_clients({client: {"row": [0, 1, 2]} for client in range(20)})
    orders = collections.Counter(
        tuple(batch["row"])
        for seed in range(10)
        for client in dataset.cohort(range(20), 3, epochs=6, seed=seed)
        for batch in client["batches"]
    )
    assert len(orders) == 6
    assert all(abs(count - 200) < 50 for count in orders.values())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_cohort_feeds_any_computation(strategy, storage):
    dataset = data.partition_quantity(data.from_arrays({"row": np.arange(60)}), 7)
    cohort = dataset.cohort([5, 0, 3], 4, epochs=2, seed=0)
    add = tff.jax_computation(lambda total, batch: total + (batch["row"] * batch["mask"]).sum())
    totals = tff.federated_computation(
        lambda each: tff.sequence_reduce(each["batches"], 0, add),
        clients(cohort.type_signature.member),
    )
    with tff.create_local_execution_context(**STRATEGIES[strategy]):
        assert totals(cohort) == [2 * sum(rows(dataset)[index]) for index in [5, 0, 3]]


def test_scratch_files_go_with_the_dataset_or_with_the_next_process(monkeypatch, tmp_path):
    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path))
    monkeypatch.setenv("TFF_JAX_DATA_MEMORY", "1k")
    (tmp_path / "scratch" / "tmp-of-a-killed-process").mkdir(parents=True)
    first, second = (data.from_arrays({"row": np.arange(500)}) for _ in range(2))
    assert len(list(tmp_path.glob("scratch/tmp*"))) == 2
    del second
    assert len(list(tmp_path.glob("scratch/tmp*"))) == 1
    assert rows(first) == [list(range(500))]
    monkeypatch.setenv("TFF_JAX_DATA_MEMORY", "1.5 GiB")
    assert _storage.memory_limit() == 3 << 29


PARTITIONS = {
    "iid": lambda **seed: data.partition_iid(POOL, 50, **seed),
    "shards": lambda **seed: data.partition_shards(POOL, 50, 2, **seed),
    "dirichlet": lambda **seed: data.partition_dirichlet(POOL, 50, 0.01, **seed),
    "quantity": lambda **seed: data.partition_quantity(POOL, 50, 2.0, **seed),
}


@pytest.mark.parametrize("name", PARTITIONS)
def test_a_partition_is_seeded_whole_and_leaves_no_client_empty(name):
    parts = PARTITIONS[name]()
    assert_has_every_row_once(parts)
    assert (len(parts), parts.sizes.min() > 0) == (50, True)
    assert rows(parts) == rows(PARTITIONS[name](seed=0)) != rows(PARTITIONS[name](seed=1))


def test_each_partition_has_its_skew():
    def counts(parts):
        return np.array([np.bincount(parts[client]["y"], minlength=10) for client in parts])

    assert set(PARTITIONS["iid"]().sizes) == {60}
    assert set(counts(PARTITIONS["shards"]()).ravel()) <= {0, 30, 60}
    # The expected sum of a Dirichlet's squared shares is (alpha + 1) / (n * alpha + 1).
    shares = np.concatenate(
        [counts(data.partition_dirichlet(POOL, 8, 0.5, seed=s)).T / 300 for s in range(20)]
    )
    assert np.square(shares).sum(axis=1).mean() == pytest.approx(1.5 / 5, rel=0.08)
    assert np.log(data.partition_quantity(POOL, 100, 0.5).sizes).std() == pytest.approx(
        0.5, rel=0.2
    )
    by_label = data.partition_by_column(POOL, "y")
    assert by_label.ids == tuple(range(10))
    assert rows(by_label)[3] == list(range(3, 3000, 10))


SAMPLERS = [data.UniformSampler, data.PoissonSampler, data.CyclicSampler]


@pytest.mark.parametrize(
    "kind", [*SAMPLERS, lambda n, *a, **k: data.WeightedSampler([1] * n, *a, **k)]
)
def test_a_cohort_depends_on_the_seed_and_the_round_alone(kind):
    sampler = kind(20, 5, seed=1, dropout=0.2)
    cohorts = [sampler(round).tolist() for round in range(2000)]
    assert [kind(20, 5, seed=1, dropout=0.2)(r).tolist() for r in (77, 3)] == [
        cohorts[77],
        cohorts[3],
    ]
    assert [kind(20, 5, seed=2, dropout=0.2)(r).tolist() for r in range(5)] != cohorts[:5]
    assert all(len(set(cohort)) == len(cohort) for cohort in cohorts)
    np.testing.assert_allclose(
        np.bincount(np.concatenate(cohorts).astype(int)) / 2000, 0.2, atol=0.03
    )


def test_each_sampler_has_its_distribution():
    sizes = [len(data.PoissonSampler(20, 5)(round)) for round in range(3000)]
    assert np.var(sizes) == pytest.approx(20 * 0.25 * 0.75, rel=0.1)
    cyclic = data.CyclicSampler(22, 5)
    assert len({client for round in range(4, 8) for client in cyclic(round)}) == 20
    drawn = np.concatenate([data.WeightedSampler([1, 0, 3], 1)(round) for round in range(2000)])
    np.testing.assert_allclose(np.bincount(drawn) / 2000, [0.25, 0, 0.75], atol=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.from_arrays((np.zeros(3), np.zeros(2))), "one number of examples"),
        (lambda: data.from_arrays({"x": [[1], [1, 2]]}), "differ in shape"),
        (lambda: data.from_arrays({"x": ["a", 1]}), "all numbers or all text"),
        (lambda: data.from_arrays({"x": [1]}, [float("nan")]), "text, bytes or an integer"),
        (lambda: data.from_clients({1: {"x": [1]}, 2: {"z": [1]}}), "All must have the same"),
        (lambda: data.from_arrays({"x": [2**40]}).cohort([0], 1), "does not fit in int32"),
        (lambda: POOL.cohort([1], 1), "from 0 to 0"),
        (lambda: POOL.cohort([0], 10, epochs=10**6), "the limit is 268,435,456"),
        (lambda: POOL.cohort([0], 1, epochs=1, steps=1), "not in both"),
        (lambda: data.partition_iid(POOL, 3001), "Use fewer clients"),
        (lambda: data.partition_dirichlet(POOL, 3, 1, label="rows"), "Did you mean 'row'"),
        (lambda: data.UniformSampler(5, 6), "from 1 to 5"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()
