"""Who takes part, with which batches."""

import dataclasses

import numpy as np
import pytest

from helpers import assert_same
from learning_helpers import CLIENTS, DATA, SIZES
from tff_jax import data
from tff_jax.learning.training.scheduling.schedule import Schedule
from tff_jax.learning.training.scheduling.world import Devices

SCHEDULE = Schedule(data=DATA, sampler=lambda round: [3, round % 3], batch_size=4, epochs=2, seed=5)


def test_a_cohort_is_the_samplers_with_its_epochs_of_batches():
    plan, batches = SCHEDULE.cohort(3)
    assert plan.clients.tolist() == [client["index"] for client in batches] == [3, 0]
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


@pytest.mark.seeds(2)
def test_a_blocks_batches_are_those_that_each_of_its_rounds_would_make(seed):
    rng = np.random.default_rng(seed)
    kinds = data.UniformSampler, data.PoissonSampler, data.CyclicSampler
    weighted = [data.WeightedSampler(weights, 2) for weights in ([1, 1, 0, 0, 0, 0], SIZES)]
    choices = {
        "sampler": [*(k(6, 2, seed=s) for k in kinds for s in (0, 1)), *weighted],
        "batch_size": [2, 4],
        "epochs": [1, 2],
        "shuffle": [False, True],
        "seed": [0, 1],
        "seeded_by": [None, DATA],
        "devices": [
            Devices(),
            Devices(epochs=np.arange(1, 7)),
            Devices(availability=np.full(6, 0.5)),
        ],
    }
    schedule = dataclasses.replace(SCHEDULE, data=data.from_clients(zip("abcdef", CLIENTS)))
    for name in rng.choice(list(choices), 60):
        value = choices[name][rng.integers(len(choices[name]))]
        schedule = dataclasses.replace(schedule, **{name: value})
        cohorts = [schedule.cohort(round) for round in (4, 5, 6)]
        together = schedule.batches(4, [cohort.plan for cohort in cohorts])
        assert_same(list(together), [client for cohort in cohorts for client in cohort.batches])
