"""Mixed precision, against plain JAX with the casts written out."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

from helpers import assert_same, product_dtypes
from learning_helpers import without_plots
from tff_jax import data, learning

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("precision")]

F32 = np.float32
BF16 = jnp.bfloat16
RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 6, 6, 2)).astype(F32)
Y = (X[..., 0].mean((1, 2)) > 0).astype(np.int32)
IMAGES = data.from_arrays((X, Y), np.arange(24) % 3)
KERNELS = {"conv": RNG.normal(0, 0.3, (3, 3, 2, 4)), "dense": RNG.normal(0, 0.5, (4, 2))}


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def plain(p, x):
    return jnp.tanh(convolve(x, p["conv"])).mean((1, 2)) @ p["dense"]


def with_constants(p, x):
    """The float32 mean widens `x`, and `lax` refuses to convolve that with a narrow kernel."""
    rows = jnp.tanh(convolve(x - F32([0.1, -0.1]), p["conv"])).mean(2).swapaxes(0, 1)
    step = lambda total, row: (total + jax.nn.relu(row @ p["dense"]), None)  # noqa: E731
    return lax.scan(step, jnp.zeros((len(x), 2)), rows)[0]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(nn.Conv(4, (3, 3))(x * np.ones(2, F32)))
        return nn.Dense(2)(nn.Conv(4, (3, 3))(jnp.tanh(x)).mean((1, 2)))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(2, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dense = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.dense(jnp.tanh(self.norm(self.conv(x))).mean((1, 2)))


class Equinox(eqx.Module):
    layers: list

    def __init__(self, key):
        norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
        self.layers = [eqx.nn.Conv2d(6, 4, 1, key=key), norm, eqx.nn.Conv2d(4, 2, 1, key=key)]

    def __call__(self, x, state):
        x, state = self.layers[1](self.layers[0](x), state)
        return self.layers[2](jnp.tanh(x)).mean((1, 2)), state


KEY = jax.random.key(0)
# Compiled whole, since each of their many small operations would be compiled by itself.
first_linen = jax.jit(lambda: Linen().init(KEY, X, False))
first_nnx = nnx.jit(lambda: Nnx(nnx.Rngs(0)))
first_equinox = eqx.filter_jit(lambda: eqx.nn.make_with_state(Equinox)(KEY))
MODELS = {
    "jax": lambda **options: learning.from_jax(plain, KERNELS, **options),
    "constants": lambda **options: learning.from_jax(with_constants, KERNELS, **options),
    "linen": lambda **options: learning.from_flax(Linen(), first_linen(), **options),
    "nnx": lambda **options: learning.from_flax(first_nnx(), **options),
    "equinox": lambda **options: learning.from_equinox(*first_equinox(), **options),
}


@functools.cache
def fed_avg(name, compute_dtype=None):
    # Equinox's batch norm is compiled for each length that a batch could have.
    batch_type = IMAGES.batch_type(2 if name == "equinox" else 4)
    model = MODELS[name](compute_dtype=compute_dtype)
    return learning.fed_avg(model, batch_type, "lr", rates={"lr": 0.1})


def train(algorithm, rounds=3, dataset=IMAGES, **options):
    return learning.train(algorithm, dataset, rounds, progress=False, **options)


@pytest.mark.parametrize("name", MODELS)
def test_products_are_narrow_and_all_that_is_kept_is_float32(name):
    wide = fed_avg(name)
    narrow = fed_avg(name, BF16)
    expected = train(wide, test=IMAGES)
    result = train(narrow, test=IMAGES)
    assert (product_dtypes(wide.next), product_dtypes(narrow.next)) == ({"f32"}, {"bf16"})
    assert narrow.next.type_signature == wide.next.type_signature
    assert_same(result.state, expected.state, rtol=0.03, atol=0.01)
    assert_same(result.metrics[-1]["test_loss"], expected.metrics[-1]["test_loss"], rtol=0.03)


def test_a_step_is_jaxs_own_with_the_casts_written_out():
    def loss(p):
        logits = plain(*jax.tree.map(lambda a: a.astype(BF16), (p, X[:4]))).astype(F32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, Y[:4]).mean()

    start = jax.tree.map(F32, KERNELS)
    one_batch = data.from_arrays((X[:4], Y[:4]))
    trained = train(fed_avg("jax", BF16).varied(lr=1.0), 1, one_batch, shuffle=False).weights
    for name, gradient in jax.jit(jax.grad(loss))(start).items():
        rounding = 2**-7 * float(np.abs(gradient).max())  # XLA may skip a rounding where it fuses.
        assert_same(start[name] - trained[name], gradient, atol=rounding)


def test_updates_too_small_for_bfloat16_add_up():
    def weight(**options):
        ones = data.from_arrays((np.ones((400, 1), F32), np.zeros(400, F32)))
        start = np.ones(1, BF16)
        model = learning.from_jax(lambda w, x: x @ w, start, loss=optax.l2_loss, **options)
        return train(learning.fed_avg(model, ones.batch_type(4), 1e-4), 1, ones).weights[0]

    assert weight() == 1
    assert weight(compute_dtype=BF16) == pytest.approx((1 - 1e-4) ** 100, rel=1e-4)


def test_integers_and_tables_of_positions_are_not_rounded():
    def apply(p, tokens):
        positions = jnp.arange(1001.0, 1003.0)[:, None] @ jnp.ones((1, 1))
        return p["table"][tokens] + (positions[:, 0] - 1001)

    table = np.zeros((1000, 2), F32)
    table[999] = 3, 0
    model = learning.from_jax(apply, {"table": table}, compute_dtype="bfloat16")
    found = learning.evaluate(model, None, (np.array([999]), np.array([0])))
    assert found["loss"] == pytest.approx(np.log(1 + np.exp(1 - 3)), rel=1e-5)


def test_a_run_resumes_only_in_its_own_precision(tmp_path):
    with without_plots():
        train(fed_avg("jax"), out=tmp_path)
        with pytest.raises(ValueError, match="compute_dtype was None and is now 'bfloat16'"):
            train(fed_avg("jax", BF16), out=tmp_path)
        assert len(train(fed_avg("jax", F32), rounds=4, out=tmp_path).metrics) == 4


@pytest.mark.parametrize(
    ("dtype", "message"), [(np.float16, "small gradients would vanish"), ("int8", "got int8")]
)
def test_other_dtypes_are_refused(dtype, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        MODELS["jax"](compute_dtype=dtype)
