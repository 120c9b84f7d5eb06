"""Each aggregator in a federated computation of its own, against an independent check."""

import functools

import dp_accounting as dp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import tff_jax as tff
from helpers import assert_same, clients
from tff_jax import aggregators as agg
from tff_jax import data

RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(9, 5)).astype(np.float32)
WEIGHTS = np.float32([1, 2, 0, 4, 5, 1, 1, 3, 2])
SUM = agg.sum()
MEAN = agg.mean()


@functools.cache
def traced_next(aggregator, state_type, value_type, memory_type):
    """Returns one call of the aggregator as a computation, which tests can share."""
    types = map(clients, (value_type, np.float32, np.int32, memory_type))
    return tff.federated_computation(
        lambda s, v, w, i, m: aggregator(s, v, w, i, m), state_type, *types
    )


class Process:
    """Runs an aggregator round after round."""

    def __init__(self, aggregator, like, seed=0):
        initialize = tff.federated_computation(
            lambda: aggregator.initialize(like, seed, noise_seed=0)
        )
        self.state = initialize()
        self.memory = jax.device_get(aggregator.memory(jax.tree.map(np.zeros_like, like)))
        self.memories = None
        state_type = initialize.type_signature.result
        self.next = traced_next(
            aggregator, state_type, clients(like).member, clients(self.memory).member
        )

    def __call__(self, values, weights=None):
        count = len(values)
        weights = np.ones(count) if weights is None else weights
        memories = (self.memories or [self.memory] * count)[:count]
        value, self.state, self.metrics, self.memories = self.next(
            self.state, list(values), weights, range(count), memories
        )
        return value


def once(aggregator, values=VALUES, weights=None):
    return Process(aggregator, values[0])(values, weights)


def test_sum_and_mean(engine):
    dirty = np.where(WEIGHTS[:, None] == 0, np.float32("nan"), VALUES)
    assert_same(once(SUM, dirty, WEIGHTS), WEIGHTS @ VALUES)
    assert_same(once(MEAN, dirty, WEIGHTS), np.average(VALUES, 0, WEIGHTS))
    assert_same(once(MEAN, VALUES, 0 * WEIGHTS), 0 * VALUES[0])


def test_they_take_any_struct_with_no_more_than_values():
    like = {"z": np.int32(0), "a": (np.zeros(2, jnp.bfloat16), None)}

    @tff.federated_computation(clients(like))
    def both(values):
        chosen = agg.sum(), agg.clipping(100.0), agg.median(capacity=3)
        return [each(each.initialize(like), values).value for each in chosen]

    total, mean, median = both([{"z": z, "a": ([z, 1], None)} for z in (1, 2, 9)])
    assert_same(total, {"z": np.int32(12), "a": (np.float32([12, 3]), None)})
    assert_same(mean, {"z": np.float32(4), "a": (np.array([4, 1], jnp.bfloat16), None)})
    assert_same(median, {"z": np.float32(2), "a": (np.array([2, 1], jnp.bfloat16), None)})


def test_clipping_is_by_the_norm_of_the_whole_struct():
    values = [
        {"a": np.float32(a), "b": np.float32([b])}
        for a, b in [(3, 4), (0, 0), (0.3, 0.4), (3e30, 4e30), (np.nan, 1)]
    ]
    process = Process(agg.clipping(1.0, agg.sum()), values[0])
    assert_same(process(values), {"a": np.float32(1.5), "b": np.float32([2])})
    assert process.metrics == {"clipping_norm": 1, "clipped": 3}


def test_zeroing_keeps_the_weight():
    values = np.float32([[3, 4], [0.6, 0], [np.inf, 0], [np.nan, 0]])
    process = Process(agg.zeroing(1.0, agg.zeroing(9.0)), values[0])
    assert_same(process(values), np.float32([0.15, 0]))
    assert (process.metrics["outer_zeroed"], process.metrics["zeroed"]) == (3, 0)


@pytest.mark.parametrize(
    "make", [agg.clipping, lambda bound: agg.gaussian(0, bound, 100)], ids=["plain", "private"]
)
def test_a_quantile_moves_geometrically_to_its_target(make):
    values = np.arange(1, 101, dtype=np.float32)[:, None]
    estimate = 2.5
    process = Process(make(agg.quantile(0.8, initial=estimate, learning_rate=0.5)), values[0])
    for _ in range(40):
        assert_same(process(values), np.minimum(values, np.float32(estimate)).mean(0), rtol=1e-4)
        estimate *= np.exp(-0.5 * (np.mean(values <= estimate) - 0.8))
    assert 79 < process.metrics["clipping_norm"] < 81


