"""Models from each framework, against that framework's own training step on unpadded batches."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx

import tff_jax as tff
from helpers import assert_same
from learning_helpers import run
from tff_jax import data, learning
from tff_jax.learning.models.model import network_of

pytestmark = pytest.mark.xdist_group("models")

RNG = np.random.default_rng(0)
CLIENTS = {
    name: (RNG.normal(k, size=(n, 3)).astype("f"), RNG.integers(0, 2, n))
    for k, (name, n) in enumerate([("a", 7), ("b", 2)])
}
DATA = data.from_clients(CLIENTS)
TYPE = DATA.batch_type(4)
KEY = jax.random.key(0)
X, Y = map(np.concatenate, zip(*CLIENTS.values()))


def entropy(logits, y):
    """Optax's loss, to differentiate inside a `jit`."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def numpy_entropy(logits, y):
    return -scipy.special.log_softmax(np.asarray(logits), axis=1)[np.arange(len(y)), y].mean()


def by_hand(step, start):
    """Each client's end after an epoch of `step`, and their weighted mean."""
    ends = []
    for x, y in CLIENTS.values():
        end = start
        for i in range(0, len(y), 4):
            end = step(end, x[i : i + 4], y[i : i + 4])
        ends.append(jax.device_get(end))
    return ends, jax.tree.map(lambda a, b: (7 * a + 2 * b) / 9, *ends)


def sgd(params, gradient):
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient)


def one_round(model, server=1.0, cohort=(0, 1)):
    ((state, _),), memories = run(learning.fed_avg(model, TYPE, 0.1, server), [cohort], DATA)
    return state, memories


class Linen(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(5)(x))
        return nn.Dense(2)(nn.Dropout(self.rate, deterministic=not train)(jnp.tanh(x)))


# These and the other frameworks' steps are compiled whole. Run eagerly, each of their many small
# operations would be compiled by itself.
linen_logits = jax.jit(lambda variables: Linen().apply(variables, X))


@functools.cache
def linen_variables():
    return jax.device_get(jax.jit(Linen().init)(KEY, X))


@jax.jit
def linen_step(variables, x, y):
    def loss(params):
        logits, new = Linen().apply(variables | {"params": params}, x, True, mutable="batch_stats")
        return entropy(logits, y), new

    gradient, new = jax.grad(loss, has_aux=True)(variables["params"])
    return {"params": sgd(variables["params"], gradient), **new}


@pytest.mark.slow
def test_linen_batch_statistics_ignore_padding_and_bypass_the_optimizer():
    model = learning.from_flax(Linen(), linen_variables())
    state, _ = one_round(model, server=0.5)
    expected = by_hand(linen_step, linen_variables())[1]
    expected["params"] = jax.tree.map(
        lambda a, b: (a + b) / 2, expected["params"], linen_variables()["params"]
    )
    assert_same(model.weights(state), expected, atol=1e-5)
    logits = np.asarray(linen_logits(expected))
    assert learning.evaluate(model, state, DATA) == pytest.approx(
        {
            "loss": numpy_entropy(logits, Y),
            "accuracy": np.mean(logits.argmax(1) == Y),
            "examples": 9,
        },
        1e-4,
    )


@pytest.mark.slow
def test_local_layers_and_state_stay_with_each_client():
    model = learning.from_flax(Linen(), linen_variables(), local="Dense_1", local_state=True)
    state, memories = one_round(model)
    ends, mean = by_hand(linen_step, linen_variables())
    assert state.weights.state is None
    assert not jax.tree.leaves(state.weights.params["Dense_1"])
    results = learning.evaluate(
        model, state, DATA, memories=dict(zip("ab", memories)), per_client=True
    )
    for name, rows, end, memory in zip(CLIENTS, (slice(7), slice(7, 9)), ends, memories):
        own = end | {"params": mean["params"] | {"Dense_1": end["params"]["Dense_1"]}}
        assert_same(model.weights(state, memory), own, atol=1e-5)
        assert results["per_client"][name]["loss"] == pytest.approx(
            numpy_entropy(np.asarray(linen_logits(own))[rows], Y[rows]), 1e-4
        )


@pytest.mark.slow
def test_frozen_parameters_are_neither_decayed_nor_aggregated():
    model = learning.from_flax(Linen(), linen_variables(), frozen=["Dense_0", "*/scale"])
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    built = learning.fed_avg(
        model, TYPE, optimizer, optimizer, aggregator=tff.aggregators.top_k(1.0)
    )
    ((state, metrics),), _ = run(built, [[0, 1]], DATA)
    same = jax.tree.map(np.array_equal, model.weights(state)["params"], linen_variables()["params"])
    assert jax.tree.leaves(same) == [False, True, True, True, False, False]
    assert metrics["bytes_per_client"] == 8 * (5 + 5 * 2 + 2)
    with pytest.raises(ValueError, match=r"matches no weight.*Did you mean 'Dense_0/bias'"):
        learning.from_flax(Linen(), linen_variables(), frozen="dense_0/bias")


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 5, rngs=rngs), nnx.Linear(5, 2, rngs=rngs)])
        self.norm = nnx.BatchNorm(5, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.0, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.drop(jnp.tanh(self.norm(self.layers[0](x)))))


