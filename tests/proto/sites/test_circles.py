"""Gates, and the metrics' statistics behind them, against plain counting and scikit-learn."""

import jax
import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given, settings
from hypothesis import strategies as st

from site_helpers import circles_of
from tff_jax.learning.models.objectives import classification
from tff_jax_proto.schemas.sites_pb2 import Item
from tff_jax_proto.sites import circles, statistics
from tff_jax_proto.sites.circles import Rules
from tff_jax_proto.sites.statistics import Standing

histogram = jax.jit(lambda batch: classification.histogram(batch, None))


def total_of(people, rules, may_be_none=False, secret=b"secret"):
    """Each site's number is 1000 times its people."""
    parts = (
        circle.gated("n", np.array([1000 * own]), circles.enough(own, rules, may_be_none))
        for own, circle in zip(people, circles_of(len(people), rules, secret))
    )
    return sum(parts)


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=6),
    st.builds(Rules, st.integers(1, 12), st.integers(1, 3)),
    st.booleans(),
)
def test_a_gate_opens_just_when_the_rules_hold(people, rules, may_be_none):
    found = circles.opened(total_of(people, rules, may_be_none), 1)
    are_enough = sum(people) >= rules.people and np.count_nonzero(people) >= rules.sites
    if are_enough or (may_be_none and not any(people)):
        assert found.tolist() == [1000 * sum(people)]
    else:
        assert found is None


@pytest.mark.parametrize("people", [[1, 1, 1], [2, 1, 1]])
def test_a_shut_gate_shows_neither_the_total_nor_the_count(people):
    totals = np.array([total_of(people, Rules(), secret=b"%d" % n) for n in range(400)])
    shut_slots = (totals[:, :-1:6] % (2**31 - 1) == 0).sum(axis=0)
    assert shut_slots.sum() == 400
    assert shut_slots.min() > 25  # Of 50 expected, in each of the eight.
    assert len(set(totals[:, -1])) == 400


def test_only_the_plain_sum_of_blinded_numbers_means_anything():
    parts = [circle.blinded("n", np.arange(4)) for circle in circles_of(3)]
    assert sum(parts).tolist() == [0, 3, 6, 9]
    for some in *parts, parts[0] + parts[1], parts[0] + 2 * parts[1] + parts[2]:
        assert np.abs(some).min() > 2**40


def released(protection, each, weights=None, is_weighted=False):
    """By default each example is another person's."""
    parts = []
    for place, (values, circle) in enumerate(zip(each, circles_of(len(each)))):
        count = (values if protection == Item.CELLS else values[-1]).sum()
        own = np.ones(round(count)) if weights is None else weights[place]
        parts.append(statistics.encoded(protection, values, Standing(own, is_weighted), circle, ""))
    assert {len(part) for part in parts} == {statistics.size(protection, each[0].shape, Rules())}
    return statistics.decoded(protection, sum(parts), each[0].shape), sum(parts)


@pytest.mark.parametrize(
    ("last_cells", "is_given"),
    [([2, 2, 1], True), ([0, 0, 0], True), ([2, 1, 1], False), ([9, 9, 0], False)],
)
def test_a_table_of_counts_is_given_only_if_each_has_five_people_at_three_sites(
    last_cells, is_given
):
    each = [np.float32([[7, 3], [20, cell]]) for cell in last_cells]
    found, _ = released(Item.CELLS, each)
    assert np.array_equal(found, sum(each)) if is_given else found is None


def test_a_count_that_may_be_one_persons_visits_counts_as_one():
    each = [np.float32([[10, 4]])] * 3
    visits = [np.array([4] + [1] * 10)] * 3
    assert released(Item.CELLS, each)[0] is not None
    assert released(Item.CELLS, each, visits)[0] is None


@pytest.mark.parametrize(
    ("right", "is_given"), [([2, 2, 1], True), ([0, 0, 0], True), ([1, 0, 0], False)]
)
def test_the_right_predictions_of_a_class_need_five_people_too(right, is_given):
    each = [np.float32([[count, 9], [3, 12], [4, 11]]) for count in right]
    found, _ = released(Item.GROUPS, each)
    assert np.array_equal(found, sum(each)) if is_given else found is None


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_server_gets_the_auc_and_no_histogram(classes, is_weighted):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=(3, 60))
    logits = (rng.normal(size=(3, 60, classes)) + np.eye(classes)[labels]).astype(np.float32)
    weights = (rng.uniform(0.5, 2, (3, 60)) if is_weighted else np.ones((3, 60))).astype(np.float32)
    batches = map(classification.Scored, logits, labels, weights)
    each = [np.asarray(histogram(batch)) for batch in batches]
    found, total = released(Item.RANKS, each, weights, is_weighted)
    chances = np.exp(logits.reshape(-1, classes).astype(float))
    chances /= chances.sum(axis=1, keepdims=True)
    expected = sklearn.metrics.roc_auc_score(
        labels.ravel(),
        chances[:, 1] if classes == 2 else chances,
        sample_weight=weights.ravel(),
        multi_class="ovr",
    )
    assert classification.roc_auc(found) == pytest.approx(expected, abs=2e-4)
    assert np.abs(total[: found.size]).min() > 2**30


def test_the_auc_of_a_few_positives_is_withheld():
    histograms = np.zeros((1, 2, 8), np.float32)
    histograms[0, 0] = 5
    histograms[0, 1, 2] = 1
    assert released(Item.RANKS, [histograms] * 3)[0] is None
    assert released(Item.RANKS, [histograms] * 5)[0] is not None


@pytest.mark.parametrize("weight", [1e-6, 1e6, np.nan])
def test_an_auc_whose_weights_dont_fit_in_integers_is_withheld_and_not_wrong(weight):
    usual = np.ones((1, 2, 8), np.float32)
    weights = [np.ones(16)] * 3
    assert released(Item.RANKS, [usual] * 3, weights, True)[0] is not None
    assert released(Item.RANKS, [usual, usual, usual * weight], weights, True)[0] is None
