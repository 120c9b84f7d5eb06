"""The translation of StableHLO to `lax`, and its rewrites, against the unchanged module."""

import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import tff_jax as tff
from helpers import FACTOR, WAYS, assert_same, at_clients, clients, server, unoptimized

pytestmark = pytest.mark.slow

F32 = np.float32


def assert_engines_agree(program, *args, **tolerance):
    """Compares each way of the compiled engine with the reference, whose result it returns."""
    with unoptimized(), tff.create_local_execution_context(engine="reference"):
        expected = program(*args)
    for way in WAYS.values():
        with way():
            assert_same(program(*args), expected, **tolerance)
    return expected


def plain_jit(function, *args):
    with unoptimized():
        return jax.jit(function)(*args)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(F32)


def integers(x):
    return (x * 100).astype(np.int32)


def seeded(x, impl="threefry2x32"):
    return jax.random.key(integers(x)[0, 0], impl=impl)


UNARY = "abs cbrt ceil cos exp expm1 floor log log1p negative round sign sin sqrt tan tanh isfinite"
ROWS = np.array([2, 0, 2, 9, -1])

# Each of these has a rule for every operation in it, so it is vectorized throughout.
TRANSLATED = {
    "unary": lambda x: [getattr(jnp, name)(x) for name in UNARY.split()],
    "special": lambda x: [
        lax.erf(x),
        lax.rsqrt(x),
        jax.nn.gelu(x),
        jnp.arcsinh(x),
        lax.round(x * 8),
    ],
    "binary": lambda x: [
        x / x[0],
        x % 0.3,
        jnp.arctan2(x, x[1]),
        x ** x[2],
        lax.clamp(0.0, x, 0.5),
    ],
    "integer": lambda x: [
        (n := integers(x)) // 7,
        *(n % 7, n << 2, n >> 1, ~n ^ 5, n.astype(np.uint8) >> 1, lax.clz(n)),
        *(lax.population_count(n), lax.bitcast_convert_type(x, np.uint8), (n > 0) | (n < -50)),
    ],
    "layout": lambda x: [
        *(x.T, x[::-1, 1::2], jnp.tile(x, 2), x.reshape(2, -1), jnp.tril(x), x * np.arange(6)),
        *(lax.pad(x, F32(7), [(1, -1, 1), (0, 2, 0)]), x.astype(jnp.bfloat16) + 1),
    ],
    "reductions": lambda x: [
        x.sum(0),
        x.max(),
        x.prod(1),
        (x > 0).all(0),
        x.argmax(1),
        x.cumsum(0),
    ],
    "products": lambda x: [
        x @ x.T,
        jnp.einsum("ab,ac->acb", x, x),
        jnp.dot(x, x.T, precision="highest"),
    ],
    "gather": lambda x: [
        *(x[ROWS], x[:, integers(x[0]) % 6], jnp.take_along_axis(x, x.argmax(1)[:, None], 1)),
        lax.dynamic_slice(x, (integers(x)[0, 0], 1), (2, 3)),
    ],
    "scatter": lambda x: [
        *(x.at[ROWS].add(1), x.at[ROWS].max(x[0]), x.at[ROWS].min(0), x.at[ROWS[:2]].multiply(2)),
        x.at[integers(x)[0, 0] % 6].set(5),
        lax.dynamic_update_slice(x, x[:2, :2], (integers(x)[0, 0], 1)),
    ],
    "control": lambda x: [
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lax.switch(integers(x)[0, 1] % 3, [jnp.sin, jnp.cos, jnp.tanh], x),
        lax.while_loop(lambda y: jnp.abs(y[0, 0]) < 50, lambda y: 2 * y, x),
        lax.scan(lambda c, row: (c / 2 + row, c), x[0], x, reverse=True),
    ],
    "random": lambda x: [jax.random.normal(seeded(x), (5,)), jax.random.bernoulli(seeded(x), x)],
    "checkpoint": jax.grad(lambda x: jax.checkpoint(jnp.sin)(x).sum()),
}
AS_STORED = {
    "sort": lambda x: [jnp.sort(x), jnp.argsort(x, axis=0), lax.top_k(x, 2)],
    "linalg": lambda x: [jnp.linalg.cholesky(x @ x.T + np.eye(4)), jnp.linalg.svd(x)[1]],
    "fft": lambda x: [jnp.fft.fft(x), jnp.fft.rfft(x).real],
    "rbg": lambda x: jax.random.bits(seeded(x, "rbg"), (4,)),
    "float8": lambda x: x.astype(jnp.float8_e4m3fn).astype(F32),
    "scatter": lambda x: x.at[ROWS[:2]].apply(jnp.sin),
}


