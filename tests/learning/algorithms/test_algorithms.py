"""Each algorithm against its paper's update rule, written out in NumPy."""

import jax
import numpy as np
import optax
import pytest

from helpers import assert_same
from learning_helpers import (
    BATCH,
    CLIENTS,
    COHORTS,
    DATA,
    MODEL,
    SIZES,
    START,
    TYPE,
    algorithm,
    run,
)
from tff_jax import aggregators, data, learning

# The files of this group share the algorithms of `learning_helpers`, and their compiled programs.
pytestmark = [
    pytest.mark.xdist_group("named algorithms"),
    pytest.mark.usefixtures("shared_executables"),
]

EPOCHS = 2


def gradient(w, x, y):
    return x.T @ (x @ w - y) / len(y)


def batches(client, epochs=EPOCHS):
    x, y = CLIENTS[client]
    return [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(y), BATCH)] * epochs


def local(w, client, direction=gradient, lr=0.1):
    for x, y in batches(client):
        w = w - lr * direction(w, x, y)
    return w


def mean(values, cohort):
    return np.average(values, axis=0, weights=[SIZES[client] for client in cohort])


def fed_avg(w, cohort, _):
    return mean([local(w, client) for client in cohort], cohort)


def uniform(w, cohort, _):
    return w + 0.5 * np.mean([local(w, client) - w for client in cohort], axis=0)


def full_gradient(w, cohort):
    return gradient(w, *map(np.concatenate, zip(*(CLIENTS[client] for client in cohort))))


def fed_sgd(w, cohort, _):
    return w - 0.1 * full_gradient(w, cohort)


def fed_prox(w, cohort, _):
    def proximal(v, x, y):
        return gradient(v, x, y) + 0.7 * (v - w)

    return mean([local(w, client, proximal) for client in cohort], cohort)


def fed_avgm(w, cohort, kept):
    kept["v"] = 0.6 * kept.get("v", 0) + (w - fed_avg(w, cohort, kept))
    return w - 0.8 * kept["v"]


def adaptive(b1, second):
    def rule(w, cohort, kept):
        delta = fed_avg(w, cohort, kept) - w
        kept["m"] = b1 * kept.get("m", 0) + (1 - b1) * delta
        kept["v"] = second(kept.get("v", 0.05**2), delta**2)
        return w + 0.2 * kept["m"] / (np.sqrt(kept["v"]) + 0.05)

    return rule


def scaffold(w, cohort, kept):
    c = kept.get("c", 0)
    moves = []
    changes = []
    for client in cohort:
        own = kept.get(client, 0)
        end = local(w, client, lambda v, x, y, own=own: gradient(v, x, y) - own + c)
        kept[client] = own - c + (w - end) / (len(batches(client)) * 0.1)  # Option II.
        moves.append(end - w)
        changes.append(kept[client] - own)
    kept["c"] = c + len(cohort) / len(SIZES) * np.mean(changes, axis=0)
    return w + 0.9 * np.mean(moves, axis=0)


def fed_nova(w, cohort, _, rho=0.5):
    directions = []
    norms = []
    for client in cohort:
        v = w
        velocity = 0
        steps = len(batches(client))
        for x, y in batches(client):
            velocity = rho * velocity + gradient(v, x, y)
            v = v - 0.05 * velocity
        norms.append((steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho))
        directions.append((w - v) / norms[-1])
    return w - mean(norms, cohort) * mean(directions, cohort)


def mime(corrects):
    def rule(w, cohort, kept):
        c = full_gradient(w, cohort)
        momentum = kept.get("m", 0)

        def direction(v, x, y):
            return gradient(v, x, y) + corrects * (c - gradient(w, x, y)) + 0.5 * momentum

        kept["m"] = c + 0.5 * momentum
        return mean([local(w, client, direction, 0.05) for client in cohort], cohort)

    return rule


def lloyd(decay):
    def rule(centroids, cohort, kept):
        x = np.concatenate([CLIENTS[client][0] for client in cohort])
        nearest = np.linalg.norm(x[:, None] - centroids, axis=2).argmin(axis=1)
        moved = centroids.copy()
        for k in range(len(centroids)):
            before = decay * kept.get(k, 0)
            own = x[nearest == k]
            kept[k] = before + len(own)
            if len(own):
                moved[k] = (before * centroids[k] + own.sum(axis=0)) / kept[k]
        return moved

    return rule


RULES = {
    **{
        rule.__name__: rule
        for rule in [fed_avg, uniform, fed_sgd, fed_prox, fed_avgm, scaffold, fed_nova]
    },
    "fed_adam": adaptive(0.9, lambda v, d2: 0.99 * v + 0.01 * d2),
    "fed_yogi": adaptive(0.9, lambda v, d2: v - 0.01 * d2 * np.sign(v - d2)),
    "fed_adagrad": adaptive(0.0, lambda v, d2: v + d2),
    "mime": mime(True),
    "mime_lite": mime(False),
}


