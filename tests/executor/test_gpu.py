"""What only a GPU can show. With one, the other tests run on it too, as JAX's default device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_jax as tff
from helpers import DATA, assert_same
from samples import check_sample
from test_compiled_engine import DATASET, W, define_round, numpy_round, population

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("resident", [False, True])
def test_a_round_is_vectorized_without_being_asked(resident):
    data = population(np.arange(300) % 7)
    given = tff.ClientArray(data, DATASET, device="gpu") if resident else data
    with tff.create_local_execution_context(devices="gpu"):
        assert "vectorized" in tff.profile(define_round(), W, given)
        assert_same(define_round()(W, given), numpy_round(W, data), rtol=1e-2)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_one_computation_runs_on_both(device):
    factor = tff.jax_computation(lambda x: jnp.linalg.cholesky(jnp.diag(x)))
    with tff.create_local_execution_context(devices=device, keep_on_device=True):
        result = factor(np.float32([4, 9]))
    assert {each.platform for each in result.devices()} == {device}
    assert_same(result, np.float32([[2, 0], [0, 3]]))


@pytest.mark.parametrize("path", sorted((DATA / "saved").glob("*.tffjax")), ids=lambda p: p.name)
def test_files_written_on_a_cpu_run(path):
    with tff.create_local_execution_context(devices="gpu"):
        check_sample(tff.load(path), rtol=1e-2)
