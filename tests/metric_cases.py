"""Ragged clients whose inputs are the model's outputs, and scikit-learn's metrics of them."""

import warnings

import numpy as np
import pytest
import scipy.special
from sklearn import metrics as sk

from tff_jax import data, learning

SIZES = [37, 1, 0, 150, 8, 64, 3]
COUNT = sum(SIZES)
OWNERS = np.repeat(np.arange(len(SIZES)), SIZES)
RANKING = ["roc_auc", "average_precision"]


def of_classes(logits, y, weights):
    logits = logits.astype(float).reshape(y.size, -1)
    logits = np.c_[0 * logits, logits] if logits.shape[1] == 1 else logits
    weights = np.repeat(weights, y.size // len(weights))
    counts = y.ravel() != -100
    logits = logits[counts]
    y = y.ravel()[counts].astype(int)
    w = {"sample_weight": weights[counts]}
    chances = scipy.special.softmax(logits, 1)
    guess = logits.argmax(1)
    classes = np.arange(logits.shape[1])
    is_binary = logits.shape[1] == 2
    found = {
        "accuracy": sk.accuracy_score(y, guess, **w),
        "balanced_accuracy": sk.balanced_accuracy_score(y, guess, **w),
        "confusion_matrix": sk.confusion_matrix(y, guess, labels=classes, **w),
        "perplexity": np.exp(sk.log_loss(y, chances, labels=classes, **w)),
    }
    if not is_binary:
        found["top_2_accuracy"] = sk.top_k_accuracy_score(y, logits, k=2, labels=classes, **w)
    averages = {"": "binary" if is_binary else "macro"}
    averages |= {f"_{each}": each for each in ("macro", "micro", "weighted")}
    for suffix, average in averages.items():
        scores = sk.precision_recall_fscore_support(y, guess, average=average, zero_division=0, **w)
        found |= {name + suffix: x for name, x in zip(["precision", "recall", "f1"], scores)}
    ranked = [1] if is_binary else np.unique(y)
    bins = 2**17 // len(classes)

    def nudged(c, ways):
        odds = logits[:, c] - scipy.special.logsumexp(np.delete(logits, c, 1), 1)
        return odds + ways * np.hypot(odds, 1 / 64) * 14 / bins

    for name in RANKING:
        score = getattr(sk, f"{name}_score")
        found[name] = [  # With each score moved by half a bin, against the model and then for it.
            np.mean([score(y == c, nudged(c, way * (2 * (y == c) - 1)), **w) for c in ranked])
            for way in (-1, 1)
        ]
    return found


def of_numbers(outputs, y, weights):
    pair = y.astype(float), outputs.astype(float).reshape(y.shape)
    r2 = sk.r2_score(*pair, sample_weight=weights) if len(y) > 1 else 0
    return {
        "rmse": sk.root_mean_squared_error(*pair, sample_weight=weights),
        "mae": sk.mean_absolute_error(*pair, sample_weight=weights),
        "r2": r2,
    }


def _draw(name):
    rng = np.random.default_rng(len(name))
    if name in ("far from zero", "three targets"):
        y = rng.normal(size=(COUNT, 3)) * [1, 30, 0.01] + [2000, 0, 0]
        y = 1e5 + rng.normal(size=COUNT) if name == "far from zero" else y
        outputs = y + y.std(0) * rng.normal(size=y.shape) / 2
        return outputs.reshape(COUNT, -1), y.astype("f"), of_numbers
    shape, classes = {"tokens": ((COUNT, 3), 4), "five classes": ((COUNT,), 5)}.get(
        name, (COUNT, 2)
    )
    y = rng.choice(classes, shape, p=rng.dirichlet(np.full(classes, 2)))
    logits = 2 * rng.normal(size=(*y.shape, classes)) + 2 * np.eye(classes)[y]
    if name == "tokens":
        y[:, 1:][rng.random((COUNT, 2)) < 0.4] = -100
    if name == "one logit":
        return logits[:, 1] - logits[:, 0], y.astype("f"), of_classes
    return logits, y, of_classes


NAMES = ["two classes", "one logit", "five classes", "tokens", "far from zero", "three targets"]


def check(name):
    """In evaluation, for each client, and in a round of training that changes nothing."""
    outputs, y, oracle = _draw(name)
    outputs = outputs.astype("f")
    weights = np.ones(COUNT, "f")
    examples = {"x": outputs, "y": y}
    if name in ("one logit", "five classes", "three targets"):
        weights = examples["example_weight"] = np.random.default_rng(0).random(COUNT, "f") * 3
    clients = data.from_clients(
        (client, {n: x[client == OWNERS] for n, x in examples.items()}) for client in range(7)
    )

    def expected(rows):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About a client that lacks a class.
            return oracle(outputs[rows], y[rows], weights[rows])

    def compare(got, wanted):
        for metric, value in wanted.items():
            assert np.isnan(got[metric]).any() == np.isnan(value).any(), metric
            value = np.clip(got[metric], *value) if metric in RANKING else value
            np.testing.assert_allclose(got[metric], value, 2e-5, 1e-6, err_msg=metric)

    whole = expected(slice(None))
    assert all(np.ptp(whole[metric]) < 0.005 for metric in RANKING if metric in whole)
    loss = None if oracle is of_classes and outputs.ndim > 1 else lambda o, y: 0 * o
    model = learning.from_jax(lambda w, x: w * x, 1.0, loss=loss, metrics=list(whole))
    results = learning.evaluate(model, None, clients, per_client=True, batch_size=16)
    compare(results, whole)
    for client, size in enumerate(SIZES):
        own = results["per_client"][client]
        if size:
            compare(own, expected(client == OWNERS))
        else:
            assert all(np.isnan(own[metric]) for metric in whole if metric != "confusion_matrix")
    algorithm = learning.fed_avg(model, clients.batch_type(16), 0.0)
    (row,) = learning.train(algorithm, clients, 1, progress=False).metrics
    compare({name.removeprefix("train_"): x for name, x in row.items()}, whole)
    assert row["train_loss"] == pytest.approx(results["loss"], 1e-5)
