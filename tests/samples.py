"""The program in `data/saved`. `python tests/samples.py` adds a sample for this JAX version.

Never replace or remove a sample: each stands for files that users have stored.
"""

import jax
import jax.numpy as jnp
import numpy as np

import tff_jax as tff
from helpers import DATA, assert_same, clients, server

F32 = np.float32


def step(model, x):
    """Has a symbolic dimension, a loop, a convolution, a custom call and a stopped gradient."""
    smooth = jnp.convolve(model["w"], jnp.array([0.25, 0.5, 0.25]), "same")
    hidden = jax.lax.scan(lambda h, row: (jnp.tanh(h + row), None), smooth, x)[0]
    solved = jnp.linalg.solve(x.T @ x + jnp.eye(3), hidden)
    return {"w": model["w"] - solved, "b": model["b"] * jax.lax.stop_gradient(model["b"])}


def draw(key, count):
    key, use = jax.random.split(key)
    return key, jax.random.normal(use, (2,)) * count


def define():
    model = {"w": (F32, [3]), "b": F32}
    data = tff.SequenceType((F32, [None, 3]))

    @tff.federated_computation(server(model), clients(data), jax.random.key(0))
    def sample(model, data, key):
        local = tff.jax_computation(step, differentiable=True)
        trained = tff.sequence_reduce(data, tff.federated_broadcast(model), local)
        return tff.federated_mean(trained), tff.jax_computation(draw)(key, 3), "done"

    return sample


MODEL = {"w": F32([1, -2, 3]), "b": F32(1.5)}
ROWS = np.arange(15, dtype=F32).reshape(5, 3) / 10
CLIENTS = [[ROWS[:3], ROWS[3:]], [ROWS[:1]]]


def total(model):
    return sum(map(jnp.sum, model.values()))


@jax.jit
def expected(model, key):
    """Returns the sample's mean, its draw and the gradient of its mean, from plain JAX."""

    def mean(model):
        first = step(step(model, CLIENTS[0][0]), CLIENTS[0][1])
        second = step(model, CLIENTS[1][0])
        return jax.tree.map(lambda a, b: (a + b) / 2, first, second)

    return mean(model), draw(key, 3), jax.grad(lambda m: total(mean(m)))(model)


def check_sample(computation, rtol=1e-4):
    key = jax.random.key(4)
    result = computation(MODEL, CLIENTS, key)
    gradient = jax.grad(lambda model: total(computation(model, CLIENTS, key)[0]))(MODEL)

    mean, drawn, expected_gradient = expected(MODEL, key)
    assert_same(result, (mean, drawn, "done"), rtol, 1e-5)
    assert_same(gradient, expected_gradient, rtol, 1e-5)


if __name__ == "__main__":
    path = DATA / "saved" / f"v1-jax-{jax.__version__}.tffjax"
    if not path.exists():
        tff.save(define(), path)
