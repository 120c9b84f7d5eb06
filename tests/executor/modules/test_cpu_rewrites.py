"""That the CPU's rewrites apply. The generated tests check that they change no result."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tff_jax as tff
from helpers import assert_same, at_clients, unoptimized
from tff_jax import data, learning
from tff_jax_executor.kernels.kernels import Kernels
from tff_jax_executor.values import devices

pytestmark = pytest.mark.slow

F32 = np.float32


@pytest.fixture
def client_stages(monkeypatch):
    """The optimized HLO of each client stage that runs on the CPU."""
    texts = []
    init = Kernels.__init__

    def spy(kernels, stage, target):
        init(kernels, stage, target)
        jitted = kernels.run

        def run(*arguments):
            texts.append(jitted.lower(*arguments).compile().as_text())
            return jitted(*arguments)

        run.lower = jitted.lower
        kernels.run = run if stage.at_clients else jitted

    monkeypatch.setattr(Kernels, "__init__", spy)
    monkeypatch.setattr(devices, "target", lambda device, *_: devices.Target(device, "cpu"))
    with tff.create_local_execution_context(devices=jax.devices("cpu")[:1]):
        yield texts


@pytest.mark.parametrize("transposed", [False, True], ids=["x @ w", "x @ w.T"])
def test_a_step_copies_no_hidden_layer_and_holds_the_classifier_transposed(
    client_stages, transposed
):
    rng = np.random.default_rng(0)
    shapes = [(20, 48), (48, 80), (80, 3)]
    weights = [F32(rng.normal(size=shape[::-1] if transposed else shape) / 8) for shape in shapes]

    def apply(weights, x):
        for w in weights:
            x = jnp.tanh(x @ (w.T if transposed else w))
        return x

    dataset = data.from_clients([(0, (F32(rng.normal(size=(30, 20))), rng.integers(0, 3, 30)))])
    algorithm = learning.fed_avg(learning.from_jax(apply, weights), dataset.batch_type(10), 0.1)
    algorithm.next(algorithm.initialize(), dataset.cohort([0], 10))
    (step,) = [
        part
        for part in client_stages[0].split("\n\n")
        if "opt-barrier" in part and "f32[10,80]" in part
    ]
    assert not re.search(r"= f32\[(48,80|80,48)\]\S* copy\(", step)
    assert "f32[80,3]" not in step


@pytest.mark.parametrize("lhs_dilation", [1, 2])
def test_a_convolution_by_rows_keeps_infinities_in_their_places(client_stages, lhs_dilation):
    def convolve(pair):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            *pair, (1, 2), [(2, 1), (0, 2)], (lhs_dilation, 1), (1, 1), numbers
        )

    rng = np.random.default_rng(0)
    x = F32(rng.normal(size=(2, 9, 8, 18)))
    kernel = F32(rng.normal(size=(3, 2, 18, 7)))
    x[0, 4, 3, 2] = np.inf
    x[1, 0, 0, 0] = np.nan
    (result,) = at_clients(convolve, (x, kernel))([(x, kernel)])
    assert_same(result, jax.jit(convolve)((x, kernel)), atol=1e-4)
    assert "f32[1,2,18,21]" in client_stages[0]


@pytest.mark.parametrize("shape", [(2, 256, 2), (20, 300, 15)])
def test_a_small_batch_meets_a_narrow_weight_a_column_at_a_time(client_stages, shape):
    batch, rows, columns = shape
    rng = np.random.default_rng(0)
    x = F32(rng.normal(size=(batch, rows)))
    weight = F32(rng.normal(size=(rows, columns)))
    x[1, 7] = np.inf
    (result,) = at_clients(lambda pair: pair[0] @ pair[1], (x, weight))([(x, weight)])
    assert_same(result, (np.float64(x)[:, :, None] * weight).sum(1).astype(F32), atol=1e-4)
    assert f"f32[{columns},{batch}]" in client_stages[0]


def test_a_small_batch_meets_a_transposed_weight_a_row_at_a_time(client_stages):
    rng = np.random.default_rng(0)
    pair = F32(rng.normal(size=(7, 130))), F32(rng.normal(size=(19, 130)))
    (result,) = at_clients(lambda pair: jnp.einsum("bk,nk->bn", *pair), pair)([pair])
    assert_same(result, pair[0] @ pair[1].T, atol=1e-4)
    assert "f32[19]{" in client_stages[0]


@pytest.mark.seeds(8)
def test_generated_layers_with_few_channels_and_their_gradients_are_jaxs(client_stages, seed):
    rng = np.random.default_rng(seed)
    rank = [2, 2, 1, 3][seed % 4]
    space = "DHW"[-rank:]
    layout = [f"N{space}C", f"NC{space}"][rng.integers(2)]
    inputs, outputs = rng.permutation([rng.integers(2, 8), rng.integers(1, 17)])
    sizes = {"N": rng.integers(1, 6), "C": inputs} | {a: rng.integers(16, 20) for a in space}
    x = F32(rng.normal(size=[sizes[axis] for axis in layout]))
    kernel = F32(rng.normal(size=(*rng.integers(1, 4 if rank == 3 else 5, rank), inputs, outputs)))
    options = {
        "window_strides": tuple(rng.integers(1, 3, rank)),
        "padding": [tuple(sides) for sides in rng.integers(-1, 3, (rank, 2)).tolist()],
        "rhs_dilation": tuple(rng.choice([1, 1, 2], rank)),
        "lhs_dilation": tuple(rng.choice([1, 1, 1, 2], rank)),
        "dimension_numbers": (layout, f"{space}IO", layout),
    }
    window = [2 if axis in space else 1 for axis in layout]
    strides = [window, [1] * len(window)][rng.integers(2)]

    def layer(x, kernel):
        convolved = lax.conv_general_dilated(x, kernel, **options)
        return lax.reduce_window(convolved, -np.inf, lax.max, window, strides, "VALID")

    def with_gradients(pair):
        result, pull_back = jax.vjp(layer, *pair)
        return result, pull_back(jnp.round(result))

    # Small whole numbers make every sum exact, so that ties fall the same way.
    pair = np.round(x), np.round(kernel)
    (result,) = at_clients(with_gradients, pair)([pair])
    with unoptimized():
        assert_same(result, jax.jit(with_gradients)(pair), rtol=0, atol=0)
    assert len(re.findall(r" convolution\(", client_stages[0])) < 3