ZERO = np.zeros((1, 20_000), np.float32)


def test_gaussian_noise_has_its_scale_and_is_new_each_round_leaf_and_seed():
    like = (ZERO[0], ZERO[0])
    private = agg.gaussian(1.5, 2.0, 10)
    process = Process(private, like, seed=0)
    other = Process(private, like, seed=1)
    draws = np.array([*process([like]), *process([like]), *other([like])])
    np.testing.assert_allclose(draws.std(axis=1), 1.5 * 2 / 10, rtol=0.02)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(6), atol=0.03)
    assert scipy.stats.kstest(draws[0] / 0.3, "norm").pvalue > 0.01


def test_no_weight_or_value_lets_a_client_move_a_private_sum_past_the_norm():
    hostile = np.float32([[3e38, 3e38], [np.nan, 1], [30, 40]])
    result = once(agg.gaussian(0, 2.0, 1), hostile, [1e9, 1, 1e9])
    assert_same(result, np.float32([1.2, 1.6]))


def test_adaptive_clipping_spends_part_of_the_noise_multiplier():
    bound = agg.quantile(0.5, learning_rate=0.01)
    process = Process(agg.gaussian(1.0, bound, 4, count_noise=0.7), ZERO[0])
    on_values = []
    on_count = []
    for _ in range(400):
        before = process.state[0]
        on_values.append(process([]).std() * 4 / before)
        on_count.append(np.log(process.state[0] / before) / -0.01 * 4)
    assert np.std(on_count) == pytest.approx(0.7, rel=0.1)
    # The count's sensitivity is a half, and the two mechanisms together are one of multiplier 1.
    assert np.mean(on_values) ** -2 + (0.5 / 0.7) ** 2 == pytest.approx(1, rel=0.005)


@pytest.mark.slow
def test_a_trees_prefix_sums_have_a_nodes_noise_for_each_set_bit():
    process = Process(agg.tree_aggregation(2.0, 0.5, 1, restart_every=8), ZERO[0])
    draws = np.array([process(ZERO) for _ in range(11)])
    sums = np.concatenate([draws[:8].cumsum(0), draws[8:].cumsum(0)])
    nodes = [
        {(tree, bit, t >> bit) for bit in range(4) if t >> bit & 1}
        for tree, length in enumerate([8, 3])
        for t in range(1, length + 1)
    ]
    np.testing.assert_allclose(np.cov(sums), [[len(a & b) for a in nodes] for b in nodes], atol=0.1)


def direct(relation, *events):
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation[relation])
    for event, count in events:
        accountant.compose(event, count)
    return pytest.approx(accountant.get_epsilon(1e-6), rel=1e-9)


def test_epsilon_is_dp_accountings_for_the_sampling_in_use():
    noise, poisson = agg.gaussian(1.2, 1.0, 50), data.PoissonSampler(1000, 50)
    sampled = dp.PoissonSampledDpEvent(0.05, dp.GaussianDpEvent(1.2))
    assert agg.epsilon(noise, poisson, 70, 1e-6) == direct("ADD_OR_REMOVE_ONE", (sampled, 70))
    adaptive = agg.clipping(3.0, agg.gaussian(1.2, agg.quantile(), 50, count_noise=2.0))
    both = dp.ComposedDpEvent(
        [dp.GaussianDpEvent((1.2**-2 - 4.0**-2) ** -0.5), dp.GaussianDpEvent(4.0)]
    )
    assert agg.epsilon(adaptive, poisson, 70, 1e-6) == direct(
        "ADD_OR_REMOVE_ONE", (dp.PoissonSampledDpEvent(0.05, both), 70)
    )
    fixed = dp.SampledWithoutReplacementDpEvent(1000, 50, dp.GaussianDpEvent(0.6))
    assert agg.epsilon(noise, data.UniformSampler(1000, 50), 70, 1e-6) == direct(
        "REPLACE_ONE", (fixed, 70)
    )
    cyclic = data.CyclicSampler(1000, 50)
    tree = agg.tree_aggregation(1.2, 1.0, 50, restart_every=20)
    assert agg.epsilon(noise, cyclic, 70, 1e-6) == direct(
        "REPLACE_SPECIAL", (dp.GaussianDpEvent(1.2), 4)
    )
    # A client is in every tree, so the trees compose.
    trees = [(dp.SingleEpochTreeAggregationDpEvent(1.2, steps), 1) for steps in [20, 20, 20, 10]]
    assert agg.epsilon(tree, cyclic, 70, 1e-6) == direct("REPLACE_SPECIAL", *trees)
    assert agg.epsilon(noise, poisson, 0, 1e-6) == 0
    assert agg.epsilon(agg.gaussian(0, 1.0, 50), poisson, 1, 1e-6) == np.inf