new_nnx = nnx.jit(lambda: Nnx())


@pytest.mark.slow
def test_nnx():
    def weights(module):
        return nnx.state(module, (nnx.Param, nnx.BatchStat))

    graph, _, rest = nnx.split(new_nnx(), (nnx.Param, nnx.BatchStat), ...)

    @jax.jit
    def step(state, x, y):
        module = nnx.merge(graph, state, rest, copy=True)
        gradient = nnx.grad(lambda m: entropy(m(x), y))(module)
        nnx.update(module, sgd(nnx.state(module, nnx.Param), gradient))
        return weights(module)

    original = new_nnx()
    model = learning.from_flax(original)
    trained = model.weights(one_round(model)[0])
    assert type(trained.norm) is nnx.BatchNorm
    assert_same(
        jax.tree.leaves(weights(trained)),
        jax.tree.leaves(by_hand(step, weights(new_nnx()))[1]),
        atol=1e-5,
    )
    assert_same(weights(original), weights(new_nnx()))


class Normed(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self):
        self.linear = eqx.nn.Linear(3, 2, key=KEY)
        self.norm = eqx.nn.BatchNorm(2, "batch", momentum=0.5, mode="batch")

    def __call__(self, x, state):
        return self.norm(self.linear(x), state)


new_normed = eqx.filter_jit(lambda: eqx.nn.make_with_state(Normed)())


@eqx.filter_jit
def run_normed(module, state, x):
    return jax.vmap(module, (0, None), (0, None), "batch")(x, state)


@pytest.mark.slow
def test_equinox():
    module = eqx.filter_jit(lambda: eqx.nn.MLP(3, 2, 4, 1, key=KEY))()
    params, static = eqx.partition(module, eqx.is_array)

    @jax.jit
    def step(params, x, y):
        return sgd(
            params, jax.grad(lambda p: entropy(jax.vmap(eqx.combine(p, static))(x), y))(params)
        )

    model = learning.from_equinox(module)
    assert_same(model.weights(one_round(model)[0]), eqx.combine(by_hand(step, params)[1], static))


@pytest.mark.slow
def test_equinox_batch_norm_ignores_padding():
    @eqx.filter_jit
    def step(pair, x, y):
        def loss(module):
            logits, state = run_normed(module, pair[1], x)
            return entropy(logits, y), state

        gradient, state = eqx.filter_grad(loss, has_aux=True)(pair[0])
        return eqx.apply_updates(pair[0], jax.tree.map(lambda g: -0.1 * g, gradient)), state

    expected = new_normed()
    model = learning.from_equinox(*expected)
    for rows in slice(0, 4), slice(4, 7):
        expected = step(expected, X[rows], Y[rows])
    arrays = lambda pair: jax.tree.leaves(eqx.filter(pair, eqx.is_array))  # noqa: E731
    assert_same(arrays(model.weights(one_round(model, cohort=[0])[0])), arrays(expected), atol=1e-5)


def frozen_norm(framework):
    if framework == "linen":
        return learning.from_flax(Linen(), linen_variables(), frozen="BatchNorm_0")
    if framework == "nnx":
        return learning.from_flax(new_nnx(), frozen=lambda name: name.startswith("norm"))
    module, state = new_normed()
    _, state = run_normed(module, state, X)
    return learning.from_equinox(module, state, frozen=["norm/weight", "norm/bias"])


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_a_frozen_batch_norm_keeps_its_statistics_and_trains_with_them(framework):
    model = frozen_norm(framework)
    built = learning.fed_sgd(model, TYPE, 0.1)
    ((state, metrics),), _ = run(built, [[0, 1]], DATA)
    assert_same(state.weights.state, built.initialize().weights.state, rtol=0, atol=0)
    assert metrics["loss"] == pytest.approx(learning.evaluate(model, None, DATA)["loss"], 1e-5)


def with_dropout(framework):
    if framework == "linen":
        return learning.from_flax(Linen(0.5), linen_variables())
    if framework == "nnx":
        module = new_nnx()
        module.drop.rate = 0.5
        return learning.from_flax(module)
    normed, _ = new_normed()
    return learning.from_equinox(eqx.nn.Sequential([normed.linear, eqx.nn.Dropout()]))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_dropout_differs_between_equal_clients_and_is_off_in_evaluation(framework):
    model = with_dropout(framework)
    twins = data.from_clients({0: CLIENTS["a"], 1: CLIENTS["a"]})
    built = learning.fed_avg(model, TYPE, 0.0)
    assert (
        len({float(metrics["loss"]) for _, metrics in run(built, [[0], [1], [0]], twins)[0]}) == 3
    )
    first, second = learning.evaluate(model, None, twins, per_client=True)["per_client"].values()
    assert first == second


