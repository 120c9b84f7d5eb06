"""Models that give probabilities, where logits are expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.nn import log_softmax, sigmoid, softmax
from sklearn import metrics as sk

from tff_jax import data, learning
from tff_jax.learning.models.objectives import endings, losses

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(45, 3)).astype("f")
LABELS = (LOGITS + RNG.normal(size=(45, 3))).argmax(axis=1)

PROBABILITIES = {
    "sigmoid": sigmoid,
    "softmax": softmax,
    "expit": jax.scipy.special.expit,
    "a sigmoid by hand": lambda x: 1 / (1 + jnp.exp(-x)),
    "another": lambda x: jnp.exp(x) / (jnp.exp(x) + 1),
    "a softmax by hand": lambda x: jnp.exp(x) / jnp.exp(x).sum(axis=1)[:, None],
    "from logs": lambda x: jnp.exp(log_softmax(x)),
    "one column": lambda x: softmax(x)[:, 1],
    "chosen columns": lambda x: softmax(x)[:, np.array([2, 0])],
    "both sides": lambda x: jnp.stack([1 - sigmoid(x[:, 0]), sigmoid(x[:, 0])], axis=1),
    "clipped": lambda x: jnp.clip(sigmoid(x), 1e-7, 1 - 1e-7).ravel(),
    "narrow": lambda x: sigmoid(x.astype(jnp.bfloat16)).astype(jnp.float32),
    "nested": jax.jit(jax.checkpoint(jax.vmap(softmax))),
    "in a loop": lambda x: jax.lax.map(sigmoid, x),
}
OTHERS = {
    "the inputs": lambda x: x,
    "log_softmax": log_softmax,
    "a logarithm": lambda x: jnp.log(softmax(x)),
    "a hidden sigmoid": lambda x: sigmoid(x) @ jnp.ones((3, 2)),
    "attention": lambda x: softmax(x @ x.T) @ x,
    "a gate": jax.nn.silu,
    "scaled": lambda x: 8 * sigmoid(x) - 4,
    "a rate": jnp.exp,
    "one column of several": lambda x: jnp.hstack([sigmoid(x), x]),
    "at least the inputs": lambda x: jnp.maximum(sigmoid(x), x),
    "one branch": lambda x: jax.lax.cond(x.sum() > 0, sigmoid, lambda x: x, x),
    "beside logits": lambda x: (x, softmax(x)),
}


@pytest.mark.parametrize("name", PROBABILITIES | OTHERS)
def test_an_ending_is_told_from_its_operations(name):
    def outputs():
        return (PROBABILITIES | OTHERS)[name](jnp.asarray(LOGITS))

    assert endings.are_probabilities(outputs) == (name in PROBABILITIES)


def test_a_sigmoid_is_measured_as_a_probability_in_training_and_testing():
    x = LOGITS[:, 0]
    y = LABELS == 0
    chances = scipy.special.expit(x)
    clients = data.from_arrays((x, y), np.arange(45) % 4)
    expected = {
        "precision": sk.precision_score(y, chances > 0.5),
        "perplexity": np.exp(sk.log_loss(y, chances)),
    }
    model = learning.from_jax(
        lambda w, x: sigmoid(w * x), 1.0, loss=lambda p, y: (p - y) ** 2, metrics=list(expected)
    )
    algorithm = learning.fed_avg(model, clients.batch_type(8), 0.0)
    (row,) = learning.train(algorithm, clients, 1, test=clients, progress=False).metrics
    for name, value in expected.items():
        assert [row[f"train_{name}"], row[f"test_{name}"]] == pytest.approx([value] * 2, 1e-5)


def test_a_softmax_only_outside_training_is_noticed():
    def apply(w, x, training):
        return w * x if training else softmax(w * x)

    model = learning.from_jax(apply, 1.0)
    clients = data.from_arrays((LOGITS, LABELS))
    learning.fed_avg(model, clients.batch_type(8), 0.1)
    got = learning.evaluate(model, None, clients, metrics="perplexity")
    expected = sk.log_loss(LABELS, scipy.special.softmax(LOGITS, 1))
    assert [got["loss"], got["perplexity"]] == pytest.approx([expected, np.exp(expected)], 1e-5)


def test_the_default_loss_applies_no_second_softmax():
    clients = data.from_arrays((LOGITS, LABELS))
    model = learning.from_jax(lambda w, x: softmax(w * x), 1.0)
    algorithm = learning.fed_avg(model, clients.batch_type(len(LABELS)), 0.5)
    result = learning.train(algorithm, clients, 1, progress=False)
    chances = scipy.special.softmax(LOGITS, 1)
    errors = chances - np.eye(LOGITS.shape[1])[LABELS]
    gradient = (errors * LOGITS).sum(axis=1).mean()
    assert result.metrics[0]["train_loss"] == pytest.approx(sk.log_loss(LABELS, chances), 1e-5)
    assert result.weights == pytest.approx(1 - 0.5 * gradient, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_probability_of_zero_has_a_finite_loss_and_gradient(dtype):
    def loss(x):
        return losses.cross_entropy(losses.as_logits(softmax(x)), np.array([1])).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(np.array([[500, -500]], jnp.dtype(dtype)))
    assert 9 < float(value) < np.inf
    assert np.isfinite(np.float32(gradient)).all()
