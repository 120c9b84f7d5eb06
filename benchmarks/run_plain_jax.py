"""FedAvg written by hand in JAX, with no framework: what a runtime's overhead is measured from.

Each core takes a share of the cohort and runs one compiled loop over its clients, folding each
model into a running sum. Convolutions and pooling are written in the forms that XLA's CPU
backend runs quickly inside a loop.
"""

import argparse
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import timing
import workloads

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", choices=workloads.FOR_THE_CPU)
parser.add_argument("--threads", type=int, default=os.cpu_count())
args = parser.parse_args()

start = time.perf_counter()
import jax
import jax.numpy as jnp

import jax_model

import_seconds = time.perf_counter() - start
work = workloads.load(args.workload)
timer = timing.Timer(work)


def nhwc(x, w):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (1, 1), [(2, 2)] * 2, dimension_numbers=numbers)


@jax.custom_vjp
def conv(x, w):
    return nhwc(x, w)


def conv_gradients(saved, g):
    x, w = saved
    dx = nhwc(g, w[::-1, ::-1].swapaxes(2, 3))
    dw = nhwc(x.transpose(3, 1, 2, 0), g.transpose(1, 2, 0, 3)).transpose(1, 2, 0, 3)
    return dx, dw


conv.defvjp(lambda x, w: (nhwc(x, w), (x, w)), conv_gradients)


def padded_nhwc(x, w, padding, stride=1, **dilations):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, w, (stride,) * 2, [padding] * 2, dimension_numbers=numbers, **dilations
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def strided_conv(x, w, stride):
    return jax_model.convolve(x, w, stride)


def strided_conv_gradients(stride, saved, g):
    x, w = saved
    side = x.shape[1]
    k = len(w)
    spread = (g.shape[1] - 1) * stride + 1
    low = max(spread - 1 + k - side, 0) // 2
    flipped = w[::-1, ::-1].swapaxes(2, 3)
    dilation = (stride, stride)
    dx = padded_nhwc(g, flipped, (k - 1 - low, side + low - spread), lhs_dilation=dilation)
    x = x.transpose(3, 1, 2, 0)
    g = g.transpose(1, 2, 0, 3)
    dw = padded_nhwc(x, g, (low, spread - 1 + k - side - low), rhs_dilation=dilation)
    return dx, dw.transpose(1, 2, 0, 3)


strided_conv.defvjp(lambda x, w, s: (jax_model.convolve(x, w, s), (x, w)), strided_conv_gradients)


def layer_losses(weights, x, y):
    for i in range(0, len(weights), 2):
        w, b = weights[i : i + 2]
        if w.ndim == 4:
            x = jax.nn.relu(conv(x.reshape(-1, 28, 28, 1) if x.ndim == 2 else x, w) + b)
            n, side, _, channels = x.shape
            x = x.reshape(n, side // 2, 2, side // 2, 2, channels).max(axis=(2, 4))
        else:
            x = x.reshape(len(x), -1) @ w + b
            x = jax.nn.relu(x) if i + 2 < len(weights) else x
    return -(jax.nn.log_softmax(x) * jax.nn.one_hot(y, 10)).sum(axis=1)


LOSSES = {
    "layers": layer_losses,
    "resnet": functools.partial(jax_model.resnet_losses, convolve=strided_conv),
    "lstm": jax_model.lstm_losses,
}


def loss(weights, x, y, mask):
    return (LOSSES[work.model](weights, x, y) * mask).sum() / mask.sum()


@jax.jit(compiler_options={"xla_cpu_prefer_vector_width": 512})
def weighted_sum(weights, x, y, starts, sizes):
    def add_client(total, client):
        first, size = client

        def step(i, weights):
            offsets = i * work.batch + np.arange(work.batch)
            rows = first + offsets % size
            grads = jax.grad(loss)(weights, x[rows], y[rows], offsets < size)
            return [w - work.lr * g for w, g in zip(weights, grads)]

        trained = jax.lax.fori_loop(0, -(-size // work.batch), step, weights)
        return [t + w * size for t, w in zip(total, trained)], None

    return jax.lax.scan(add_client, [jnp.zeros_like(w) for w in weights], (starts, sizes))[0]


def run_share(ids):
    return jax.block_until_ready(weighted_sum(weights, x, y, work.starts[ids], work.sizes[ids]))


weights, x, y = jax.device_put((work.init, work.x, work.y))
with ThreadPoolExecutor(args.threads) as pool:
    while not timer.done:
        cohort = np.array(sorted(work.cohort(len(timer.seconds)), key=work.sizes.__getitem__))
        sums = list(pool.map(run_share, [cohort[i :: args.threads] for i in range(args.threads)]))
        examples = work.sizes[cohort].sum()
        weights = jax.block_until_ready([sum(parts) / examples for parts in zip(*sums)])
        timer.lap(weights)
timer.report("plain_jax", jax.__version__, vars(args), import_seconds)