LINEAR = learning.from_jax(lambda p, x: x @ p["w"], {"w": RNG.normal(size=(3, 2))})
W = network_of(LINEAR).shared.params


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 1, 5])
def test_evaluation_is_the_same_federated_or_central_at_any_batch_size(size, engine):
    logits = X @ W["w"]
    expected = {
        "loss": numpy_entropy(logits, Y),
        "accuracy": np.mean(logits.argmax(1) == Y),
        "examples": 9,
    }
    assert learning.evaluate(LINEAR, None, (X, Y), batch_size=size) == pytest.approx(expected, 1e-5)
    with_empty = data.from_clients(CLIENTS | {"none": (X[:0], Y[:0])})
    results = learning.evaluate(LINEAR, None, with_empty, batch_size=size, per_client=True)
    each = results.pop("per_client")
    assert results == pytest.approx(expected, 1e-5)
    assert each["b"]["loss"] == pytest.approx(numpy_entropy(logits[7:], Y[7:]), 1e-5)
    assert each["none"]["examples"] == 0
    assert np.isnan(each["none"]["loss"])


@pytest.mark.slow
def test_fine_tuning_uses_each_clients_own_training_data():
    test = data.from_clients({"b": (X, Y), "stranger": (X, Y)})
    options = {"fine_tune_on": DATA, "optimizer": 0.1, "epochs": 3, "per_client": True}
    each = learning.evaluate(LINEAR, None, test, **options)["per_client"]
    x, y = CLIENTS["b"]
    gradient = jax.jit(jax.grad(lambda p: entropy(x @ p["w"], y)))
    tuned = W
    for _ in range(3):
        tuned = sgd(tuned, jax.device_get(gradient(tuned)))
    assert each["b"]["loss"] == pytest.approx(numpy_entropy(X @ tuned["w"], Y), 1e-5)
    assert each["stranger"]["loss"] == pytest.approx(numpy_entropy(X @ W["w"], Y), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5, 4), (5, 3, 7)])
def test_the_default_loss_and_its_gradient_are_optaxs(shape):
    def giving(logits):
        return learning.from_jax(lambda w, rows: w[rows], logits)

    rng = np.random.default_rng(0)
    normal = rng.normal(size=shape)
    labels = rng.integers(0, 4, shape[:-1])
    examples = data.from_arrays((np.arange(5), labels))
    traced = learning.fed_avg(giving(normal), examples.batch_type(5), "lr", rates={"lr": 1.0})
    optax_gives = jax.jit(jax.value_and_grad(lambda w: entropy(w, labels)))
    for scale in 1.0, 1e4:
        logits = np.float32(scale * normal)
        built = traced.varied(weights_of=giving(logits), lr=scale)
        state, metrics, _ = built.next(built.initialize(), examples.cohort([0], 5))
        loss, gradient = jax.device_get(optax_gives(logits))
        assert metrics["loss"] == pytest.approx(float(loss), 1e-5)
        assert_same(state.weights.params, logits - scale * gradient, atol=1e-6 * scale)


def test_fine_tuning_takes_an_array_as_its_rate():
    tuned = learning.evaluate(LINEAR, None, DATA, fine_tune_on=DATA, optimizer=jnp.float32(0.5))
    assert tuned == learning.evaluate(LINEAR, None, DATA, fine_tune_on=DATA, optimizer=0.5)


def test_initialize_gives_the_same_state_called_nested_or_saved(tmp_path):
    initialize = learning.fed_adam(LINEAR, DATA.batch_type(4), 0.1, 0.1).initialize
    tff.save(initialize, tmp_path / "initialize")
    loaded = tff.load(tmp_path / "initialize")
    nested = tff.federated_computation(lambda: initialize())
    assert loaded.type_signature.is_equivalent_to(initialize.type_signature)
    assert_same(initialize().weights.params, W)
    assert_same(nested(), initialize(), rtol=0, atol=0)
    assert_same(loaded()["weights"]["params"], W, rtol=0, atol=0)


def test_a_label_without_a_logit_is_not_silently_another():
    assert np.isnan(learning.evaluate(LINEAR, None, (X, Y + 1))["loss"])


@pytest.mark.slow
def test_half_precision_weights_keep_their_dtype():
    model = learning.from_jax(lambda w, x: x.astype(w.dtype) @ w, W["w"].astype(jnp.bfloat16))
    trained = one_round(model)[0].weights.params
    assert trained.dtype == jnp.bfloat16

    def step(w, x, y):
        errors = scipy.special.softmax(x @ w, axis=1) - np.eye(2, dtype="f")[y]
        return sgd(w, x.T @ errors / len(y))

    assert_same(trained.astype("f"), by_hand(step, W["w"])[1], atol=0.02)
