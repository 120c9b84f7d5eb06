"""A run that diverges stops, and one that has only met a bad client does not."""

import numpy as np
import pytest

from learning_helpers import CLIENTS, DATA, MODEL, SHARES_ALGORITHMS, TYPE, algorithm, without_plots
from tff_jax import data, learning

pytestmark = SHARES_ALGORITHMS


def train(built, clients=DATA, **options):
    return learning.train(built, clients, 40, progress=False, **options)


def scaled(factor, chosen):
    return data.from_clients(
        (client, (x * (factor if client in chosen else 1), y))
        for client, (x, y) in enumerate(CLIENTS)
    )


@pytest.mark.parametrize(
    ("factor", "why"), [(np.nan, "no client's update is finite"), (5, r"the loss went from \d")]
)
def test_it_stops_with_the_reason_and_stays_stopped(factor, why, tmp_path):
    lengths = set()
    for _ in range(2):
        with (
            without_plots(),
            pytest.warns(learning.DivergenceWarning, match=f"{why}.*Lower the learning rate"),
        ):
            result = train(algorithm("fed_avg"), scaled(factor, range(6)), out=tmp_path)
        lengths.add(len(result.metrics))
    assert len(lengths) == 1
    assert len(result.metrics) < 20


def test_a_step_that_overflows_at_the_server_stops_it():
    with pytest.warns(learning.DivergenceWarning, match="server's step overflows"):
        assert len(train(learning.fed_sgd(MODEL, TYPE, 3e38), scaled(9, range(6))).metrics) == 3


def test_bad_clients_and_empty_rounds_are_not_a_divergence():
    with pytest.warns(UserWarning, match="were left out") as caught:
        result = train(algorithm("fed_avg"), scaled(np.nan, [0, 1, 2]), clients_per_round=1)
    assert (len(result.metrics), len(caught)) == (40, 1)
    rows = train(algorithm("median"), scaled(300, [0]), sampler=lambda _: [0, 2, 3, 5]).metrics
    assert (len(rows), rows[-1]["train_loss"] > 1e8) == (40, True)
