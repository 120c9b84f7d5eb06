"""Times LeNet with ordinary convolutions against the same model with them written as products."""

import argparse
import runpy
import statistics
import time
import types
from pathlib import Path

import jax
import numpy as np

from tff_jax import data, learning

LENET = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "lenet.py"))
CLIENTS = 10
EXAMPLES = 200  # Of each client.


def products(x, kernel):
    """Convolves `x`, whose axes are channel, row, column and example, by five matrix products."""
    channels = len(x)
    side = x.shape[1] - 4
    x = jax.numpy.concatenate([x[:, :, j : j + side] for j in range(5)])
    rows = (x[:, i : i + side].reshape(5 * channels, -1) for i in range(5))
    total = sum(kernel[i].reshape(5 * channels, -1).T @ row for i, row in enumerate(rows))
    return total.reshape(-1, side, side, x.shape[-1])


def by_hand(params, x):
    x = x.reshape(-1, 1, 28, 28).transpose(1, 2, 3, 0)
    for name in "conv_0", "conv_1":
        x = LENET["max_pool"](products(x, params[name]["kernel"]))
        x = jax.nn.relu(x + params[name]["bias"][:, None, None, None])
    x = x.transpose(3, 1, 2, 0).reshape(-1, 256)
    for name in "dense_0", "dense_1":
        x = jax.nn.relu(x @ params[name]["kernel"] + params[name]["bias"])
    return x @ params["output"]["kernel"] + params["output"]["bias"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=25)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    x = rng.random((CLIENTS, EXAMPLES, 784), np.float32)
    y = rng.integers(10, size=(CLIENTS, EXAMPLES))
    clients = data.from_clients(enumerate(zip(x, y)))
    ordinary = LENET["make"](types.SimpleNamespace(classes=range(10)), seed=0)

    def one_round(algorithm):
        start = time.perf_counter()
        result = learning.train(algorithm, clients, 1, progress=False)
        return time.perf_counter() - start, result.metrics[0]["train_loss"]

    for batch_size in 10, 64:
        batch = clients.batch_type(batch_size)
        first = learning.fed_avg(ordinary, batch, 0.05)
        written_out = learning.from_jax(by_hand, ordinary.weights(first.initialize()))
        pair = first, learning.fed_avg(written_out, batch, 0.05)
        np.testing.assert_allclose(*(one_round(algorithm)[1] for algorithm in pair), rtol=1e-4)
        ratios = [one_round(pair[0])[0] / one_round(pair[1])[0] for _ in range(args.turns)]
        print(f"Batch {batch_size}: ordinary over written out, {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
