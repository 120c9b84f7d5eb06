"""Dimensions of unknown size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_jax as tff
from helpers import STRATEGIES, assert_same, clients, count_compiles, server

I32, F32 = np.int32, np.float32
VECTOR = tff.TensorType(F32, [None])
BATCH = {"x": (F32, [None, 3]), "y": (F32, [None])}


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=F32).reshape(shape) / 8


def batch(size):
    return {"x": ramp(size, 3), "y": ramp(size) + 1}


def test_a_none_dimension_is_traced_once(engine):
    traces = []

    @tff.jax_computation((F32, [None, 3]))
    def center(x):
        traces.append(x.shape)
        return x - x.mean(0), x.shape[0]

    assert str(center.type_signature) == "(float32[?,3] -> <float32[?,3],int32>)"
    for size in (1, 2, 5):
        assert_same(center(ramp(size, 3)), (ramp(size, 3) - ramp(size, 3).mean(0), I32(size)))
    assert len(traces) == 1


def test_related_and_unrelated_dimensions_need_no_annotation(engine):
    x, y = batch(4).values()
    as_struct = tff.jax_computation(lambda b: b["x"].sum(1) - b["y"], BATCH)
    as_arguments = tff.jax_computation(lambda x, y: x.sum(1) - y, BATCH["x"], BATCH["y"])
    assert_same(as_struct(batch(4)), x.sum(1) - y)
    assert_same(as_arguments(x, y), x.sum(1) - y)
    with pytest.raises(ValueError, match=r"dim_0 = 3 fails for dim_0 = 4"):
        as_arguments(x, y[:3])
    join = tff.jax_computation(lambda a, b: jnp.concatenate([a, b]), VECTOR, VECTOR)
    assert_same(join([1], [2, 3]), F32([1, 2, 3]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(2, -1),
        lambda x: [x[i] for i in range(x.shape[0])],
        lambda x: x + ramp(3),
    ],
)
def test_what_cannot_be_traced_symbolically_is_a_clear_error(function):
    with pytest.raises(TypeError, match=r"symbolic shapes \[dim_1\].*polymorphic_shapes"):
        tff.jax_computation(function, VECTOR)


def test_size_zero_is_a_clear_error_that_names_the_client(engine):
    total = tff.jax_computation(jnp.sum, VECTOR)
    program = tff.federated_computation(lambda xs: tff.federated_map(total, xs), clients(VECTOR))
    with pytest.raises(ValueError, match=r"At client 2: .*can't have size zero"):
        program([[1], [2, 3], []])


def test_polymorphic_shapes(engine):
    @tff.jax_computation(VECTOR, VECTOR, polymorphic_shapes=["2*b", "b + 1"])
    def pairs(x, y):
        return x.reshape(-1, 2).sum(1) + y[1:]

    assert_same(pairs([1, 2, 3, 4], [0, 10, 20]), F32([13, 27]))
    with pytest.raises(ValueError, match=r"2\*b = 3 has no integer solution"):
        pairs([1, 2, 3], [0, 0])
    with pytest.raises(ValueError, match=r"b \+ 1 = 2 fails for b = 2"):
        pairs([1, 2, 3, 4], [0, 0])


def test_a_variable_is_solved_from_an_unused_argument(engine):
    count = tff.jax_computation(
        lambda x: jnp.arange(x.shape[0] // 3), VECTOR, polymorphic_shapes="3*n"
    )
    assert_same(count(ramp(6)), I32([0, 1]))


@pytest.mark.parametrize(
    ("spec", "parameter"),
    [
        (["b, ..."], "<x=float32[?,3],y=float32[?]>"),
        ([{"y": "b", "x": "(b, _)"}], "<x=float32[?,3],y=float32[?]>"),
        ([{"x": "b, c", "y": None}], "<x=float32[?,?],y=float32[4]>"),
    ],
)
def test_specs_widen_example_arguments(spec, parameter):
    computation = tff.jax_computation(lambda b: b["x"].sum(), batch(4), polymorphic_shapes=spec)
    assert str(computation.type_signature.parameter) == parameter


def test_specs_follow_the_order_of_the_arguments():
    computation = tff.jax_computation(
        lambda x, y: x, {"y": ramp(2), "x": ramp(2)}, polymorphic_shapes=["b", None]
    )
    assert str(computation.type_signature.parameter) == "<y=float32[2],x=float32[?]>"


def test_specs_without_types_trace_once(engine):
    traces = []

    @tff.jax_computation(polymorphic_shapes=["b, _", "b"])
    def noise(x, keys):
        traces.append(x.shape)
        return x + jax.vmap(jax.random.normal)(keys)[:, None]

    for size in (2, 3):
        keys = jax.random.split(jax.random.key(0), size)
        expected = ramp(size, 2) + jax.vmap(jax.random.normal)(keys)[:, None]
        assert_same(noise(ramp(size, 2), keys), expected)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (["b", "b"], "one spec for each of the 1"),
        (["b"], "does not fit the shape"),
        (["b, 4"], "does not fit the shape"),
        ([3], "must be a string"),
        (["b +, 3"], "symbolic shape"),
        (["a*b, 3"], "[Cc]annot solve"),
    ],
)
def test_bad_specs_are_refused(spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tff.jax_computation(lambda x: x, (F32, [None, 3]), polymorphic_shapes=spec)


def test_result_sizes_may_be_any_expression(engine):
    def function(x):
        return x[::2], jnp.outer(x, x).ravel(), x[:2], x[1:], jnp.zeros(x.shape[0] % 3)

    computation = tff.jax_computation(function, VECTOR)
    for size in (1, 5):
        assert_same(computation(ramp(size)), jax.jit(function)(ramp(size)))


def test_a_symbolic_computation_calls_another(engine):
    inner = tff.jax_computation(lambda x: jnp.concatenate([x, x]) * x.shape[0], VECTOR)
    noisy = tff.jax_computation(lambda x: x + jax.random.normal(jax.random.key(0), x.shape), VECTOR)
    outer = tff.jax_computation(lambda x: noisy(inner(inner(x))) + inner(ramp(2)).sum(), VECTOR)
    expected = np.tile(ramp(3), 4) * 18 + jax.random.normal(jax.random.key(0), (12,)) + 0.5
    assert_same(outer(ramp(3)), expected)


def sgd(weights, b):
    return weights - 0.1 * (b["x"].T @ (b["x"] @ weights - b["y"])) / b["y"].shape[0]


@pytest.fixture(scope="module")
def train():
    step = tff.jax_computation(sgd, (F32, [3]), BATCH)
    return tff.federated_computation(
        lambda w, data: tff.sequence_reduce(data, tff.federated_broadcast(w), step),
        server((F32, [3])),
        clients(tff.SequenceType(BATCH)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(
    "sizes", [[[4, 4, 1], [], [2], [4, 1, 4, 1], [4], [4, 1]], [[], []], [range(1, 11), [1]]]
)
def test_short_batches_need_no_padding(train, sizes, resident, strategy):
    data = [[batch(size) for size in client] for client in sizes]
    expected = [np.ones(3, F32)] * len(data)
    for client, batches in enumerate(data):
        for each in batches:
            expected[client] = sgd(expected[client], each)
    given = tff.ClientArray(data, tff.SequenceType(BATCH)) if resident else data
    with tff.create_local_execution_context(**STRATEGIES[strategy]):
        assert_same(train(np.ones(3, F32), given), expected, rtol=1e-4)


def test_each_distinct_shape_compiles_once(train, engine):
    def run(*sizes):
        return train(np.ones(3, F32), [[batch(size) for size in client] for client in sizes])

    run([4, 4, 3], [4], [4, 2])
    with count_compiles() as compiles:
        run([4, 2], [4, 4, 4, 4, 3], [3, 4], [4, 4], [4, 4, 2])
    assert not compiles


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("keep_on_device", [False, True])
def test_clients_hold_tensors_of_different_lengths(strategy, keep_on_device):
    @tff.federated_computation(clients(VECTOR), clients(tff.SequenceType(VECTOR)))
    def program(xs, sequences):
        twice = tff.jax_computation(lambda x: jnp.tile(x, 2))
        doubled = tff.federated_map(twice, xs)
        total = tff.federated_sum(tff.federated_map(tff.jax_computation(jnp.sum), doubled))
        divide = tff.jax_computation(lambda x, y: x / y)
        shares = tff.federated_map(divide, (doubled, tff.federated_broadcast(total)))
        return shares, tff.sequence_map(twice, sequences)

    xs = [F32([1, 2]), F32([3]), F32([1, 3]), F32([0, 0, 0])]
    options = {"keep_on_device": keep_on_device, **STRATEGIES[strategy]}
    for sequences in ([[x] * 2 for x in xs[:3]] + [[]], [xs] * 4):
        with tff.create_local_execution_context(**options):
            shares, mapped = program(xs, sequences)
        assert_same(list(shares), [np.tile(x, 2) / 20 for x in xs])
        assert_same(list(mapped), [[np.tile(x, 2) for x in each] for each in sequences])


def test_the_state_of_a_reduction_may_grow(engine):
    join = tff.jax_computation(lambda a, b: jnp.concatenate([a, b]), VECTOR, VECTOR)
    program = tff.federated_computation(
        lambda s: tff.sequence_reduce(s, F32([0]), join), clients(tff.SequenceType(VECTOR))
    )
    assert_same(program([[[1], [2, 3]], []]), [F32([0, 1, 2, 3]), F32([0])])
