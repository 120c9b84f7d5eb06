"""The command's cache of compiled programs. Only a new process shows what it holds."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

import tff_jax as tff
from helpers import run_python
from tff_jax._cli import compile_cache

RUN = """
    import jax
    from tff_jax._cli import main
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    assert main(["run", "square.tffjax", "in.json"]) == 0
    print("hit" if "/jax/compilation_cache/cache_hits" in events else "compiled")
"""


@pytest.fixture
def square(cli):
    """The current folder has a computation and its argument."""
    tff.save(tff.jax_computation(lambda x: x * x, np.int32), "square.tffjax")
    Path("in.json").write_text("7")


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_a_damaged_entry_is_passed_over(square, monkeypatch):
    monkeypatch.setenv("TFF_JAX_CACHE", "cache")
    assert run_python(RUN).split() == ["49", "compiled"]
    assert run_python(RUN).split() == ["49", "hit"]
    for entry in Path("cache/compiled").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:20])
    assert run_python(RUN).split() == ["49", "compiled"]


def test_a_cache_that_cannot_be_written_is_done_without(square, cli, monkeypatch):
    monkeypatch.setenv("TFF_JAX_CACHE", "in.json")
    assert not is_on()
    assert cli("run square.tffjax in.json") == "49\n"


def test_jaxs_own_setting_turns_it_off(square, cli, monkeypatch, request):
    monkeypatch.setenv("TFF_JAX_CACHE", "cache")
    jax.config.update("jax_enable_compilation_cache", False)
    request.addfinalizer(lambda: jax.config.update("jax_enable_compilation_cache", True))
    assert not is_on()
    assert cli("run square.tffjax in.json") == "49\n"
    assert not Path("cache").exists()


def is_on():
    with compile_cache.enabled():
        values = jax.config.values
        return values["jax_enable_compilation_cache"] and bool(values["jax_compilation_cache_dir"])


@pytest.mark.parametrize(
    ("modes", "is_trusted"),
    [
        ({"cache/compiled": 0o755}, True),
        ({"cache": 0o1777}, True),
        ({"cache/compiled/entry": 0o666}, True),  # Nobody else can reach it.
        ({"cache/compiled": 0o777}, False),
        ({"cache/compiled": 0o1777}, False),
        ({"cache/compiled": 0o770}, False),
        ({"cache": 0o777}, False),
        ({".": 0o707}, False),
        ({"cache/compiled": 0o755, "cache/compiled/entry": 0o666}, False),
    ],
)
@pytest.mark.parametrize("is_jaxs", [False, True])
def test_a_cache_that_others_can_change_is_not_used(
    modes, is_trusted, is_jaxs, tmp_path, monkeypatch, request
):
    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path / "cache"))
    assert is_on()
    (tmp_path / "cache/compiled/entry").touch(0o600)
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    if is_jaxs:
        (tmp_path / "link").symlink_to("cache/compiled")
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / "link"))
        request.addfinalizer(lambda: jax.config.update("jax_compilation_cache_dir", None))
    if is_trusted:
        assert is_on()
    else:
        with pytest.warns(UserWarning, match="others can write to"):
            assert not is_on()


def test_another_users_cache_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path))
    assert is_on()
    if os.geteuid() == 0:
        os.chown(tmp_path / "compiled", 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(UserWarning, match="others can write to"):
        assert not is_on()
