"""Stages, shards, chunks and data that stays on the device."""

import os
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_jax as tff
from helpers import STRATEGIES, assert_same, clients, count_compiles, run_python, server
from tff_jax_executor.kernels import strategy

I32 = np.int32
F32 = np.float32
BATCH = {"x": (F32, [4, 3]), "y": (F32, [4])}
DATASET = tff.SequenceType(BATCH)


def sgd(w, batch):
    return w - F32(0.05) * batch["x"].T @ (batch["x"] @ w - batch["y"])


def define_round(step=sgd):
    @tff.federated_computation(server((F32, [3])), clients(DATASET))
    def one_round(w, data):
        trained = tff.sequence_reduce(data, tff.federated_broadcast(w), tff.jax_computation(step))
        return tff.federated_mean(trained)

    return one_round


def population(lengths):
    rng = np.random.default_rng(0)
    batch = lambda: {"x": rng.random((4, 3), F32), "y": rng.random(4, F32)}  # noqa: E731
    return [[batch() for _ in range(length)] for length in lengths]


def numpy_round(w, data):
    models = [w] * len(data)
    for client, batches in enumerate(data):
        for batch in batches:
            models[client] = sgd(models[client], batch)
    return np.mean(models, axis=0, dtype=float).astype(F32)


W = np.ones(3, F32)


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "reference"])
@pytest.mark.parametrize("resident", [False, True])
def test_a_cohort_of_many_chunks_repeats_bit_for_bit(name, resident):
    data = population(np.arange(3500) % 4)
    given = tff.ClientArray(data, DATASET) if resident else data
    with tff.create_local_execution_context(**STRATEGIES[name]):
        results = [define_round()(W, given) for _ in range(3)]
    assert_same(results[0], numpy_round(W, data), rtol=1e-4)
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


def on_one_cpu(**options):
    """A GPU has larger chunks, and more sizes of group."""
    return tff.create_local_execution_context(devices=jax.devices("cpu")[0], **options)


def test_host_data_is_staged_a_few_megabytes_at_a_time():
    values = [np.full(2**19, n, F32) for n in range(24)]  # 2 MiB each.
    total = tff.federated_computation(tff.federated_sum, clients(values[0]))
    assert_same(total(values), np.full(2**19, 276, F32))
    with on_one_cpu():
        assert int(re.search(r"in (\d+) chunks", tff.profile(total, values))[1]) >= 6


@pytest.mark.parametrize("group_size", [None, 4])
@pytest.mark.parametrize("resident", [False, True])
def test_changing_cohorts_seldom_compile(resident, group_size):
    rng = np.random.default_rng(1)
    data = population(rng.lognormal(1, 1.2, 400).astype(int))
    stored = tff.ClientArray(data, DATASET)
    one_round = define_round(
        lambda w, batch: sgd(w, batch) * (0.5 + resident / 4 + 0.01 * (group_size or 0))
    )
    with count_compiles() as compiles, on_one_cpu(group_size=group_size):
        for _ in range(100):
            ids = rng.choice(400, rng.integers(80, 121), replace=False)
            one_round(W, stored[ids] if resident else [data[i] for i in ids])
    assert 1 <= len(compiles) <= 3


def test_a_new_client_array_seldom_compiles():
    one_round = define_round(lambda w, batch: sgd(w, batch) / 3)
    one_round(W, tff.ClientArray(population([2, 5]), DATASET))
    with count_compiles() as compiles:
        for length in range(6, 14):
            data = population([2, length])
            result = one_round(W, tff.ClientArray(data, DATASET))
    assert_same(result, define_round(lambda w, batch: sgd(w, batch) / 3)(W, data))
    assert not compiles


@pytest.mark.parametrize("group_size", [1, 4])
def test_a_returned_sequence_takes_room_in_proportion_to_its_rows(group_size):
    row = np.ones(64, F32)
    program = tff.federated_computation(
        lambda data: tff.sequence_map(tff.jax_computation(jnp.negative), data),
        clients(tff.SequenceType(row)),
    )
    data = [[row] * 3000] + [[2 * row]] * 500  # 0.9 MB, or 385 MB if padded to the longest.
    with tff.create_local_execution_context(group_size=group_size, keep_on_device=True):
        before = sum(array.nbytes for array in jax.live_arrays())
        result = program(data)
        assert sum(array.nbytes for array in jax.live_arrays()) - before < 8 << 20
    assert_same([result[0][-1], result[-1]], [-row, [-2 * row]])


def test_explain_shows_one_fused_stage_that_stores_nothing():
    assert tff.explain(define_round()) == (
        "Stage 1 at server: cast\n"
        "Stage 2 at clients: sequence_reduce; fold mean\n"
        "  16 bytes broadcast; from each client, 16 bytes aggregated and 0 bytes stored\n"
        "Stage 3 at server: merge mean; divide"
    )


def test_a_client_value_is_computed_in_the_stage_that_needs_it():
    @tff.federated_computation(clients((F32, [100])))
    def program(xs):
        squares = tff.federated_map(tff.jax_computation(jnp.square), xs)
        largest = tff.federated_broadcast(tff.federated_max(xs))
        divide = tff.jax_computation(lambda a, b: a / b)
        return tff.federated_sum(tff.federated_map(divide, (squares, largest)))

    assert tff.explain(program).count(" 0 bytes stored") == 2
    assert_same(program([np.full(100, 2), np.full(100, 4)]), np.full(100, 5, F32))


