"""Who takes part, with which batches."""

import dataclasses

import pytest

from helpers import assert_same
from learning_helpers import DATA, SIZES
from tff_jax import data
from tff_jax.learning.training.schedule import Schedule

SCHEDULE = Schedule(DATA, lambda round: [3, round % 3], 4, 2, None, True, 5)


def test_a_cohort_is_the_samplers_with_its_epochs_of_batches():
    turn, batches = SCHEDULE.cohort(3)
    assert turn.clients.tolist() == [client["index"] for client in batches] == [3, 0]
    seen = [sum(batch["mask"].sum() for batch in client["batches"]) for client in batches]
    assert seen == [2 * SIZES[3], 2 * SIZES[0]]


def test_it_depends_on_the_round_and_not_on_those_before():
    def first_batch(schedule, round):
        return schedule.cohort(round).batches[0]["batches"][0]["y"].tolist()

    forwards = [first_batch(SCHEDULE, round) for round in range(4)]
    assert [first_batch(SCHEDULE, round) for round in (3, 2, 1, 0)] == forwards[::-1]
    assert len(set(map(tuple, forwards))) == 4
    in_order = dataclasses.replace(SCHEDULE, shuffle=False)
    assert_same(first_batch(in_order, 2), DATA[3]["y"][:4].tolist())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sampler": data.UniformSampler(9, 2)}, "has 9 clients"), ({"steps": 3}, "not in both")],
)
def test_what_would_fail_in_a_round_is_refused_before(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(SCHEDULE, **change).check()
