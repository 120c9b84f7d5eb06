"""Metrics against scikit-learn, and what becomes of users' own functions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as sk

import metric_cases
from tff_jax import data, learning
from tff_jax.learning.models.objectives import losses

RNG = np.random.default_rng(0)
SCORES = RNG.normal(size=45).astype("f")
TARGETS = SCORES + RNG.normal(size=45).astype("f")
LABELS = (TARGETS > 0.5).astype(np.int32)


def squared(outputs, y):
    return (outputs - y) ** 2


def measured(outputs, y, loss=lambda outputs, y: outputs * 0, size=None, **options):
    model = learning.from_jax(lambda w, x: w * x, 1.0, loss=loss, **options)
    return learning.evaluate(model, None, (outputs, y), batch_size=size)


@pytest.mark.slow
@pytest.mark.parametrize("name", metric_cases.NAMES)
def test_each_built_in_metric_is_scikit_learns(name):
    metric_cases.check(name)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.01, 0), (300, 0), (1, -9)])
def test_the_resolution_of_auc(scale, shift):
    rng = np.random.default_rng(1)
    y = rng.random(20_000) < 0.1
    scores = np.float32((rng.normal(size=len(y)) + 2 * y) * scale + shift)
    got = learning.evaluate(RANKER, None, (scores, y))
    assert got["roc_auc"] == pytest.approx(sk.roc_auc_score(y, scores), abs=1e-5)
    assert got["average_precision"] == pytest.approx(
        sk.average_precision_score(y, scores), abs=1e-3
    )


RANKER = learning.from_jax(lambda w, x: w * x, 1.0, loss=squared, metrics=metric_cases.RANKING)


def test_probabilities_ties_and_broken_inputs():
    chances = np.round(1 / (1 + np.exp(-SCORES)), 1)
    chances[:2] = 0, 1
    given = {name: learning.builtin_metric(name, probabilities=True) for name in ("AUC", "f1")}
    model = learning.from_jax(lambda w, x: w * x, 1.0, loss=squared, metrics=given)
    got = learning.evaluate(model, None, (chances, LABELS))
    assert got["AUC"] == pytest.approx(sk.roc_auc_score(LABELS, chances))
    assert got["f1"] == pytest.approx(sk.f1_score(LABELS, chances > 0.5))
    for outputs, y in (SCORES, LABELS), (chances * np.nan, LABELS), (chances, 2 * LABELS - 1):
        got = learning.evaluate(model, None, (outputs, y))
        assert np.isnan([got["AUC"], got["f1"]]).all()


@pytest.mark.parametrize(
    ("outputs", "y", "metric", "message"),
    [
        (np.eye(2), np.eye(2), "f1", "argmax of one-hot"),
        (np.eye(2), [0, 1], "rmse", "needs a regression"),
        (np.zeros((1, 5000)), [0], "confusion_matrix", "the limit is"),
        (SCORES, LABELS, "f2", "The built-in ones are"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused(outputs, y, metric, message):
    with pytest.raises(ValueError, match=message):
        measured(outputs, y, metrics=metric)


def test_a_metric_of_ones_own():
    def sums(scores, y, weights):
        hits = weights * (scores > 0)
        return {"both": (hits * y).sum(), "either": ((hits + weights * y) > 0).sum()}

    jaccard = learning.Metric(sums, lambda total: total["both"] / total["either"])
    got = measured(SCORES[:, None], LABELS, metrics={"jaccard": jaccard})["jaccard"]
    assert got == pytest.approx(sk.jaccard_score(LABELS, SCORES > 0))


@pytest.mark.parametrize(
    "sums",
    [lambda o, y, w: (o * y).sum(), lambda o, y, w: (w * o).mean(), lambda o, y, w: (w * o).max()],
    ids=["unweighted", "a mean", "a maximum"],
)
def test_statistics_that_do_not_add_up_are_refused(sums):
    with pytest.raises(ValueError, match="don't add up"):
        measured(SCORES, LABELS, metrics={"mine": learning.Metric(sums, lambda total: total)})


def class_weighted(scores, y):
    weights = jnp.where(y == 1, 9.0, 1.0)
    return (weights * optax.sigmoid_binary_cross_entropy(scores, y)).sum() / weights.sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda s, y: ((s > 0) * y).sum() / ((s > 0).sum() + 1e-9),
        lambda s, y: ((s[:, None] > s[None]) * y[:, None] * (1 - y[None])).mean(),
        lambda s, y: squared(s, y).mean() ** 0.5,
        lambda s, y: squared(s, y).sum(),
        lambda s, y: jnp.corrcoef(s, y)[0, 1],
        class_weighted,
    ],
    ids=["precision", "pairs", "rmse", "sum", "correlation", "class weights"],
)
def test_a_number_for_a_batch_that_is_no_mean_is_refused_with_the_way(function):
    with pytest.raises(ValueError, match=r"not a mean over its examples.*learning\.Metric"):
        measured(SCORES, LABELS, metrics={"mine": function})
    with pytest.raises(ValueError, match=r"not a mean over its examples.*class_weights="):
        measured(SCORES, LABELS, loss=function)


def test_a_mean_keeps_working_however_it_is_written():
    means = {
        "plain": lambda s, y: squared(s, y).mean(),
        "norm": lambda s, y: jnp.linalg.norm(s - y) ** 2 / len(y),
        "squeezed": lambda s, y: jnp.mean(squared(s.squeeze(), y.squeeze())),
        "constant": lambda s, y: 1 + jnp.log(s**2 + y**2).mean(),
    }
    got = measured(SCORES, TARGETS, metrics=means)
    for name, function in means.items():
        assert got[name] == pytest.approx(float(jax.jit(function)(SCORES, TARGETS)), 1e-5)


def test_a_function_that_only_real_data_shows_to_be_no_mean_gives_nan():
    def rare(scores, y):
        weights = jnp.where(y == 777, 9.0, 1.0)
        return (weights * scores).sum() / weights.sum()

    assert np.isnan(measured(SCORES, 777 * LABELS, metrics={"rare": rare})["rare"])


@pytest.mark.parametrize("column", ["outputs", "labels"])
def test_a_column_is_not_broadcast_against_a_row(column):
    outputs, y = (SCORES[:, None], TARGETS) if column == "outputs" else (SCORES, TARGETS[:, None])
    ways = {
        "optax": optax.squared_error,
        "mean": lambda o, y: squared(o, y).mean(),
        "by_row": lambda o, y: squared(o, y).reshape(len(o), -1).mean(1),
        "jitted": jax.jit(squared),
        "by_itself": lambda o, y: squared(o.ravel(), y.ravel()),
    }
    got = measured(outputs, y, squared, metrics=ways)
    expected = sk.mean_squared_error(TARGETS, SCORES)
    assert got == pytest.approx(dict.fromkeys([*ways, "loss"], expected) | {"examples": 45}, 1e-5)


def test_shapes_that_broadcast_only_by_the_batchs_size_are_refused():
    with pytest.raises(ValueError, match=r"mixes a batch's examples.*matching shapes"):
        measured(SCORES.reshape(15, 3), TARGETS[:15], squared, size=3)


def test_a_value_for_each_class_is_not_taken_for_one_for_each_example():
    with pytest.raises(ValueError, match=r"shape is \[3\] for any number.*learning\.Metric"):
        measured(SCORES.reshape(15, 3), TARGETS[:15], size=3, metrics={"m": lambda o, y: o.mean(0)})


def test_a_loss_may_compare_examples_on_purpose():
    def contrastive(z, y):
        return optax.softmax_cross_entropy_with_integer_labels(z @ z.T, jnp.arange(len(z)))

    z = SCORES.reshape(15, 3)
    got = measured(z, LABELS[:15], contrastive, size=15)["loss"]
    assert got == pytest.approx(np.asarray(jax.jit(contrastive)(z, None)).mean(), 1e-5)


def test_central_data_gets_no_clients_layers():
    clients = data.from_arrays((SCORES, TARGETS), np.arange(45) % 3)
    model = learning.from_jax(
        lambda p, x: p["w"] * x + p["b"], {"w": 1.0, "b": 0.0}, loss=squared, local="b"
    )
    algorithm = learning.fed_avg(model, clients.batch_type(8), 0.3)
    central = (SCORES, TARGETS)
    with pytest.warns(UserWarning, match="test set is central"):
        result = learning.train(algorithm, clients, 2, test=central, progress=False)
    expected = pytest.approx(sk.mean_squared_error(TARGETS, result.weights["w"] * SCORES), 1e-5)
    assert result.metrics[-1]["test_loss"] == expected
    for form in central, data.from_arrays(central).map(dict):
        assert (
            learning.evaluate(model, result.state, form, memories=result.memories)["loss"]
            == expected
        )
        with pytest.raises(ValueError, match="belongs to no client"):
            learning.evaluate(model, result.state, form, fine_tune_on=clients, optimizer=0.1)


@pytest.mark.seeds(3)
def test_accuracy_takes_the_first_of_tied_logits_however_many(seed):
    rng = np.random.default_rng(seed)
    classes = [5, 2**14, 2**14 + rng.integers(1, 999)][seed % 3]
    logits = np.float32(rng.normal(size=(40, classes)))
    places = rng.integers(0, classes, (40, 3))
    places[:4] = [classes - 1, classes - 2, classes - 1]
    places[::2].sort(axis=1)
    np.put_along_axis(logits, places, 9, axis=1)
    logits[-3] = -np.inf
    logits[-2:] = [[np.nan], [-np.inf]]
    places[-2:] = 0
    expected = (logits.argmax(1) == places[:, 0]) & ~np.isnan(logits[:, 0])
    assert 5 < expected.sum() < 35
    np.testing.assert_array_equal(jax.jit(losses.accuracy)(logits, places[:, 0]), expected)
