"""The programs that made the runs stored from Python. `loading` may have `like=`."""

import functools
from pathlib import Path

import jax
import numpy as np

from tff_jax import data, learning

SAMPLES = Path(__file__).parent / "data" / "runs"


@functools.cache
def _private_algorithm(noise):
    def apply(params, x, key, training):
        x = x * jax.random.bernoulli(key, 0.7, x.shape) if training else x
        return x @ params["w"] + params["b"]

    batch = data.load(SAMPLES / "table.csv", standardize=False).train.batch_type(3)
    model = learning.from_jax(apply, {"w": np.zeros((2, 2)), "b": np.zeros(2)}, local="b")
    private = {"noise_multiplier": noise, "clip_norm": 0.5, "clients_per_round": 2}
    return learning.dp_fed_avg(model, batch, 0.1, **private)


def train(folder, rounds, noise=0.8, **loading):
    """It is private, and has ids of text, shuffling, dropout and a memory."""
    task = data.load(SAMPLES / "table.csv", standardize=False, **loading)
    algorithm = _private_algorithm(noise)
    return learning.train(algorithm, task.train, rounds, test=task.test, out=folder, progress=False)


def adapt(folder, rounds):
    """Part of its model is frozen."""
    task = data.load(SAMPLES / "table.csv", standardize=False)
    params = {"base": np.float32([[1, 2], [3, 4]]), "w": np.zeros((2, 2))}
    model = learning.from_jax(lambda p, x: x @ p["base"] @ p["w"], params, frozen="base")
    algorithm = learning.fed_avg(model, task.train.batch_type(3), 0.01)
    options = {"out": folder, "save_computations": bool(folder), "progress": False}
    return learning.train(algorithm, task.train, rounds, **options)
