"""Computations inside one another, and under `jax.jit`, `jax.vmap` and `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_jax as tff
from helpers import assert_same, clients, server

I32, F32 = np.int32, np.float32
VECTOR = tff.TensorType(F32, [None])
differentiable = tff.jax_computation(differentiable=True)


def reloaded(computation, folder):
    tff.save(computation, folder / "computation")
    return tff.load(folder / "computation")


def test_a_computation_calls_another(engine):
    square = tff.jax_computation(lambda x: x * x)
    noise = tff.jax_computation(lambda: jax.random.uniform(jax.random.key(1)))
    total = tff.federated_computation(tff.federated_sum, clients(F32))

    @tff.federated_computation(clients(F32))
    def program(xs):
        outer = tff.jax_computation(lambda x: total([square(square(x)), noise()]))
        return tff.federated_map(outer, xs)

    assert_same(program([2.0]), [16 + jax.random.uniform(jax.random.key(1))])


def test_jit_and_vmap(engine):
    @tff.federated_computation(server(F32), clients(tff.SequenceType(VECTOR)), clients(I32))
    def program(start, data, counts):
        step = tff.jax_computation(lambda total, x: total * 2 + x.sum())
        each = tff.sequence_reduce(data, tff.federated_broadcast(start), step)
        return each, tff.federated_mean(each, counts), tff.federated_secure_sum(counts, 5)

    def call(start, x):
        return program(start, [[x, x[:1], np.ones(2, F32)], [], [x]], [1, 1, 2])

    expected = [F32(24), F32(1), F32(5)], F32(35 / 4), I32(4)
    assert_same(jax.jit(call)(1.0, F32([1, 2])), expected)
    batched = jax.vmap(call, (0, None))(F32([1, 0]), F32([1, 2]))
    assert_same(batched[1], F32([35 / 4, 22 / 4]))


def test_jit_returns_mapped_sequences_and_selections(engine):
    @tff.federated_computation(clients((I32, [2])), server((F32, [3])), tff.SequenceType(F32))
    def program(keys, table, sequence):
        rows = tff.federated_select(keys, 2, table, tff.jax_computation(lambda t, k: t[k]))
        return rows, tff.sequence_map(tff.jax_computation(jnp.negative), sequence)

    result = jax.jit(program)(I32([[2, 0], [1, 1]]), F32([10, 20, 30]), F32([1, 2, 3]))
    assert result == ([[30, 10], [20, 20]], [-1, -2, -3])


def test_a_client_array_under_jit(engine):
    data = tff.ClientArray([[1.0, 2.0], [3.0], [9.0]], tff.SequenceType(F32))
    add = tff.jax_computation(lambda a, b: a + b)
    program = tff.federated_computation(
        lambda s, d: tff.federated_sum(tff.sequence_reduce(d, tff.federated_broadcast(s), add)),
        server(F32),
        data.type_signature,
    )
    assert jax.jit(lambda s: program(s, data[:2]))(10.0) == 26
    assert program(0.0, data) == 15


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_check_under_jit_is_still_an_error(engine):
    secure = tff.federated_computation(lambda x: tff.federated_secure_sum(x, 5), clients(I32))
    with pytest.raises(Exception, match="client 1 has an input"):
        jax.jit(secure)([1, 6]).block_until_ready()


def test_64_bits_under_jit_need_no_flag(engine):
    shift = tff.jax_computation(lambda n: n << 40, np.int64)
    program = tff.federated_computation(
        lambda xs: tff.federated_sum(tff.federated_map(shift, xs)), clients(np.int64)
    )
    assert_same(jax.jit(program)([1, 2]), np.int64(3 << 40))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, t: (straight_through(*x), *t))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * jax.lax.stop_gradient(x),
        lambda x: straight_through(3 * x),
        lambda x: reversed_gradient(x**2),
        lambda x: jnp.concatenate([x, x]),
        lambda x: jax.lax.scan(lambda c, v: (c * v, c), 1.0, x)[1],
    ],
)
@pytest.mark.parametrize("shape", [[3], [None]])
def test_gradients_are_those_of_plain_jax(function, shape, engine, tmp_path):
    computation = reloaded(
        tff.jax_computation(function, (F32, shape), differentiable=True), tmp_path
    )
    x = F32([0.3, 1.2, -2.0])
    loss = lambda f: lambda x: jnp.sin(f(x)).sum()  # noqa: E731
    assert_same(jax.grad(loss(computation))(x), jax.grad(loss(function))(x))


def test_gradients_with_integers_keys_and_unsorted_dicts(engine):
    def function(p, n, key):
        return {"z": p["w"] ** 2 * n + p["b"] * jax.random.normal(key), "n": n + 1, "a": p["w"]}

    def gradient(f):
        return jax.grad(lambda p: f(p, 3, jax.random.key(0))["z"])({"w": 2.0, "b": 1.0})

    assert_same(gradient(differentiable(function)), gradient(function))


def test_a_differentiable_computation_calls_another(engine):
    inner = tff.jax_computation(lambda x: jnp.concatenate([x, x * x]), VECTOR, differentiable=True)
    outer = tff.jax_computation(lambda x: inner(x).sum(), VECTOR, differentiable=True)
    assert_same(jax.grad(outer)(F32([1, 2])), F32([3, 5]))


def sgd(state, x):
    w, rate = state
    return w - rate * (w - x.mean()), rate


def plain_round(w, rate, data, weights):
    trained = []
    for batches in data:
        state = w, rate
        for x in batches:
            state = sgd(state, x)
        trained.append(state[0])
    trained = jnp.stack(trained)
    weights = jnp.stack(weights)
    return trained.mean(), trained @ weights / weights.sum(), (trained**2).sum()


def product_of_results(round):
    return lambda inputs: jnp.prod(jnp.stack(round(*inputs)))


plain_gradient = jax.jit(jax.grad(product_of_results(plain_round)))


@pytest.fixture(scope="module")
def federated_round(tmp_path_factory):
    """The same as `plain_round`, after it was saved and loaded."""

    @tff.federated_computation(
        server(F32), server(F32), clients(tff.SequenceType(VECTOR)), clients(F32)
    )
    def one_round(w, rate, data, weights):
        start = tff.federated_zip((tff.federated_broadcast(w), tff.federated_broadcast(rate)))
        trained = tff.sequence_reduce(data, start, differentiable(sgd))[0]
        squares = tff.federated_map(differentiable(jnp.square), trained)
        mean = tff.federated_mean(trained)
        return mean, tff.federated_mean(trained, weights), tff.federated_sum(squares)

    return reloaded(one_round, tmp_path_factory.mktemp("round"))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_gradients_flow_through_a_federated_round(federated_round, transform, engine):
    data = [[F32([1, 2]), F32([5])], [], [F32([3, 4])], [F32([0, 1])]]
    inputs = F32(0.5), F32(0.3), data, list(F32([1, 2, 3, 4]))
    actual = transform(product_of_results(federated_round))(inputs)
    assert_same(actual, plain_gradient(inputs), rtol=1e-4)


def test_without_the_option_the_error_says_to_add_it(engine):
    square = tff.jax_computation(jnp.square, F32)
    program = tff.federated_computation(
        lambda xs: tff.federated_sum(tff.federated_map(square, xs)), clients(F32)
    )
    for function in (square, lambda x: program([x, x])):
        with pytest.raises(TypeError, match="Add differentiable=True"):
            jax.grad(function)(1.0)


def test_a_result_that_the_gradient_does_not_use_needs_no_option(engine):
    metric = tff.jax_computation(jnp.square, F32)
    assert jax.grad(lambda x: (3 * x, metric(x)), has_aux=True)(2.0) == (3, 4)