@pytest.mark.parametrize("name", TRANSLATED)
def test_translated_operations(name, caplog):
    values = [normal(seed, 4, 6) for seed in range(3)]
    with caplog.at_level(logging.DEBUG, "tff_jax"):
        results = assert_engines_agree(at_clients(TRANSLATED[name], values[0]), values)
    assert_same(results[0], plain_jit(TRANSLATED[name], values[0]), atol=1e-5)
    assert not [record.message for record in caplog.records if record.name == "tff_jax"]


@pytest.mark.parametrize("name", AS_STORED)
def test_other_operations_run_as_stored(name, caplog):
    values = [normal(seed, 4, 6) for seed in range(3)]
    with caplog.at_level(logging.DEBUG, "tff_jax"):
        results = assert_engines_agree(at_clients(AS_STORED[name], values[0]), values)
    assert_same(results[0], plain_jit(AS_STORED[name], values[0]))
    assert "as stored" in caplog.text


@pytest.mark.parametrize(
    ("function", "looped"),
    [
        (AS_STORED["sort"], None),
        (AS_STORED["fft"], None),
        (AS_STORED["rbg"], "rng_bit_generator"),
        (lambda x: jnp.linalg.qr(x)[1], "geqrf"),
        (lambda x: lax.approx_max_k(x, 2), "a whole module"),
    ],
    ids=["sort", "fft", "rbg", "qr", "approx_max_k"],
)
def test_profile_names_what_a_group_does_one_client_at_a_time(function, looped):
    values = [normal(seed, 4, 6) for seed in range(4)]
    with tff.create_local_execution_context(group_size=2):
        report = tff.profile(at_clients(function, values[0]), values)
    named = report.partition("in a loop over a group's clients: ")[2].partition("\n")[0]
    assert looped in named if looped else not named


def test_an_operation_with_an_attribute_that_its_rule_does_not_know_runs_as_stored():
    def function(x):
        return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)

    values = [normal(seed, 4) for seed in range(4)]
    program = at_clients(function, values[0])
    with tff.create_local_execution_context(group_size=2):
        assert "a group's clients: exponential" in tff.profile(program, values)
        assert_same(program(values), list(np.exp(values)))