def assert_follows(built, rule, w=START):
    w = w.astype(np.float64)
    kept = {}  # What the rule remembers between rounds.
    for cohort, (state, _) in zip(COHORTS, run(built, epochs=EPOCHS)[0]):
        w = rule(w, [client for client in cohort if SIZES[client]], kept)
        np.testing.assert_allclose(built.model.weights(state), w, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("name", RULES)
def test_it_follows_its_paper(name):
    assert_follows(algorithm(name), RULES[name])


@pytest.mark.parametrize("decay", [0.0, 1.0])
def test_k_means_is_lloyds_or_sculleys_and_an_unused_centroid_stays(decay):
    first = np.concatenate([CLIENTS[0][0][:2], [[90, 90, 90]]])
    assert_follows(learning.k_means(first, TYPE, decay=decay), lloyd(decay), first)


@pytest.mark.slow
def test_dp_fed_avg_without_noise_clips_and_divides_by_the_expected_cohort():
    def rule(w, cohort, _):
        moves = [local(w, client) - w for client in cohort]
        return w + sum(move * min(1, 0.4 / np.linalg.norm(move)) for move in moves) / 5

    options = {"noise_multiplier": 0, "clip_norm": 0.4, "clients_per_round": 5}
    assert_follows(learning.dp_fed_avg(MODEL, TYPE, 0.1, **options), rule)


def test_both_optimizers_take_schedules_by_round():
    def rule(w, cohort, kept):
        number = kept["round"] = kept.get("round", -1) + 1
        end = mean([local(w, client, lr=0.1 * 0.5**number) for client in cohort], cohort)
        return w + (end - w) / (number + 1)

    rate = optax.exponential_decay(0.1, 1, 0.5)
    assert_follows(learning.fed_avg(MODEL, TYPE, rate, lambda r: optax.sgd(1 / (r + 1))), rule)


def test_an_optimizer_that_needs_the_loss():
    def polyak(w, x, y):
        g = gradient(w, x, y)
        return min(0.2, np.mean((x @ w - y) ** 2) / 2 / (g @ g)) * g

    def rule(w, cohort, _):
        return mean([local(w, client, polyak, 1) for client in cohort], cohort)

    assert_follows(learning.fed_avg(MODEL, TYPE, optax.polyak_sgd(0.2)), rule)


def test_steps_cycle_through_the_data_and_weights_stay_sizes():
    ends = []
    for client in [0, 1, 3]:
        w = START
        for x, y in batches(client, 5)[:5]:
            w = w - 0.1 * gradient(w, x, y)
        ends.append(w)
    ((state, metrics),), _ = run(algorithm("fed_avg"), [[0, 1, 3]], steps=5)
    np.testing.assert_allclose(state.weights.params, mean(ends, [0, 1, 3]), rtol=1e-5)
    assert metrics["examples"] == 24


@pytest.mark.parametrize(("size", "epochs"), [(1, 1), (5, 3), (32, 2)])
def test_metrics_are_means_over_examples(size, epochs):
    model = learning.from_jax(
        lambda w, x: x @ w,
        START,
        loss=lambda p, y: ((p - y) ** 2).mean(),  # A mean over the batch, as people write it.
        metrics={"error": lambda p, y: abs(p - y)},
    )
    built = learning.fed_avg(model, DATA.batch_type(size), 0.0, weighted=False)
    ((_, metrics),), _ = run(built, [range(6)], epochs=epochs, seed=1)
    errors = np.concatenate([x @ START - y for x, y in CLIENTS])
    assert metrics == pytest.approx(
        {"loss": (errors**2).mean(), "error": abs(errors).mean()}
        | {"clients": 5, "examples": 34, "rejected": 0, "skipped": 0},
        rel=1e-5,
    )


def test_padding_changes_nothing_even_if_it_is_nan_or_a_whole_batch():
    x, y = CLIENTS[0]
    built = learning.fed_avg(MODEL, TYPE, optax.adamw(0.1, weight_decay=0.3))

    def padded(rows):
        mask = np.array(rows) >= 0
        nan = np.where(mask, 0, np.nan)
        return {"x": x[rows] + nan[:, None], "y": y[rows] + nan, "mask": mask}

    cohort = [[padded([-1, 0, -1, 1]), padded([-1] * 4), padded([2, 3, 4, -1])]]
    state, metrics, _ = built.next(built.initialize(), cohort)
    w = START
    optimizer = optax.adamw(0.1, weight_decay=0.3)
    moments = optimizer.init(w)
    update = jax.jit(optimizer.update)
    for rows in [slice(0, 2), slice(2, 5)]:
        updates, moments = update(gradient(w, x[rows], y[rows]), moments, w)
        w = w + updates
    np.testing.assert_allclose(state.weights.params, w, rtol=1e-5)
    assert (metrics["examples"], metrics["rejected"]) == (5, 0)


BROKEN = data.from_clients(
    enumerate([*CLIENTS, (CLIENTS[0][0] * np.float32("nan"), CLIENTS[0][1])])
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fed_adam", "scaffold", "mime", "k_means", "compressed", "median"]
)
def test_a_client_that_is_not_finite_is_left_out_and_counted(name):
    built = algorithm(name)
    ((expected, clean),), _ = run(built, [[0, 3]], BROKEN)
    ((state, metrics),), memories = run(built, [[0, 3, 4, 6]], BROKEN)
    assert_same(state, expected)
    assert_same(metrics, clean | {"rejected": np.int32(1)})
    assert_same(memories[-1], built.memory)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fed_adam", "scaffold", "fed_nova", "mime", "nested", "krum", "secure"]
)
def test_a_round_without_weight_changes_neither_model_nor_optimizer(name):
    history, _ = run(algorithm(name), [[0, 1], [], [4], [4, 6]], BROKEN)
    for number, (state, metrics) in enumerate(history[1:], 2):
        assert_same(state[1:4], history[0][0][1:4], rtol=0, atol=0)
        assert (state.round, metrics["skipped"], metrics["clients"]) == (number, 1, 0)


