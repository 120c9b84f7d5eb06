"""Program logic written against `federated_language.program` alone."""

import collections
import csv

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_jax as tff
from helpers import assert_same
from learning_helpers import BATCH, DATA, SHARES_ALGORITHMS, algorithm
from tff_jax import learning

pytestmark = SHARES_ALGORITHMS

Saved = collections.namedtuple("Saved", "state round iterator")


async def logic(initialize, train, source, rounds, states, releases):
    fl.program.check_in_federated_context()
    state, iterator, start = initialize(), source.iterator(), 1
    saved, _ = await states.load_latest(
        Saved(await fl.program.materialize_value(state), 0, iterator)
    )
    if saved is not None:
        state, start, iterator = saved.state, saved.round + 1, saved.iterator
    for number in range(start, rounds + 1):
        state, metrics = train(state, iterator.select(3))
        await releases.release(metrics, key=number)
        if number % 2 == 0:
            await states.save(Saved(state, number, iterator), number)
    return await fl.program.materialize_value(state)


@pytest.mark.parametrize("name", ["fed_adam", "dp_fed_avg"])
@pytest.mark.slow
async def test_program_logic_runs_and_resumes(name, tmp_path):
    built, source = algorithm(name), learning.DataSource(DATA, BATCH, seed=2)

    @tff.federated_computation(built.initialize.type_signature.result, source.federated_type)
    def train(state, cohort):
        result = built.next(state, cohort)
        return result.state, result.metrics

    context = fl.program.NativeFederatedContext(tff.create_async_local_execution_context())
    with fl.framework.get_context_stack().install(context):
        for rounds in 3, 7:
            managers = (
                learning.StateManager(tmp_path, keep=2),
                learning.ReleaseManager(tmp_path / "m.csv"),
            )
            state = await logic(built.initialize, train, source, rounds, *managers)
    expected = learning.train(
        built, DATA, 7, sampler=tff.data.UniformSampler(6, 3, seed=2), seed=2, progress=False
    )
    assert_same(jax.tree.leaves(state), jax.tree.leaves(expected.state), rtol=0, atol=0)
    assert_same(built.model.weights(state), expected.weights)
    with open(tmp_path / "m.csv") as file:
        assert [int(row["round"]) for row in csv.DictReader(file)] == list(range(1, 8))
    assert await managers[0].get_versions() == [4, 6]


async def test_any_state_comes_back_and_damage_falls_back(tmp_path):
    manager = learning.StateManager(tmp_path)
    assert await manager.load_latest(None) == (None, 0)
    state = {
        "b": [1, 2.5, None, "é", b"\0"],
        "a": Saved(np.ones(2, jnp.bfloat16), np.int64(2**40), jax.random.key(1)),
    }
    await manager.save(state, 1)
    await manager.save([np.array(["x", "y"])], 2)
    assert_same(await manager.load(1, state), state)
    assert (await manager.load(2, None))[0].tolist() == ["x", "y"]
    with pytest.raises(fl.program.ProgramStateExistsError):
        await manager.save(state, 2)
    with pytest.raises(fl.program.ProgramStateNotFoundError):
        await manager.load(3, state)
    with pytest.raises(TypeError, match="Serializable"):
        await manager.save(object(), 3)
    (tmp_path / "00000002.safetensors").write_bytes(b"cut")
    with pytest.warns(UserWarning, match="damaged"):
        assert (await manager.load_latest(state))[1] == 1


async def test_released_text_stays_text_and_new_metrics_get_columns(tmp_path):
    manager = learning.ReleaseManager(tmp_path / "m.csv")
    await manager.release({"train": {"loss": np.float32(-0.5)}, "=who": "=1+1"}, 1)
    await manager.release({"counts": np.arange(2)}, 2)
    assert (
        tmp_path / "m.csv"
    ).read_text() == "round,train/loss,'=who,counts\n1,-0.5,'=1+1,\n2,,,\"[0, 1]\"\n"


def test_an_iterator_is_serializable_without_its_data():
    source = learning.DataSource(DATA, BATCH)
    iterator = source.iterator()
    iterator.select(2)
    copy = type(iterator).from_bytes(iterator.to_bytes())
    assert_same(list(copy.select(2)), list(iterator.select(2)))


async def test_a_log_of_one_column_is_continued(tmp_path):
    await learning.ReleaseManager(tmp_path / "m.csv").release({}, 1)
    await learning.ReleaseManager(tmp_path / "m.csv").release({"a;b": 0.5}, 2)
    await learning.ReleaseManager(tmp_path / "m.csv").release({"a;b": "1;2;3"}, 3)
    assert (tmp_path / "m.csv").read_text() == "round,a;b\n1,\n2,0.5\n3,1;2;3\n"