def test_the_noise_for_a_target_just_reaches_it():
    sampler, make = data.PoissonSampler(1000, 50), lambda noise: agg.gaussian(noise, 1.0, 50)
    noise = agg.noise_for_epsilon(make, sampler, 100, 1e-5, 2.0)
    assert 1.99 < agg.epsilon(make(noise), sampler, 100, 1e-5) <= 2


PRIVATE, TREE = agg.gaussian(1, 1.0, 5), agg.tree_aggregation(1, 1.0, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: agg.mean(PRIVATE), "void its guarantee"),
        (lambda: agg.zeroing(agg.quantile(), agg.top_k(0.1, PRIVATE)), "without noise"),
        (lambda: agg.gaussian(2, agg.quantile(), 5, count_noise=1), "count alone"),
        (lambda: agg.gaussian(1, float("inf"), 5), "norm must be"),
        (lambda: agg.gaussian(float("nan"), 1, 5), "noise_multiplier must be"),
        (lambda: agg.tree_aggregation(1, agg.quantile(), 5), "must be a number"),
        (lambda: agg.epsilon(TREE, data.PoissonSampler(20, 5), 2, 1e-5), "Use a CyclicSampler"),
        (lambda: agg.epsilon(TREE, data.CyclicSampler(20, 5), 5, 1e-5), "restart_every=4"),
        (
            lambda: agg.epsilon(PRIVATE, data.WeightedSampler([1, 2], 1), 2, 1e-5),
            "no privacy accounting",
        ),
        (lambda: agg.epsilon(agg.mean(), data.PoissonSampler(20, 5), 2, 1e-5), "adds no noise"),
        (lambda: agg.krum(2, capacity=6), "at least 7"),
        (lambda: agg.trimmed_mean(0.5, capacity=6), "fraction must be"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def krum(values, byzantine, select):
    squares = np.square(values[:, None] - values).sum(axis=2)
    scores = np.sort(squares, axis=1)[:, 1 : len(values) - byzantine - 1].sum(axis=1)
    return values[np.argsort(scores)[:select]].mean(axis=0)


def geometric_median(values):
    total = lambda point: np.linalg.norm(values - point, axis=1).sum()  # noqa: E731
    return scipy.optimize.minimize(total, np.zeros(5), tol=1e-10).x.astype(np.float32)


def test_the_geometric_median_is_not_held_by_a_value_that_it_starts_at():
    process = Process(agg.geometric_median(capacity=5), np.zeros(2, "f"))
    triangle = np.float32([[100, 100], [110, 100], [100, 110]])
    assert_same(process(triangle[[0, 0, 1, 2]]), triangle[0], rtol=0, atol=0)
    assert_same(process(triangle), np.float32([100 + 10 * (3 - 3**0.5) / 6] * 2))  # Fermat's point.
    assert_same(process(triangle[:1]), triangle[0], rtol=0, atol=0)


@pytest.mark.parametrize("inner", [None, agg.sum(), agg.mean()], ids=["default", "sum", "mean"])
def test_a_mean_divides_once_whatever_is_inside(inner):
    assert Process(agg.mean(agg.clipping(9.0, inner)), np.float32(0))(np.float32([1, 2, 3, 6])) == 3


@pytest.mark.slow
def test_the_pld_accountant_is_dp_accountings_and_needs_less_noise():
    sampler = data.PoissonSampler(10_000, 100)
    rdp, pld = (
        agg.private_mean(sampler, epsilon=2.0, rounds=500, accountant=name)
        for name in ("rdp", "pld")
    )
    noise, expected = pld.privacy.noise_multiplier, dp.pld.PLDAccountant()
    expected.compose(dp.PoissonSampledDpEvent(0.01, dp.GaussianDpEvent(noise)), 500)
    assert noise < 0.95 * rdp.privacy.noise_multiplier
    assert 1.99 < expected.get_epsilon(1e-5) <= agg.epsilon(pld, sampler, 500, 1e-5) <= 2
    tree, cyclic = agg.tree_aggregation(3.0, 1.0, 10, restart_every=7), data.CyclicSampler(70, 10)
    exact = dp.get_epsilon_gaussian(3 / (3 + 3 + 2) ** 0.5, 1e-5)  # Trees of 7, 7 and 2 leaves.
    assert agg.epsilon(tree, cyclic, 16, 1e-5, accountant="pld") == pytest.approx(exact, 1e-3)
    with pytest.raises(ValueError, match="can't account for uniform"):
        agg.epsilon(pld, data.UniformSampler(100, 10), 5, 1e-5)


ROBUST = {
    "median": (agg.median(capacity=12), lambda x: np.median(x, axis=0)),
    "trimmed": (agg.trimmed_mean(0.25, capacity=12), lambda x: scipy.stats.trim_mean(x, 0.25)),
    "krum": (agg.krum(2, capacity=12), lambda x: krum(x, 2, 1)),
    "multi_krum": (agg.krum(2, capacity=12, select=4), lambda x: krum(x, 2, 4)),
    "geometric": (agg.geometric_median(capacity=12), geometric_median),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROBUST)
def test_a_robust_rule_matches_its_definition_and_survives_outliers(name, engine):
    aggregator, definition = ROBUST[name]
    process = Process(aggregator, VALUES[0])
    assert_same(process(VALUES), definition(VALUES), atol=1e-4)
    assert_same(process(VALUES, WEIGHTS), definition(VALUES[WEIGHTS > 0]), atol=1e-4)
    assert_same(process(VALUES[:1]), VALUES[0])
    process.memories = None
    hostile = np.concatenate([VALUES, np.float32([[1e6], [3e38], [np.nan]]) * np.ones(5, "f")])
    assert np.abs(process(hostile, [1] * 9 + [1e9] * 3)).max() < 2.5
    process.memories = None
    with pytest.raises(ValueError, match=r"at most 12, the aggregator's capacity"):
        process(np.ones((13, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("rotate", [False, True])
def test_quantization_is_unbiased_and_each_client_and_round_rounds_anew(rotate):
    value = {"w": RNG.normal(size=(3, 100)).astype(np.float32), "same": np.float32([7, 7, 7])}
    process = Process(agg.quantization(2, rotate=rotate), value)
    mean = process([value] * 4000)
    first, second = process([value]), process([value])
    error = np.sqrt(np.mean((first["w"] - value["w"]) ** 2))
    assert np.sqrt(np.mean((mean["w"] - value["w"]) ** 2)) == pytest.approx(
        error / 4000**0.5, rel=0.25
    )
    assert not np.array_equal(first["w"], second["w"])
    assert process.metrics["bytes_per_client"] == (512 if rotate else 300) // 4 + 1 + 2 * 8
    if not rotate:
        assert len(np.unique(first["w"])) == 4
        assert_same(first["same"], value["same"])


@pytest.mark.slow
def test_rotation_lessens_the_error_of_a_spiky_value():
    value = RNG.normal(size=(1, 256)).astype(np.float32)
    value[0, :2] = 100, -100
    plain, rotated = (
        np.linalg.norm(once(agg.quantization(3, rotate=r), value) - value) for r in (False, True)
    )
    assert rotated < plain / 3


def test_top_k_sends_the_largest_and_feeds_back_the_rest():
    process, errors = Process(agg.top_k(0.4, agg.sum()), VALUES[0]), np.zeros_like(VALUES)
    for _ in range(4):
        wanted = errors + VALUES
        sent = np.where(np.abs(wanted) >= np.sort(np.abs(wanted))[:, -2:-1], wanted, 0)
        errors = np.where(WEIGHTS[:, None] > 0, wanted - sent, errors)
        assert_same(process(VALUES, WEIGHTS), WEIGHTS @ sent, atol=1e-5)
        assert_same(np.array([memory[0] for memory in process.memories]), errors)
    assert process.metrics["bytes_per_client"] == 16


def test_the_secure_sum_is_within_its_rounding_and_cannot_overflow(engine):
    process = Process(agg.secure_sum(1.5, bits=8), VALUES[0])
    result, exact = process(VALUES, WEIGHTS), WEIGHTS @ VALUES.clip(-1.5, 1.5)
    assert 0 < np.abs(result - exact).max() <= len(VALUES) * 1.5 / 256
    assert process.metrics["clamped"] == np.sum((np.abs(VALUES) > 1.5).any(axis=1) & (WEIGHTS > 0))
    assert "secure_sum_bitwidth" in str(process.next.to_building_block())
    many = once(agg.mean(agg.secure_sum(1.0, bits=32)), np.ones((50, 1), np.float32), [1e6] * 50)
    assert_same(many, np.float32([1]))


@pytest.mark.parametrize(
    ("aggregator", "needs"), [(agg.quantization(4), "ids="), (agg.top_k(0.5), "memories=")]
)
def test_a_missing_input_is_named(aggregator, needs):
    with pytest.raises(ValueError, match=needs):
        tff.federated_computation(
            lambda x: aggregator(aggregator.initialize(np.float32), x), clients(np.float32)
        )
