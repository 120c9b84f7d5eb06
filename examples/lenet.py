"""LeNet for 28 by 28 images, with first weights drawn as PyTorch draws them.

tff-jax train --data fashion-mnist --model examples/lenet.py:make
"""

import math

import jax
import numpy as np

from tff_jax import learning


def convolve(x, kernel):
    """Convolves `x`, whose axes are channel, row, column and example, by five matrix products.

    With so few channels, a CPU trains that about twice as fast as `lax.conv_general_dilated`.
    """
    channels = len(x)
    side = x.shape[1] - 4
    x = jax.numpy.concatenate([x[:, :, j : j + side] for j in range(5)])
    rows = (x[:, i : i + side].reshape(5 * channels, -1) for i in range(5))
    total = sum(kernel[i].reshape(5 * channels, -1).T @ row for i, row in enumerate(rows))
    return total.reshape(-1, side, side, x.shape[-1])


def apply(params, x):
    x = x.reshape(-1, 1, 28, 28).transpose(1, 2, 3, 0)
    window = (1, 2, 2, 1)
    for name in "conv_0", "conv_1":
        x = convolve(x, params[name]["kernel"])
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
        x = jax.nn.relu(x + params[name]["bias"][:, None, None, None])
    x = x.transpose(3, 1, 2, 0).reshape(-1, 256)
    for name in "dense_0", "dense_1":
        x = jax.nn.relu(x @ params[name]["kernel"] + params[name]["bias"])
    return x @ params["output"]["kernel"] + params["output"]["bias"]


def make(task, seed):
    rng = np.random.default_rng(seed)

    def layer(*shape):
        bound = 1 / math.sqrt(math.prod(shape[:-1]))
        kernel, bias = (rng.uniform(-bound, bound, size) for size in (shape, shape[-1]))
        return {"kernel": kernel, "bias": bias}

    params = {
        "conv_0": layer(5, 5, 1, 6),
        "conv_1": layer(5, 5, 6, 16),
        "dense_0": layer(256, 120),
        "dense_1": layer(120, 84),
        "output": layer(84, len(task.classes)),
    }
    return learning.from_jax(apply, params)