def test_a_sum_that_overflows_is_skipped():
    built = learning.fed_avg(MODEL, TYPE, 0.1, 3e38, aggregator=aggregators.sum())
    ((state, metrics),), _ = run(built, [[0, 3]])
    assert metrics["skipped"] == 1
    assert_same(state.weights.params, START)


@pytest.mark.slow
def test_a_private_round_adds_noise_even_with_no_clients_and_tells_nothing_of_them():
    ((state, metrics),), _ = run(algorithm("gaussian"), [[]])
    assert np.isfinite(state.weights.params).all()
    assert not np.allclose(state.weights.params, START)
    assert set(metrics) == {"skipped", "clipping_norm", "zeroing_norm"}
    told = learning.fed_avg(
        MODEL, TYPE, 0.1, aggregator=aggregators.gaussian(1, 1, 3), unnoised_metrics=True
    )
    assert run(told, [[0]])[0][0][1]["examples"] == 9


def test_what_would_leak_past_a_private_aggregator_is_refused():
    private = {"aggregator": aggregators.gaussian(1, 1, 3)}
    for make in [learning.fed_nova, learning.mime_lite]:
        with pytest.raises(ValueError, match="void the privacy guarantee"):
            make(MODEL, TYPE, 0.1, **private)
    with pytest.raises(ValueError, match="void the privacy guarantee"):
        learning.scaffold(MODEL, TYPE, 0.1, population=6, **private)
    stateful = learning.from_jax(
        lambda w, s, x: (x @ w, s + x.sum()), START, 0.0, loss=optax.l2_loss
    )
    with pytest.raises(ValueError, match="local_state=True"):
        learning.fed_avg(stateful, TYPE, 0.1, **private)


@pytest.mark.slow
def test_keys_differ_by_client_round_step_and_seed():
    def apply(w, seen, x, key):
        return x @ w, jax.numpy.roll(seen, 1).at[0].set(jax.random.uniform(key))

    model = learning.from_jax(apply, START, np.zeros(4), loss=optax.l2_loss, local_state=True)
    built = learning.fed_avg(model, TYPE, 0.1)

    def draws(seed):
        _, memories = run(built.varied(seed=seed), [[0, 3], [3, 0]], steps=2)
        return [draw for memory in memories for draw in memory.weights.state.tolist()]

    assert len(set(draws(0) + draws(1)) - {0}) == 16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learning.fed_avg(np.sin, TYPE, 0.1), "Wrap it with learning.from_jax"),
        (lambda: learning.fed_avg(MODEL, {"pixels": np.zeros(4)}, 0.1), "the inputs `x`"),
        (lambda: learning.fed_avg(MODEL, {"x": (np.float32, [None, 3])}, 0.1), "Pad a short batch"),
        (lambda: learning.fed_avg(MODEL, TYPE, "sgd"), "not an optax transformation"),
        (
            lambda: learning.fed_avg(MODEL, TYPE, 0.1, aggregator=aggregators.mean),
            "takes an aggregator",
        ),
        (lambda: learning.fed_prox(MODEL, TYPE, 0.1, mu=-1), "mu must be"),
        (
            lambda: learning.fed_avg(learning.from_jax(lambda w, x: x @ w, START), TYPE, 0.1),
            "Pass loss=",
        ),
        (
            lambda: run(algorithm("median"), [range(5)]),
            "5 clients, and the aggregator has a capacity of 4",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
