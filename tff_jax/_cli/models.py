"""The models that `--model` names."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tff_jax import data, learning

Params = dict[str, Any]
Network = tuple[Callable[[Params, jax.Array], jax.Array], Params]


def create(
    name: str | None,
    task: data.Task,
    seed: int,
    frozen: Sequence[str],
    local: Sequence[str],
    precision: str = "float32",
) -> learning.Model:
    name = name or ("lstm" if task.vocabulary else "mlp")
    if ":" in name:
        if frozen or local:
            raise click.UsageError("Give your own model its frozen= and local= where you make it.")
        model = _users(name, task)
        if precision != "float32":
            model._compute_in(precision)
        return model
    if name.lower() not in _NETWORKS:
        raise click.UsageError(
            f"--model must be {', '.join(_NETWORKS)} or module:function; got {name!r}."
        )
    if task.vocabulary and name.lower() != "lstm":
        raise click.UsageError(f"The data is text, which {name} can't read. Use --model lstm.")
    labels = task.train.features["y"][1]
    shape = labels if task.classes is None else (*labels, len(task.classes))
    apply, params = _NETWORKS[name.lower()](np.random.default_rng([seed, 5]), task, shape)
    return learning.from_jax(
        lambda params, x: apply(params, x).reshape(len(x), *shape),
        params,
        loss=optax.squared_error if task.classes is None else None,
        frozen=frozen,
        local=local,
        compute_dtype=precision,
    )


def _users(name: str, task: data.Task) -> learning.Model:
    location, _, attribute = name.rpartition(":")
    folder = Path(location).parent if location.endswith(".py") else Path()
    sys.path.insert(0, str(folder.absolute()))
    module = importlib.import_module(Path(location).stem if location.endswith(".py") else location)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise click.UsageError(f"{location} has no function {attribute!r}.")
    model = function(task) if inspect.signature(function).parameters else function()
    if not isinstance(model, learning.Model):
        raise click.UsageError(
            f"{name} returned a {type(model).__name__}. Wrap it with tff_jax.learning.from_jax, "
            "from_flax, from_equinox or from_torch."
        )
    return model


def centroids(clients: data.FederatedData, count: int, seed: int) -> np.ndarray:
    """Random examples."""
    if count > clients.sizes.sum():
        raise click.UsageError(f"--clusters is {count}, more than there are examples.")
    rows = np.random.default_rng([seed, 5]).choice(clients._rows, count, replace=False)
    return clients._table.take(rows)["x"]


def _layer(rng: np.random.Generator, *shape: int, gain: float = 2.0) -> Params:
    kernel = rng.normal(0, math.sqrt(gain / math.prod(shape[:-1])), shape)
    return {"kernel": kernel.astype(np.float32), "bias": np.zeros(shape[-1], np.float32)}


def _dense(layer: Params, x: jax.Array) -> jax.Array:
    return x @ layer["kernel"] + layer["bias"]


def _perceptron(hidden: list[int]) -> Callable[..., Network]:
    def network(rng: np.random.Generator, task: data.Task, outputs: tuple[int, ...]) -> Network:
        sizes = [math.prod(task.train.features["x"][1]), *hidden]
        params = {f"dense_{i}": _layer(rng, *sizes[i : i + 2]) for i in range(len(hidden))}
        params["output"] = _layer(rng, sizes[-1], math.prod(outputs), gain=0.1)

        def apply(params: Params, x: jax.Array) -> jax.Array:
            x = x.reshape(len(x), -1)
            for index in range(len(hidden)):
                x = jax.nn.relu(_dense(params[f"dense_{index}"], x))
            return _dense(params["output"], x)

        return apply, params

    return network


def _image_shape(shape: tuple[int, ...]) -> tuple[tuple[int, ...], bool]:
    """Three axes, and whether the channels come first. A flat square counts as an image."""
    if len(shape) == 1:
        for channels in (1, 3):
            side = math.isqrt(shape[0] // channels)
            shape = (side, side, channels) if (side * side * channels,) == shape else shape
    shape = (*shape, 1) if len(shape) == 2 else shape
    is_first = len(shape) == 3 and shape[0] <= 4 < shape[2]
    if len(shape) != 3 or min(shape[is_first : 2 + is_first]) < 4:
        raise click.UsageError(
            f"cnn needs images of at least 4 by 4, but an example has the shape {list(shape)}. Use "
            "--model mlp."
        )
    return shape, is_first


def _cnn(rng: np.random.Generator, task: data.Task, outputs: tuple[int, ...]) -> Network:
    """Two 5x5 convolutions of 16 and 32 channels, each with a max pool, then 128 units."""
    shape, is_first = _image_shape(task.train.features["x"][1])
    height, width, channels = (*shape[1:], shape[0]) if is_first else shape
    params = {
        "conv_0": _layer(rng, 5, 5, channels, 16, gain=1),
        "conv_1": _layer(rng, 5, 5, 16, 32, gain=1),
        "dense_0": _layer(rng, (height // 4) * (width // 4) * 32, 128, gain=1),
        "output": _layer(rng, 128, math.prod(outputs), gain=1),
    }

    def apply(params: Params, x: jax.Array) -> jax.Array:
        x, window = x.reshape(len(x), *shape), (1, 2, 2, 1)
        x = jnp.moveaxis(x, 1, 3) if is_first else x
        for layer in params["conv_0"], params["conv_1"]:
            axes = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, layer["kernel"], (1, 1), "SAME", None, None, axes)
            x = jax.nn.relu(x + layer["bias"])
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
        return _dense(
            params["output"], jax.nn.relu(_dense(params["dense_0"], x.reshape(len(x), -1)))
        )

    return apply, params


def _lstm(rng: np.random.Generator, task: data.Task, outputs: tuple[int, ...]) -> Network:
    """128 units, along the first axis of an example. Characters are embedded in 16 numbers."""
    shape, units = task.train.features["x"][1], 128
    width = 16 if task.vocabulary else math.prod(shape[1:])
    each_step = len(outputs) > 1 and outputs[0] == shape[0]
    params = {
        "lstm": _layer(rng, width + units, 4 * units, gain=1),
        "output": _layer(rng, units, math.prod(outputs[each_step:]), gain=1),
    }
    if task.vocabulary:
        params["embedding"] = {"table": rng.normal(size=(len(task.vocabulary), width))}

    def apply(params: Params, x: jax.Array) -> jax.Array:
        def cell(state: Any, inputs: jax.Array) -> Any:
            gates = _dense(params["lstm"], jnp.concatenate([inputs, state[0]], axis=1))
            enter, forget, content, leave = jnp.split(gates, 4, axis=1)
            kept = jax.nn.sigmoid(forget + 1) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(content)
            hidden = jax.nn.sigmoid(leave) * jnp.tanh(kept)
            return (hidden, kept), hidden

        x = params["embedding"]["table"][x] if task.vocabulary else x.reshape(*x.shape[:2], -1)
        zeros = jnp.zeros((len(x), units), params["lstm"]["kernel"].dtype)
        (last, _), hidden = jax.lax.scan(cell, (zeros, zeros), x.swapaxes(0, 1))
        return _dense(params["output"], hidden.swapaxes(0, 1) if each_step else last)

    return apply, params


_NETWORKS = {"linear": _perceptron([]), "mlp": _perceptron([200, 200]), "cnn": _cnn, "lstm": _lstm}
