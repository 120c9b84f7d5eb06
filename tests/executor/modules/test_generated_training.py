"""SGD on random small networks, which meets every rewrite, against plain `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tff_jax as tff
from helpers import WAYS, assert_same, clients, server, unoptimized
from tff_jax_executor.kernels import kernels
from tff_jax_executor.modules import cpu_rewrites, half_precision

pytestmark = pytest.mark.slow

F32 = np.float32


class Network:
    """Convolutions and pools, then dense layers, some of which repeat in a scan."""

    def __init__(self, seed, has_halves=False):
        self.rng = np.random.default_rng(seed)
        self.layers = []
        self.weights = []
        self.batch = self.pick(1, 3, 10, 20, 24)
        self.shape = self.input = (self.batch, self.pick(6, 9), self.pick(7, 8), self.pick(1, 3, 8))
        for _ in range(self.pick(0, 1, 2, 3)):
            self.pick(self.convolution, self.convolution, self.pool)()
        self.add(lambda x, _: x.reshape(len(x), -1))
        for _ in range(self.pick(0, 1, 2)):
            self.pick(self.dense, self.dense, self.recurrent)(self.pick(5, 16, 70))
        for _ in range(2 * has_halves):
            self.frozen_half(self.pick(5, 16, 70))
        self.dense(self.pick(2, 10, 17))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def add(self, layer, *shapes):
        own = slice(len(self.weights), len(self.weights) + len(shapes))
        for shape in shapes:
            self.weights.append(F32(self.rng.normal(size=shape) / np.prod(shape[:-1]) ** 0.5))
        self.layers.append(lambda x, weights: layer(x, weights[own]))
        self.shape = jax.eval_shape(self.layers[-1], np.ones(self.shape, F32), self.weights).shape

    def convolution(self):
        channels = self.shape[-1]
        groups = self.pick(1, 1, channels)
        outputs = self.pick(4, 8, 16) if groups == 1 else channels
        options = {
            "window_strides": (self.pick(1, 1, 2), self.pick(1, 1, 2)),
            "padding": "SAME",
            "rhs_dilation": (1, self.pick(1, 1, 2)),
            "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
            "feature_group_count": groups,
        }
        kernel = (self.pick(1, 3, 5), self.pick(2, 3, 5), channels // groups, outputs)
        self.add(
            lambda x, w: jnp.tanh(lax.conv_general_dilated(x, w[0], **options) + w[1] / 4),
            kernel,
            (outputs,),
        )

    def pool(self):
        window, strides = self.pick((2, 2), (3, 2), (2, 1))
        padding = "SAME" if min(self.shape[1:3]) < window else self.pick("SAME", "VALID")
        sizes = [(1, n, n, 1) for n in (window, strides)]
        self.add(lambda x, _: lax.reduce_window(x, -np.inf, lax.max, *sizes, padding))

    def dense(self, width):
        if self.pick(True, False):
            self.add(lambda x, w: jnp.tanh(x @ w[0] + w[1] / 4), (self.shape[1], width), (width,))
        else:  # As PyTorch holds it.
            self.add(lambda x, w: jnp.tanh(x @ w[0].T / 4), (width, self.shape[1]))

    def frozen_half(self, width):
        order = self.pick((0, 1), (1, 0))
        self.add(
            lambda x, w: jnp.tanh(x @ lax.stop_gradient(w[0]).transpose(order) / 2),
            (self.shape[1], width)[:: 1 if order == (0, 1) else -1],
        )
        self.weights[-1] = self.weights[-1].astype(self.pick(jnp.bfloat16, np.float16))

    def recurrent(self, width):
        self.dense(width)

        def layer(x, w):
            return lax.scan(lambda h, _: (jnp.tanh(h @ w[0]) + x, None), x, length=3)[0]

        self.add(layer, (width, width))

    def loss(self, weights, x):
        outputs = functools.reduce(lambda x, layer: layer(x, weights), self.layers, x)
        return -jax.nn.log_softmax(outputs)[:, 0].mean()

    def plain_step(self, state, x):
        weights, rate, total = state
        loss, gradients = jax.value_and_grad(self.loss)(weights, x)
        stepped = [(w - rate * g).astype(w.dtype) for w, g in zip(weights, gradients)]
        return stepped, rate * F32(0.9), total + loss

    def guarded_step(self, state, x):
        keep = x.sum() > 0
        return jax.tree.map(functools.partial(jnp.where, keep), self.plain_step(state, x), state)

    def repeated_step(self, state, x):
        """Its inner loop reads the weights and the rate that the outer one carries."""

        def pulled_back(_, inner):
            weights, _, total = self.plain_step(inner, x)
            return [w + (old - w) / 8 for w, old in zip(weights, state[0])], state[1], total

        weights, rate, total = lax.fori_loop(0, 2, pulled_back, state)
        return weights, rate / 2, total


@pytest.mark.seeds(8)
def test_local_training(seed):
    assert_trains_alike(Network(seed), WAYS.values())


@pytest.mark.seeds(2)
def test_local_training_as_a_large_model(seed, monkeypatch):
    monkeypatch.setattr(kernels, "_LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(cpu_rewrites, "_LARGE_BROADCAST", 32)
    monkeypatch.setattr(half_precision, "_LARGE", 1)
    network = Network(1000 + seed, has_halves=True)
    assert_trains_alike(network, [WAYS[network.pick("looped", "looped", "vectorized")]])


def assert_trains_alike(network, ways):
    step = network.pick(*[network.plain_step] * 2, network.guarded_step, network.repeated_step)
    start = network.weights, F32(0.1), F32(0)
    data = [
        [network.rng.normal(size=network.input).astype(F32) for _ in range(length)]
        for length in network.pick([2, 2, 2], [3, 0, 1, 2])
    ]

    @tff.federated_computation(server(start), clients(tff.SequenceType(data[0][0])))
    def program(start, data):
        return tff.sequence_reduce(data, tff.federated_broadcast(start), tff.jax_computation(step))

    with unoptimized():
        expected = [functools.reduce(jax.jit(step), batches, start) for batches in data]
    for way in ways:
        with way():
            assert_same(program(start, data), expected, rtol=1e-3, atol=1e-4)
