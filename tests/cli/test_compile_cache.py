"""The command's cache of compiled programs. Only a new process shows what it holds."""

import os

import numpy as np
import pytest

import tff_jax as tff
from helpers import run_python

pytestmark = pytest.mark.slow

RUN = """
    import jax
    from tff_jax._cli import main
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    assert main(["run", "square.tffjax", "in.json"]) == 0
    print("hit" if "/jax/compilation_cache/cache_hits" in events else "compiled")
"""


@pytest.fixture
def run(tmp_path):
    tff.save(tff.jax_computation(lambda x: x * x, np.int32), tmp_path / "square.tffjax")
    (tmp_path / "in.json").write_text("7")

    def run(**variables):
        env = os.environ | {"TFF_JAX_CACHE": str(tmp_path / "cache")} | variables
        result, source = run_python(RUN, cwd=tmp_path, env=env).split()
        assert result == "49"
        return source

    return run


def test_a_second_run_compiles_nothing_and_a_damaged_cache_is_rebuilt(run, tmp_path):
    assert [run(), run()] == ["compiled", "hit"]
    for entry in (tmp_path / "cache" / "compiled").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:20])
    assert [run(), run(), run()] == ["compiled", "compiled", "hit"]


def test_a_cache_that_cannot_be_written_is_done_without(run, tmp_path):
    assert run(TFF_JAX_CACHE=str(tmp_path / "in.json")) == "compiled"


def test_jaxs_own_setting_turns_it_off(run, tmp_path):
    assert run(JAX_ENABLE_COMPILATION_CACHE="false") == "compiled"
    assert not (tmp_path / "cache").exists()
