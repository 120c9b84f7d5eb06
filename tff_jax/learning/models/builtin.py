"""The models that have a name."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tff_jax._support import checks
from tff_jax._support.aliases import Params, Tree
from tff_jax.data import Task
from tff_jax.data.tasks.loading import details_of, is_table
from tff_jax.learning.models.adapters.jax_adapter import from_jax
from tff_jax.learning.models.model import Model, amended, network_of
from tff_jax.learning.models.objectives.objective import Target

Shape = tuple[int, ...]
Layers = tuple[Callable[[Params, jax.Array], jax.Array], Params]


def builtin_model(name: str, task: Task, *, seed: int = 0, **options: Any) -> Model:
    """One of the models that `tff-jax train --model` names, sized for a task.

    Args:
        name: One of these, whose layers are named for `frozen=` and `local=`:
            "linear": `output` alone.
            "mlp": `dense_0` and `dense_1` of 200 units each, then `output`.
            "cnn": `conv_0` and `conv_1`, 5 by 5 with 16 and 32 channels and a max pool each, then
                `dense_0` of 128 units and `output`.
            "lstm": `lstm` of 128 units along an example's first axis, then `output`. Text first
                goes through an `embedding` of 16 numbers.
        task: From `data.load`. It gives the shapes, and the loss: cross-entropy for classes, and
            the squared error for regression, whose evaluation adds `r2`. With that loss it learns
            a standardized target, but its metrics and its `weights` are in the target's units.
        seed: Of the first weights.
        **options: Metrics, frozen and local weights and so on, as for `from_jax`.

    Returns:
        A model whose `weights` are a dict of layers.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("digits")
        >>> model = learning.builtin_model("mlp", task, frozen="dense_0")
        >>> learning.evaluate(model, None, task.test)["accuracy"] < 0.3  # It is untrained.
        True
    """
    if name.lower() not in BUILTIN:
        raise checks.Unsuitable(f"The built-in models are {', '.join(BUILTIN)}; got {name!r}.")
    if task.vocabulary and name.lower() != "lstm":
        raise checks.Unsuitable(f"The data is text, which {name} can't read. Use the model lstm.")
    if "y" not in task.train.features:
        raise checks.Unsuitable(
            "The task has no labels for a model to learn. Name its label column."
        )
    shape, label, target = task.train.features["y"][1], details_of(task).encoding.label, None
    is_plain = "loss" not in options
    if label and "scale" in label and is_plain and not _is_for_each_step(name, task):
        target = Target(np.array(label["mean"], np.float32), label["scale"])
    if task.classes is None:
        options.setdefault("loss", optax.squared_error)
    else:
        shape = (*shape, len(task.classes))
    rng = np.random.default_rng([checks.seed(seed), 5])
    apply, params = BUILTIN[name.lower()](rng, task, shape)
    model = from_jax(lambda params, x: apply(params, x).reshape(len(x), *shape), params, **options)
    network = amended(network_of(model), is_regression=task.classes is None, target=target)
    return Model(dataclasses.replace(network, builtin=name.lower() if is_plain else None))


def _is_for_each_step(name: str, task: Task) -> bool:
    """Then one layer gives all the steps' outputs, so they can't have their own means."""
    x, y = (task.train.features[each][1] for each in "xy")
    return name.lower() == "lstm" and len(y) > 1 and y[0] == x[0]


def _layer(rng: np.random.Generator, *shape: int, gain: float = 2.0) -> Params:
    kernel = rng.normal(0, math.sqrt(gain / math.prod(shape[:-1])), shape)
    return {"kernel": kernel.astype(np.float32), "bias": np.zeros(shape[-1], np.float32)}


def _dense(layer: Params, x: jax.Array) -> jax.Array:
    return x @ layer["kernel"] + layer["bias"]


def _perceptron(hidden: list[int], on_tables: list[float]) -> Callable[..., Layers]:
    """`on_tables` are each layer's gain there. With small first weights the network starts with
    little noise to unlearn, which few rows couldn't, and it is about as steep as a linear model."""

    def network(rng: np.random.Generator, task: Task, outputs: Shape) -> Layers:
        sizes = [math.prod(task.train.features["x"][1]), *hidden]
        *gains, last = on_tables if is_table(task) else [*[2.0] * len(hidden), 0.1]
        params = {f"dense_{i}": _layer(rng, *sizes[i : i + 2], gain=x) for i, x in enumerate(gains)}
        params["output"] = _layer(rng, sizes[-1], math.prod(outputs), gain=last)

        def apply(params: Params, x: jax.Array) -> jax.Array:
            x = x.reshape(len(x), -1)
            for index in range(len(hidden)):
                x = jax.nn.relu(_dense(params[f"dense_{index}"], x))
            return _dense(params["output"], x)

        return apply, params

    return network


def _image_shape(shape: Shape) -> tuple[Shape, bool]:
    """Three axes, and whether the channels come first. A flat square counts as an image."""
    if len(shape) == 1:
        for channels in (1, 3):
            side = math.isqrt(shape[0] // channels)
            shape = (side, side, channels) if (side * side * channels,) == shape else shape
    shape = (*shape, 1) if len(shape) == 2 else shape
    is_first = len(shape) == 3 and shape[0] <= 4 < shape[2]
    if len(shape) != 3 or min(shape[is_first : 2 + is_first]) < 4:
        raise checks.Unsuitable(
            f"cnn needs images of at least 4 by 4, but an example has the shape {list(shape)}. Use "
            "the model mlp."
        )
    return shape, is_first


def _cnn(rng: np.random.Generator, task: Task, outputs: Shape) -> Layers:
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
        hidden = jax.nn.relu(_dense(params["dense_0"], x.reshape(len(x), -1)))
        return _dense(params["output"], hidden)

    return apply, params


def _lstm(rng: np.random.Generator, task: Task, outputs: Shape) -> Layers:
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
        def cell(state: Tree, inputs: jax.Array) -> tuple[Tree, jax.Array]:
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


BUILTIN = {
    "linear": _perceptron([], [0.001]),
    "mlp": _perceptron([200, 200], [0.001, 2, 2]),
    "cnn": _cnn,
    "lstm": _lstm,
}
