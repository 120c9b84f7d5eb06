"""For the tests that have the fixture `cli`."""

import csv
from pathlib import Path

TABLE = "--data table.csv --client-column clinic --label-column outcome"


def metrics(folder="run"):
    with open(Path(folder, "metrics.csv")) as file:
        return list(csv.DictReader(file))