class Everything(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(7, 8)(tokens)
        x = nn.max_pool(nn.relu(nn.GroupNorm(2)(nn.Conv(8, (3,))(x))), (2,), (2,))
        x = nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        x = nn.RNN(nn.GRUCell(4))(nn.Dropout(0.2, deterministic=False)(x))
        return nn.Dense(3)(nn.avg_pool(x, (2,))[:, -1])


def test_a_real_model_is_translated_throughout(caplog):
    tokens = np.arange(12).reshape(2, 6) % 7
    params = plain_jit(Everything().init, jax.random.key(0), tokens)
    optimizer = optax.adam(0.01, eps=1e-3)

    def step(tokens):
        def loss(params):
            logits = Everything().apply(params, tokens, rngs=jax.random.key(tokens.sum()))
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 0] % 3).mean()

        return optimizer.update(jax.grad(loss)(params), optimizer.init(params))

    with caplog.at_level(logging.DEBUG, "tff_jax"):
        assert_engines_agree(
            at_clients(step, tokens), [tokens, tokens[::-1], tokens // 2], atol=1e-5
        )
    assert not [record.message for record in caplog.records if record.name == "tff_jax"]


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([1, 2, 2, 3]))
    each = lambda strategy: draw(st.tuples(*[strategy] * rank))  # noqa: E731
    groups, inputs, outputs = draw(
        st.sampled_from([(1, 1, 8), (1, 3, 16), (1, 9, 4), (2, 4, 6), (8, 8, 8), (2, 2, 8)])
    )
    spatial = "DHW"[-rank:]
    layouts = draw(
        st.sampled_from([(f"N{spatial}C", f"{spatial}IO"), (f"NC{spatial}", f"OI{spatial}")])
    )
    sizes = {"N": 2, "C": inputs, **dict(zip(spatial, each(st.integers(7, 8))))}
    window = {"I": inputs // groups, "O": outputs, **dict(zip(spatial, each(st.integers(1, 3))))}
    options = {
        "window_strides": each(st.integers(1, 3)),
        "padding": each(st.tuples(st.integers(-1, 2), st.integers(0, 2))),
        "lhs_dilation": each(st.sampled_from([1, 1, 2])),
        "rhs_dilation": each(st.integers(1, 2)),
        "dimension_numbers": (*layouts, layouts[0]),
        "feature_group_count": groups,
    }
    return [sizes[axis] for axis in layouts[0]], [window[axis] for axis in layouts[1]], options


@settings(max_examples=30 * min(FACTOR, 4))  # More would pass the limit on one test's time.
@given(convolutions())
def test_generated_convolutions_and_their_gradients(case):
    x_shape, kernel_shape, options = case

    def function(pair):
        y, pullback = jax.vjp(lambda x, w: lax.conv_general_dilated(x, w, **options), *pair)
        return y, pullback(jnp.cos(y))

    values = [(normal(seed, *x_shape), normal(seed + 9, *kernel_shape)) for seed in range(3)]
    assert_engines_agree(at_clients(function, values[0]), values, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding"),
    [
        ((2, 6, 6, 3), (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        ((2, 7, 5, 3), (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        ((2, 7, 5, 3), (1, 2, 2, 1), (1, 2, 2, 1), "SAME"),
        ((2, 3, 7, 7), (1, 1, 3, 3), (1, 1, 2, 2), "SAME"),
        ((2, 9, 3), (1, 3, 1), (1, 1, 1), "VALID"),
        ((2, 9, 3), (1, 2, 1), (1, 4, 1), "VALID"),
        ((4, 4, 4), (2, 2, 2), (2, 2, 2), "VALID"),
        ((12, 12), (6, 6), (6, 6), "VALID"),
        ((2, 2), (3, 1), (1, 1), "VALID"),
    ],
)
def test_pooling_breaks_ties_as_the_original_does(shape, window, strides, padding):
    def with_gradient(x, combine, initial):
        def pool(x):
            return lax.reduce_window(x, initial, combine, window, strides, padding)

        y, pullback = jax.vjp(pool, x)
        return y, pullback(jnp.arange(1.0, y.size + 1).reshape(y.shape))

    def function(x):
        return {"max": with_gradient(x, lax.max, -np.inf), "min": with_gradient(x, lax.min, np.inf)}

    choices = np.random.default_rng(0).choice
    values = [
        choices(F32([0, 1]), shape),
        np.zeros(shape, F32),
        choices(F32([0, -0.0, 1, np.nan, np.inf, -np.inf]), shape),
    ]
    assert_engines_agree(at_clients(function, values[0]), values, rtol=0, atol=0)


def test_dilated_and_average_pooling_are_left_as_they_are():
    def function(x):
        dilated = lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 2), "SAME", None, (2, 1))
        return dilated, lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 2), "VALID")

    values = [normal(seed, 6, 6) for seed in range(3)]
    assert_engines_agree(at_clients(function, values[0]), values)


@pytest.mark.parametrize("batch", [1, 10, 21, None])
@pytest.mark.parametrize("outputs", [3, 20])
def test_dense_training_matches_numpy(batch, outputs):
    def step(w, x):
        return w - 0.01 * jax.grad(lambda w: 0.5 * jnp.sum((x @ w) ** 2))(w)

    start = normal(0, 64, outputs)
    data = [[normal(n, batch or n + 1, 64) / 4 for n in range(length)] for length in (3, 0, 1)]

    @tff.federated_computation(server(start), clients(tff.SequenceType((F32, [batch, 64]))))
    def program(w, data):
        trained = tff.sequence_reduce(data, tff.federated_broadcast(w), tff.jax_computation(step))
        return trained, tff.federated_mean(trained)

    expected = [start] * 3
    for client, batches in enumerate(data):
        for x in batches:
            expected[client] = expected[client] - F32(0.01) * x.T @ (x @ expected[client])
    results = assert_engines_agree(program, start, data, atol=1e-5)
    assert_same(results, (expected, np.mean(expected, axis=0)), atol=1e-5)
