import pytest

from cli_helpers import write_table


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, which has `table.csv`."""
    monkeypatch.chdir(tmp_path)
    write_table()
