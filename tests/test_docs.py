"""The code and the links in the README and the docs."""

import re
from pathlib import Path

import numpy as np
import pytest

import tff_jax as tff

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.name
)
def test_the_code_on_each_page_runs_and_prints_what_it_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, page.name, "exec"), {"__name__": "page"})
    printed = capsys.readouterr().out.splitlines()
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert [line for line in promised if line not in printed] == []


@pytest.mark.slow
def test_the_code_on_the_sites_page_runs(federation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    federation.start()
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/sites.md").read_text(), re.DOTALL)
    exec(code, found := {"__name__": "page"})
    ages = [age for table in federation.columns.values() for age in table["age"]]
    np.testing.assert_array_equal(found["counts"], np.histogram(ages, range(0, 121, 10))[0])
    assert found["result"].metrics[-1]["test_accuracy"] > 0.7
    assert len(tff.learning.predict("run", "data/east.csv")["prediction"]) == 37


def test_the_links_in_the_docs_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / path).exists(), (page.name, path)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / path).read_text().lower()
