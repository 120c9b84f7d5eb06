"""The cache of compiled programs. Only a new process shows what it holds."""

import os
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import tff_jax as tff
from helpers import run_python
from tff_jax._support import compile_cache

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


TRAIN = """
    import jax
    from tff_jax import data, learning
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    task = data.load("synthetic")
    model = learning.builtin_model("linear", task)
    algorithm = learning.scaffold(model, task.train.batch_type(10), 0.1, population=len(task.train))
    result = learning.train(algorithm, task.train, 3, test=task.test, progress=False)
    assert jax.config.values["jax_compilation_cache_dir"] is None
    misses = events.count("/jax/compilation_cache/cache_misses")
    hits = events.count("/jax/compilation_cache/cache_hits")
    print(misses, hits, result.metrics[-1]["test_loss"])
"""


@pytest.mark.slow
def test_a_second_python_process_trains_without_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path))
    misses, hits, loss = run_python(TRAIN).split()
    assert int(misses) > 0 and hits == "0"
    assert run_python(TRAIN).split() == ["0", misses, loss]


@pytest.mark.parametrize("limit", [("_MAX_FILES", 3), ("_MAX_BYTES", 35)])
def test_a_full_cache_loses_what_was_used_longest_ago(limit, tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(compile_cache, *limit)
    folder = tmp_path / "compiled"
    folder.mkdir(0o700)
    for name, read, written in ("a", 9, 1), ("b", 2, 2), ("c", 1, 7), ("d", 3, 3), ("e", 5, 5):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (read, written))
    assert is_on()
    assert sorted(os.listdir(folder)) == ["a", "c", "e"]


def test_the_folder_is_read_once_and_not_for_each_program(tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path))
    with mock.patch.object(os, "scandir", wraps=os.scandir) as scandir:
        for number in range(3):
            with compile_cache.enabled():
                jax.jit(lambda x, number=number: x + 0.123 * number)(np.float32(1))
    assert scandir.call_count <= 1
    assert len(list(tmp_path.glob("compiled/*-cache"))) == 3


def test_it_stays_on_until_the_last_run_ends(tmp_path, monkeypatch):
    monkeypatch.setenv("TFF_JAX_CACHE", str(tmp_path))
    first = compile_cache.enabled()
    first.__enter__()
    with compile_cache.enabled():
        first.__exit__(None, None, None)
        assert jax.config.values["jax_compilation_cache_dir"]
    assert jax.config.values["jax_compilation_cache_dir"] is None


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
