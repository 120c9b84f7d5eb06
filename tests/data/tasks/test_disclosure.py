"""What the sites' survey gives away, and what it keeps. Simulated sites answer as real ones do."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from site_helpers import circles_of
from tff_jax import data
from tff_jax.data.tasks import findings, summary
from tff_jax.data.tasks.at_sites import seals
from tff_jax.data.tasks.task import details_of
from tff_jax_proto.sites.circles import Rules

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SITES, ROWS = "abcd", 40


def frame(**columns):
    """Each of `columns` has a default cell, and then the first cells of the first sites."""
    rng = np.random.default_rng(0)
    table = {
        "site": np.repeat(list(SITES), ROWS),
        "age": rng.normal(50, 10, len(SITES) * ROWS).round(1),
        "label": ["ill", "well"] * (len(SITES) * ROWS // 2),
    }
    for name, (default, *firsts) in columns.items():
        firsts += [[]] * (len(SITES) - len(firsts))
        rest = default if isinstance(default, list) else [default] * ROWS
        table[name] = [cell for own in firsts for cell in [*own, *rest[len(own) :]]]
    return pd.DataFrame(table)


def load(table, **options):
    options = {"min_people": 5, "test_fraction": 0} | options
    return data.load(table, client_column="site", **options)


def entry(task, name):
    return next((each for each in task.inputs if each["column"] == name), None)


def report(task):
    return details_of(task).report


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([5, 5], "gout"), ([5, 4, 4, 4], "other"), ([30], "other"), ([1], "other")],
)
def test_a_text_needs_five_people_at_each_of_two_sites(counts, expected):
    task = load(frame(illness=["flu", *(["gout"] * count for count in counts)]))
    assert entry(task, "illness")["categories"] == ["flu", expected]
    x = np.concatenate([task.train[site]["x"] for site in SITES])
    assert x[:, 1:].sum(axis=0).tolist() == [len(x) - sum(counts), sum(counts)]


def test_one_persons_visits_count_once():
    visits = [f"P{row // 5}" for row in range(ROWS)]
    table = frame(illness=["flu", ["gout"] * 10, ["gout"] * 10], patient_id=[visits])
    task = load(table)
    assert entry(task, "illness")["categories"] == ["flu", "other"]
    assert report(task).left_out == {"patient_id": "the person"}
    named = load(table.rename(columns={"patient_id": "who"}), person_column="who")
    assert named.inputs == task.inputs
    assert "gout" in entry(load(table, person_column="none"), "illness")["categories"]


def test_a_column_that_leaves_too_few_people_is_named():
    with pytest.raises(ValueError, match="told apart by 'name'; if that is wrong, give --person"):
        load(frame(name=[["aspirin", "warfarin"] * (ROWS // 2)]))


def test_the_five_can_be_raised():
    table = frame(illness=["flu", ["gout"] * 9, ["gout"] * 9])
    assert entry(load(table, min_people=10), "illness")["categories"] == ["flu", "other"]


def test_a_declared_text_needs_no_people():
    table = frame(illness=["flu", ["gout"], ["pox"]])
    task = load(table, categories={"illness": ["flu", "gout"]})
    assert entry(task, "illness") == {"column": "illness", "categories": ["flu", "gout"]}


def test_sites_may_spell_a_text_in_their_own_ways():
    task = load(frame(illness=["flu", ["Gout"] * 5, ["GOUT"] * 5], sex=["Other", ["x"]]))
    assert entry(task, "illness")["categories"] == ["flu", "gout"]
    assert entry(task, "sex") == {"column": "sex", "categories": ["Other"], "other": "Other"}


def test_a_column_of_only_rare_texts_is_left_out():
    table = frame().assign(note=[f"note {row // 3}" for row in range(len(SITES) * ROWS)])
    assert report(load(table)).left_out == {"note": "too few people or sites"}


@pytest.mark.parametrize(
    ("firsts", "is_kept"),
    [
        ([[1.5, 2.5], [3.5, 4.5], [5.5]], True),
        ([[1.5, 2.5], [3.5], [5.5]], False),
        ([list(range(1, 30)), list(range(1, 30))], False),
        ([[48213.5]], False),
    ],
)
def test_a_mean_needs_five_people_and_three_sites(firsts, is_kept):
    table = frame(load=[np.nan, *firsts])
    found = entry(load(table), "load")
    if is_kept:
        values = np.concatenate(firsts)
        assert (found["mean"], found["scale"]) == pytest.approx((values.mean(), values.std()))
    else:
        assert found is None
        assert entry(load(table, ranges={"load": (0, 1e5)}), "load")["range"] == [0, 1e5]


@pytest.mark.parametrize("usual", [0.0, -1.0])
def test_a_value_that_stands_alone_among_equal_ones_is_not_in_a_mean(usual):
    assert entry(load(frame(load=[usual, [48213.5]])), "load") is None
    assert entry(load(frame(load=[usual, [1.0] * 5])), "load") is not None


@pytest.mark.parametrize(
    ("counts", "shown"), [([1], "some"), ([2, 2, 2], "6"), ([7, 4], "some"), ([4] * 4, "16")]
)
def test_rows_with_a_rare_label_are_left_out_and_counted(counts, shown):
    table = frame(label=[["ill", "well"] * (ROWS // 2), *(["dead"] * count for count in counts)])
    with pytest.warns(UserWarning, match=f"Rows with a rare label are left out: {shown}\\."):
        task = load(table)
    assert task.classes == ["ill", "well"]
    assert task.train.sizes.sum() == len(SITES) * ROWS - sum(counts)
    assert entry(task, "age")["mean"] == pytest.approx(table.age[table.label != "dead"].mean())


def test_a_site_with_labels_of_its_own_is_not_dropped_in_silence():
    table = frame()
    table.loc[table.site == "b", "label"] = ["Y", "N"] * (ROWS // 2)
    with pytest.raises(ValueError, match=r"Too many labels in 'label' are rare.*--categories"):
        load(table)
    assert len(load(table, categories={"label": ["ill", "well", "Y", "N"]}).classes) == 4


def test_whole_numbers_that_are_mostly_rare_are_a_quantity():
    table = frame().assign(label=np.random.default_rng(0).geometric(0.02, len(SITES) * ROWS))
    task = load(table.rename(columns={"label": "days"}), label_column="days")
    assert (task.classes, task.train.sizes.sum()) == (None, len(table))


def test_a_test_set_of_a_few_people_is_none():
    with pytest.warns(UserWarning, match="There is no test set, since it would have fewer than 5"):
        assert not len(load(frame(), test_fraction=0.01).test)


def test_central_data_has_no_sites_to_simulate():
    with pytest.raises(ValueError, match="simulates sites"):
        data.load(frame().drop(columns="site"), min_people=5)


TEXTS = st.sets(st.text(max_size=80).map(json.dumps), max_size=4)


@settings(max_examples=100)
@given(st.lists(TEXTS, min_size=1, max_size=5), TEXTS, st.sampled_from([1, 2, 3]))
def test_a_sealed_text_opens_just_when_enough_sites_send_it(own, shared, sites):
    each = [texts | (shared if place < 2 else set()) for place, texts in enumerate(own)]
    circles = circles_of(len(each), Rules(5, sites))
    items = {x for texts, c in zip(each, circles) for text in texts for x in seals.sealed(text, c)}
    holders = {text: sum(text in texts for texts in each) for text in set().union(*each)}
    assert sorted(seals.opened(items)) == sorted(t for t in holders if holders[t] >= min(sites, 2))


def test_a_sealed_text_cant_be_tried_or_told_by_its_length():
    def sent(text, secret):
        return seals.sealed(text, circles_of(3, secret=secret)[0])

    assert not set(sent("Ann Ashby", b"one")) & set(sent("Ann Ashby", b"another"))
    assert sent("Ann Ashby", b"one") == sent("Ann Ashby", b"one")  # No second point on its line.
    assert list(map(len, sent("Bo", b"one"))) == list(map(len, sent("Ann Ashby " * 5, b"one")))


@pytest.mark.parametrize(
    ("gaps", "shown"), [([2, 2, 1], "5"), ([2, 1, 1], "some"), ([6, 6], "some")]
)
def test_a_test_sets_gaps_are_counted_only_for_five_people_at_three_sites(gaps, shown):
    doses = list(np.linspace(1, 2, ROWS))
    tested = frame(dose=[doses, *([np.nan] * count for count in gaps)])
    task = load(frame(dose=[doses]), test_source=tested)
    assert report(task).filled == {"dose": findings.SOME if shown == "some" else 5}
    assert f"; {shown} empty cells get 1.5" in summary.full(*details_of(task)[:2])
