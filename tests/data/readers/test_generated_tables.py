"""A random table, saved in a random ordinary way, reads back as the table that it was."""

import csv
import io
import random

import numpy as np
import pytest

from tff_jax import data

NAMES = "age dose weight height sex smoker note region score level größe".split()
NAMES += ["blood pressure", "temp (°C)", "cost, total"]
WORDS = ["yes", "no", "north site", "São Paulo", "a;b", "x, y", 'the "big" one', "5 mg/L", "µ", "y"]


def table(rng):
    """Columns of numbers or texts, with None where there is no value."""
    count, rate = rng.choice([3, 12, 60, 300]), rng.choice([0, 0, 0.05, 0.3])
    columns = {}
    for name in rng.sample(NAMES, rng.randint(1, 7)):
        words, places = rng.sample(WORDS, 3), rng.choice([0, 1, 2, 4])
        if rng.random() < 0.3 and columns:
            values = [rng.choice(words) for _ in range(count)]
        else:
            values = [round(rng.gauss(20, 400), places) for _ in range(count)]
        columns[name] = [
            None if at > 1 and rng.random() < rate else x for at, x in enumerate(values)
        ]
    return columns | {"outcome": [rng.choice(["ill", "well"]) for _ in range(count)]}


def saved(columns, rng):
    delimiter, gap = rng.choice(",,;;\t|"), rng.choice(["", "NA", "n/a", "?", "#N/A"])
    mark = rng.choice(".,") if delimiter != "," or rng.random() < 0.2 else "."

    def cell(value, others):
        if value is None:
            return gap if isinstance(others[0], float) else ""
        if isinstance(value, str):
            return value
        text = f"{value:.4f}".rstrip("0").rstrip(".")
        return (text + "0" * (text[-4:-3] == ".")).replace(".", mark)  # 1.250 would be ambiguous.

    rows = [
        [cell(x, own) for x, own in zip(row, columns.values())] for row in zip(*columns.values())
    ]
    rows.insert(0, [rng.choice([str.lower, str.title])(name) for name in columns])
    if rng.random() < 0.2:
        rows = [[place or "", *row] for place, row in enumerate(rows)]
    for _ in range(rng.choice([0, 0, 3])):
        rows.insert(rng.randint(0, len(rows)), rng.choice([[], [""] * len(rows[-1])]))
    if rng.random() < 0.3:
        width = max(map(len, rows))
        rows[:0] = [["Clinic survey 2026", *[""] * rng.choice([0, width - 1])], []]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    end = rng.choice(["\n", "\r\n", "\r"])
    csv.writer(
        text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=end
    ).writerows(rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"]))


@pytest.mark.seeds(30)
def test_generated_table_reads_as_it_was(seed, tmp_path):
    rng = random.Random(seed)
    columns = table(rng)
    (tmp_path / "a.csv").write_bytes(saved(columns, rng))
    read = data.read(tmp_path / "a.csv")[0]
    assert list(read) == [name.lower() for name in columns]
    for got, values in zip(read.values(), columns.values()):
        gap = "" if isinstance(values[0], str) else np.nan
        np.testing.assert_array_equal(got, [gap if x is None else x for x in values])
