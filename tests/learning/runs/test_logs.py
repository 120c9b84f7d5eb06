"""A CSV file that a spreadsheet has saved again is either read rightly, or refused and kept."""

import shutil

import numpy as np
import pytest

from learning_helpers import SHARES_ALGORITHMS, algorithm, secretly_noised, train, without_plots
from tff_jax import learning
from tff_jax.learning.runs import curves
from tff_jax.learning.runs.folder import logs

pytestmark = SHARES_ALGORITHMS

ALTERED = {
    "semicolons": b"round;test_loss\r\n1;0,75\r\n",
    "decimal commas": b'round,test_loss\r\n1,"0,75"\r\n',
    "percentages": b"round,test_accuracy\n1,75%\n",
    "thousands": b'round,test_loss\n"1,000",0.75\n',
    "a title": b"My run\nround,test_loss\n1,0.75\n",
    "UTF-16": "round\ttest_loss\r\n1\t0.75\r\n".encode("utf-16"),
    "Windows-1252": "round,test_loss,note\n1,0.75,é\n".encode("cp1252"),
}


@pytest.fixture(autouse=True)
def no_plots():
    with without_plots():
        yield


def test_a_mark_of_byte_order_and_other_line_ends_change_nothing(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_bytes(b'\xef\xbb\xbfround,test_loss,note\r\n1,7.5E-1,"1,9"\r\n2,0.5\r\n3,0.')
    assert logs.read_csv(path) == [
        {"round": 1, "test_loss": 0.75, "note": "1,9"},
        {"round": 2, "test_loss": 0.5},  # The third was being written when the run was killed.
    ]


def test_a_long_cell_comes_back(tmp_path):
    matrix = np.ones((300, 300), int).tolist()
    (tmp_path / "metrics.csv").write_bytes(logs.to_csv([["round", "test_matrix"], [1, matrix]]))
    assert logs.read_csv(tmp_path / "metrics.csv") == [{"round": 1, "test_matrix": str(matrix)}]


@pytest.mark.parametrize("content", ALTERED.values(), ids=ALTERED)
def test_another_form_is_not_plotted_and_is_kept_when_the_run_goes_on(content, tmp_path):
    train(algorithm("fed_avg"), 1, out=tmp_path)
    (tmp_path / "metrics.csv").write_bytes(content)
    with pytest.raises(ValueError, match="save it as CSV in UTF-8 with commas and decimal points"):
        learning.plot([tmp_path], tmp_path / "plot.png")
    with pytest.warns(UserWarning, match=r"It is kept as metrics\.earlier-1\.csv"):
        rows = train(algorithm("fed_avg"), 2, out=tmp_path).metrics
    assert (tmp_path / "metrics.earlier-1.csv").read_bytes() == content
    logged = logs.read_csv(tmp_path / "metrics.csv")
    assert [row["train_loss"] for row in logged] == pytest.approx([r["train_loss"] for r in rows])


def test_it_still_shows_that_a_private_run_has_spent_its_epsilon(tmp_path):
    private = secretly_noised(0.8)
    train(private, 1, out=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "metrics.csv").write_bytes(ALTERED["semicolons"])
    with pytest.raises(ValueError, match="has lost its checkpoints"):
        train(private, 1, out=tmp_path)


def test_clients_results_in_another_form_are_refused(tmp_path):
    (tmp_path / "clients.csv").write_text("Client;Examples;Test Accuracy\r\neast;4;0,75\r\n")
    with pytest.raises(ValueError, match=r"clients\.csv is not as tff-jax writes it"):
        curves.client_rows([tmp_path / "metrics.csv"])


async def test_released_values_never_replace_a_file_in_another_form(tmp_path):
    path = tmp_path / "released.csv"
    path.write_bytes(ALTERED["semicolons"])
    with pytest.raises(ValueError, match="not as tff-jax writes it"):
        await learning.ReleaseManager(path).release({"test_loss": 0.5}, 2)
    assert path.read_bytes() == ALTERED["semicolons"]
