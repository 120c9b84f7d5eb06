"""Large frozen weights are held once: in memory, in a run's folder and in a saved computation."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stored_run
import tff_jax as tff
from helpers import DATA as SAMPLES
from helpers import WAYS, assert_same
from learning_helpers import COHORTS, DATA, SHARES_ALGORITHMS, START, TYPE, run, without_plots
from tff_jax import learning
from tff_jax_executor.values import held, host

pytestmark = SHARES_ALGORITHMS

TABLE = np.float32(np.random.default_rng(0).normal(size=(3, 100_000)))


def model(table=TABLE):
    def apply(params, x):
        return jnp.tanh(x @ params["table"][:, 7:10]) @ params["w"]

    params = {"table": table, "w": START}
    return learning.from_jax(apply, params, frozen="table", loss=lambda a, b: (a - b) ** 2)


@pytest.fixture(autouse=True)
def no_plots():
    with without_plots():
        yield


@functools.cache
def traced():
    return learning.fed_adam(model(), TYPE, 0.1, 0.1)


def fed_adam(table=TABLE):
    """The algorithm on a new model with this table, from one compiled round."""
    return traced().varied(weights_of=model(table))


def train(rounds, table=TABLE, **options):
    algorithm = fed_adam(table)
    return learning.train(algorithm, DATA, rounds, clients_per_round=3, progress=False, **options)


def test_a_round_returns_the_very_same_array_which_no_one_can_change(engine):
    given = TABLE.copy()
    algorithm = fed_adam(given)
    given[:] = 0
    history, _ = run(algorithm, COHORTS[:2])
    first, last = (
        state.weights.frozen["table"] for state in (algorithm.initialize(), history[1][0])
    )
    assert first is last or engine == "reference"
    np.testing.assert_array_equal(last, TABLE)
    with pytest.raises(ValueError, match="read-only"):
        last[0, 0] = 1


@pytest.mark.slow
@pytest.mark.seeds(3)
def test_holding_changes_no_result(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    table = TABLE[:, : rng.integers(10, 50)].astype([jnp.bfloat16, "f", "e"][seed % 3])
    make = rng.choice([learning.fed_avg, learning.fed_nova, learning.mime_lite])
    expected = run(make(model(table), TYPE, 0.1), COHORTS[:2])
    monkeypatch.setattr(held, "LEAST_BYTES", 0)
    algorithm = make(model(table), TYPE, 0.1)
    assert held.of(algorithm.initialize().weights.frozen["table"])
    with list(WAYS.values())[rng.integers(len(WAYS))]():
        assert_same(run(algorithm, COHORTS[:2]), expected)


def test_other_frozen_weights_in_a_state_are_the_ones_used():
    algorithm = traced()
    other = learning.fed_adam(model(-TABLE), TYPE, 0.1, 0.1)
    algorithm.next(state := algorithm.initialize(), cohort := DATA.cohort([0, 3], 4))
    state = state._replace(weights=state.weights._replace(frozen={"table": -TABLE, "w": None}))
    assert_same(algorithm.next(state, cohort), other.next(other.initialize(), cohort))


def test_a_folder_has_them_once_and_resumes_only_with_the_same(tmp_path):
    train(2, out=tmp_path, checkpoint_every=1)
    altered = TABLE.copy()
    altered[0, -1] = np.nextafter(altered[0, -1], 9, dtype="f")
    with pytest.raises(ValueError, match="frozen weights are not exactly those of the run"):
        train(4, altered, out=tmp_path)
    result = train(4, out=tmp_path, save_computations=True)
    assert_same(result.state, train(4).state, 0, 0)
    large = [path.name for path in tmp_path.rglob("*") if path.stat().st_size > TABLE.nbytes / 4]
    assert large == ["weights.safetensors"]
    first = tff.load(tmp_path / "initialize.tffjax")()["weights"]
    assert_same(jax.tree.leaves(first), [TABLE, START])
    (tmp_path / "weights.safetensors").unlink()
    with pytest.raises(ValueError, match="Keep the two files together"):
        tff.load(tmp_path / "initialize.tffjax")


def test_a_saved_initialize_has_them_after_its_proto(tmp_path):
    path = tmp_path / "initialize.tffjax"
    tff.save(traced().initialize, path)
    content, loaded = path.read_bytes(), tff.load(path)
    assert content[12] == 2
    nested = tff.federated_computation(lambda: loaded())
    for computation in loaded, nested:
        assert_same(jax.tree.leaves(computation()["weights"]), [TABLE, START])
    for damaged in content[:-99], content + b"\n", content[:-999] + b"?" + content[-998:]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="altered"):
            tff.load(path)


def test_a_stored_run_with_held_weights_opens_and_continues(tmp_path):
    """Its weights are few, and were held all the same."""
    folder = shutil.copytree(SAMPLES / "runs/v2-frozen", tmp_path / "old")
    for name in "initialize.tffjax", "alone.tffjax":
        assert tff.load(folder / name)()["weights"]["frozen"]["base"].tolist() == [[1, 2], [3, 4]]
    assert_same(stored_run.adapt(folder, 4).weights, stored_run.adapt(None, 4).weights)


def test_a_batch_that_cannot_fit_is_refused_with_what_to_lower(monkeypatch):
    monkeypatch.setattr(host, "allowed_memory", lambda: 2**30)

    def apply(w, x):
        return jnp.sort(x[:, :1] * jnp.arange(2**27), 1)[:, :3] @ w

    algorithm = learning.fed_avg(learning.from_jax(apply, START, loss=jnp.subtract), TYPE, 0.1)
    with (
        tff.create_local_execution_context(devices=jax.devices("cpu")[:1], group_size=1),
        pytest.raises(MemoryError, match=r"may use 1\.0\. Lower the batch size"),
    ):
        algorithm.next(algorithm.initialize(), DATA.cohort([0], 4))
