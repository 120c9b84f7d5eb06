"""LeNet for 28 by 28 images, with first weights drawn as PyTorch draws them.

tff-jax train --data fashion-mnist --model examples/lenet.py:make
"""

import math

import jax
import numpy as np

from tff_jax import learning


def convolve(x, kernel):
    axes = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=axes)


def max_pool(x):
    window = 1, 2, 2, 1
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")


def apply(params, x):
    x = x.reshape(-1, 28, 28, 1)
    for name in "conv_0", "conv_1":
        x = max_pool(jax.nn.relu(convolve(x, params[name]["kernel"]) + params[name]["bias"]))
    x = x.reshape(-1, 256)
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