def test_profile_shows_shards_balanced_by_size_over_devices():
    data = population([12, 1, 1, 1, 1, 1, 1, 5, 6])
    with tff.create_local_execution_context(devices=jax.devices("cpu"), group_size=2):
        report = tff.profile(define_round(), W, data=data)
    assert "vectorized in groups of 2, in 3 chunks" in report
    assert "shards: 1 on cpu:0, 4 on cpu:1, 4 on cpu:2" in report
    assert re.search(r"Stage \d at clients, [\d.,]+ ms", report)


def test_a_fallback_to_the_reference_engine_is_reported():
    program = tff.federated_computation(lambda f: f(1), tff.FunctionType(I32, I32))
    assert tff.explain(program).endswith("because it takes a function or a placement.")


def test_profile_names_a_fold_that_a_group_does_one_client_at_a_time():
    add = tff.jax_computation(lambda a, b: a + b, I32, I32)
    report = tff.jax_computation(lambda total: total, I32)
    program = tff.federated_computation(
        lambda xs: tff.federated_aggregate(xs, I32(0), add, add, report), clients(I32)
    )
    with tff.create_local_execution_context(group_size=4):
        assert "a group's clients: the fold of aggregate" in tff.profile(program, range(20))


# A client's input and output take 4,000 bytes, and each device has 13 clients. Of the groups
# that fit 40,000 bytes, 7 leaves the fewest places empty.
@pytest.mark.parametrize(("budget", "sizes"), [(1, [1]), (40_000, [7]), (10**9, [16])])
def test_groups_fit_the_memory_budget(budget, sizes, monkeypatch):
    monkeypatch.setattr(strategy, "group_bytes", lambda device: budget)  # As a GPU would give.
    square = tff.jax_computation(jnp.square)
    program = tff.federated_computation(
        lambda xs: tff.federated_map(square, xs), clients((F32, [500]))
    )
    values = [np.full(500, n, F32) for n in range(39)]
    with tff.create_local_execution_context(devices=jax.devices("cpu")):
        found = re.search(r"in a loop|groups of (\d+)", tff.profile(program, values))
        assert int(found[1] or 1) in sizes
        assert_same(program(values), [value**2 for value in values])


def test_a_client_array_is_indexed_like_an_array():
    values = [{"id": f"c{n}", "n": np.int64(2**40 + n), "s": [I32(n)] * n} for n in range(4)]
    array = tff.ClientArray(values, {"id": str, "n": np.int64, "s": tff.SequenceType(I32)})
    assert repr(array) == "ClientArray(4 clients of <id=str,n=int64,s=int32*>)"
    assert_same(array[-1], values[3])
    assert_same(list(array[1::2]), values[1::2])
    assert_same(list(array[[3, 0, 3]][:2]), [values[3], values[0]])
    assert_same(list(array[np.arange(4) > 2]), values[3:])
    assert len(array[[]]) == 0
    with pytest.raises(IndexError, match="Client 4 is out of range for 4"):
        array[[0, 4]]
    with pytest.raises(TypeError, match="list of integers"):
        array[[0.5]]


def test_a_client_array_is_checked_and_matched_by_name(engine):
    data = population([2, 0, 1])
    swapped = tff.ClientArray(data, tff.SequenceType({"y": (F32, [None]), "x": BATCH["x"]}))
    assert_same(define_round()(W, swapped), numpy_round(W, data))
    with pytest.raises(TypeError, match=r"argument\.data: expected .* got a ClientArray of int32"):
        define_round()(W, tff.ClientArray([1], I32))
    with pytest.raises(TypeError, match=r"values\[client 1\]"):
        tff.ClientArray([1, 2.5], I32)


def test_a_client_array_makes_one_copy_of_its_data():
    values = [np.ones(2**14, F32)] * 250
    tracemalloc.start()
    try:
        tff.ClientArray(values, values[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * len(values) * values[0].nbytes


def test_a_client_array_owns_its_data_and_a_round_sends_none_of_it():
    values = [np.ones(2**14, F32)] * 64
    array = tff.ClientArray(values, values[0])
    values[0][:] = 0
    total = tff.federated_computation(tff.federated_sum, array.type_signature)
    assert total(array[:5])[0] == 5
    before = {id(a) for a in jax.live_arrays()}
    assert total(array[[9, 3]])[0] == 2
    assert {id(a) for a in jax.live_arrays()} <= before


@pytest.mark.parametrize("name", STRATEGIES)
def test_results_can_stay_on_the_device_and_go_back_in(name):
    @tff.federated_computation(server(np.int64), clients({"n": np.int64, "id": str}))
    def step(total, memory):
        add = tff.jax_computation(lambda a, b: a + b)
        counts = tff.federated_map(add, (memory.n, tff.federated_broadcast(total)))
        return tff.federated_sum(counts), tff.federated_zip({"n": counts, "id": memory.id})

    state = 2**40, [{"n": n, "id": str(n)} for n in range(3)]
    with tff.create_local_execution_context(keep_on_device=True, **STRATEGIES[name]):
        total, memory = step(*step(*state))
    assert isinstance(total, jax.Array)
    assert isinstance(memory, tff.ClientArray)
    assert int(total) == 12 * 2**40 + 12
    assert list(memory) == [{"n": 4 * 2**40 + 3 + n, "id": str(n)} for n in range(3)]


@pytest.mark.slow
def test_a_second_process_compiles_nothing_with_jaxs_persistent_cache(tmp_path):
    code = """
        import jax, numpy as np, tff_jax as tff
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        square = tff.jax_computation(lambda x: x * x)
        program = tff.federated_computation(
            lambda xs: tff.federated_mean(tff.federated_map(square, xs)),
            tff.FederatedType(np.float32, tff.CLIENTS),
        )
        print(program([1.0, 3.0]), "/jax/compilation_cache/cache_misses" in events)
    """
    env = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [run_python(code, env=env) for _ in range(2)] == ["5.0 True", "5.0 False"]
