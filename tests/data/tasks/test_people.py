"""Whose each row is: named by the user, or found among the columns."""

import numpy as np
import pandas as pd
import pytest

from tff_jax import data
from tff_jax.data import _dataset
from tff_jax.data.tasks.task import details_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = np.arange(120)


def load(columns, **options):
    """The input `x` is the row's number."""
    frame = pd.DataFrame({"x": ROWS + 0.5, "label": ROWS % 2} | columns)
    return data.load(frame, standardize=False, **options)


def numbers(part):
    return np.concatenate([part[client]["x"][:, -1] for client in part]).astype(int)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"patient_id": ROWS // 4}, "patient_id"),
        ({"Patient No": ROWS // 40}, "Patient No"),
        ({"subject#": ROWS // 20}, "subject#"),
        ({"mrn": ROWS, "name": [f"Someone {i // 3}" for i in ROWS]}, "name"),
        ({"id": ROWS, "household_id": ROWS // 3}, "household_id"),
        ({"mrn": ROWS, "doctor_id": ROWS // 4}, "mrn"),
        ({"encounter_id": ROWS, "admission_type_id": ROWS % 8}, None),
        ({"subject": ["art", "maths"] * 60, "patient_age": ROWS // 4}, None),
        ({"patient": ["yes", "no"] * 60}, None),
    ],
)
def test_the_column_is_found(columns, expected):
    assert details_of(load(columns)).report.person == expected


@pytest.mark.parametrize(
    "options",
    [
        {"person_column": "who"},
        {"person_column": "WHO", "ignore_columns": ["who"]},
        {"person_column": "who", "client_column": "ward"},
    ],
)
def test_rows_keep_their_people_through_splits_and_partitions(options):
    task = load({"who": [f"P{i // 4}" for i in ROWS], "ward": ROWS % 3}, **options)
    assert "who" not in [entry["column"] for entry in task.inputs]
    parts = task.test, data.partition_iid(task.train, 7).map(dict).split_examples(0.5)[0]
    pairs = {pair for part in parts for pair in zip(_dataset.people(part), numbers(part) // 4)}
    assert len(pairs) == len({key for key, _ in pairs}) == len({person for _, person in pairs})


def test_an_id_that_is_ignored_still_says_whose_the_rows_are():
    task = load({"patient_id": ROWS // 4}, ignore_columns=["patient_id"])
    assert np.array_equal(_dataset.people(task.train), numbers(task.train) // 4)


def test_without_a_column_the_people_are_the_first_clients():
    task = load({"ward": ROWS % 3}, client_column="ward")
    dealt = data.partition_iid(task.train, 5)
    assert np.array_equal(_dataset.people(dealt), numbers(dealt) % 3)
    assert _dataset.people(load({}).train) is None


def test_the_user_may_say_that_no_column_names_people():
    task = load({"patient_id": ROWS // 4}, person_column="none")
    assert _dataset.people(task.train) is None


def test_a_column_that_isnt_there_is_named():
    with pytest.raises(ValueError, match="There is no column 'whom'"):
        load({"who": ROWS}, person_column="whom")
