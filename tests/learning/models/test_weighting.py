"""Class weights, example weights and labels that don't count, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.utils.class_weight import compute_class_weight

from helpers import assert_same
from tff_jax import aggregators, data, learning

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 2, 4)).astype("f")
START = RNG.normal(size=(4, 3)).astype("f")
Y = np.sort(RNG.choice([-100, 0, 0, 1, 2], (23, 2)), axis=0)  # The first client has only -100.
OWNERS = np.repeat([0, 1, 2, 3], [2, 13, 1, 7])
OF_EXAMPLES = RNG.random(23).astype("f") * 4
OF_CLASSES = np.array([0.5, 9, 2])
entropy = optax.softmax_cross_entropy_with_integer_labels


def masked_mean(logits, y):
    return (entropy(logits, jnp.maximum(y, 0)) * (y != -100)).sum() / (y != -100).sum()


@jax.jit
@jax.value_and_grad
def central(w):
    weights = OF_EXAMPLES[:, None] * OF_CLASSES[np.maximum(Y, 0)] * (Y != -100)
    return (weights * entropy(X @ w, np.maximum(Y, 0))).sum() / weights.sum()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, entropy, masked_mean], ids=["default", "optax", "a mean"])
def test_a_round_of_fed_sgd_follows_the_central_weighted_gradient(loss):
    clients = data.from_arrays({"x": X, "y": Y, "example_weight": OF_EXAMPLES}, OWNERS)
    model = learning.from_jax(lambda w, x: x @ w, START, loss=loss, class_weights=OF_CLASSES)
    result = learning.train(learning.fed_sgd(model, clients.batch_type(5), 1.0), clients, 1)
    value, gradient = jax.device_get(central(START))
    assert_same(result.weights, START - gradient, atol=1e-5)
    (row,) = result.metrics
    counted = OF_EXAMPLES[:, None] * (Y != -100)
    assert (row["clients"], row["train_loss"]) == (3, pytest.approx(float(value), 1e-5))
    accuracy = np.average((X @ START).argmax(-1) == Y, weights=counted)
    assert row["train_accuracy"] == pytest.approx(accuracy, 1e-5)


def test_another_label_can_be_ignored_and_a_quantity_of_minus_100_counts():
    def loss(y, **options):
        model = learning.from_jax(lambda w, x: w * x, 0.0, loss=lambda o, y: abs(o - y), **options)
        return learning.evaluate(model, None, ([1.0, 1.0, 1.0], y))["loss"]

    assert (loss([-100, 1, 4]), loss([-1, 1, 3], ignore_label=-1)) == (35, 2)
    with pytest.raises(ValueError, match="ignore_label=-100"):  # These look like two classes.
        loss([-100, 1, 1])
    assert loss([-100, 1, 1], ignore_label=-100) == 1
    assert loss([-100, 1, 1], ignore_label=-1) == 34


def test_balanced_weights_are_scikit_learns_and_not_private():
    clients = data.from_arrays((X, Y), OWNERS)
    weights = learning.balanced_weights(clients)
    assert_same(
        np.array(weights), compute_class_weight("balanced", classes=np.arange(3), y=Y[Y >= 0])
    )
    model = learning.from_jax(lambda w, x: x @ w, START, class_weights=weights)
    with pytest.raises(ValueError, match="void the privacy guarantee"):
        learning.fed_avg(model, clients.batch_type(5), 1, aggregator=aggregators.gaussian(1, 1, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weights": [1, 2]}, "2 class weights for a model of 3"),
        ({"class_weights": {3: 2.0}}, "4 class weights"),
        ({"class_weights": [1, -2, 1]}, "A class weight must be"),
        ({"class_weights": "balanced"}, "balanced_weights"),
        ({"class_weights": [1, 2, 1], "loss": lambda o, y: entropy(o, y).sum(1)}, "each label"),
    ],
)
def test_weights_that_cannot_apply_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learning.evaluate(learning.from_jax(lambda w, x: x @ w, START, **options), None, (X, Y))


def test_a_table_can_have_weights_and_labels_that_do_not_count(tmp_path):
    (tmp_path / "t.csv").write_text("size,Visits,label\n1,2,4\n2,0.5,-100\n3,1,7\n")
    task = data.load(tmp_path / "t.csv", weight_column="visits", test_fraction=0)
    assert (task.classes, task.train.features["x"][1]) == ([4, 7], (1,))
    assert task.train[0]["y"].tolist() == [0, -100, 1]
    assert task.train[0]["example_weight"].tolist() == [2, 0.5, 1]
    with pytest.raises(ValueError, match="0 or more"):
        data.load(tmp_path / "t.csv", weight_column="label", label_column="size", test_fraction=0)
