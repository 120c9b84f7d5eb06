"""FedAvg with momentum or an adaptive optimizer at the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from tff_jax._support import checks
from tff_jax._support.aliases import Optimizer, Params, Rates, Tree, TypeSpec
from tff_jax._support.origins import recorded
from tff_jax.learning.algorithms import parts
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.averaging import fed_avg
from tff_jax.learning.models.model import Model

ServerRate: TypeAlias = optax.ScalarOrSchedule | str


@recorded
def fed_avgm(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_learning_rate: ServerRate = 1.0,
    *,
    momentum: float = 0.9,
    **options: Any,
) -> Algorithm:
    """FedAvg with momentum at the server, which steadies it where the clients' data differs.

    With `update` as in `fed_avg`:

        v = momentum * v + update
        x = x - lr * v

    Hsu et al., "Measuring the Effects of Non-Identical Data Distribution for Federated Visual
    Classification" (2019).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_learning_rate: `lr` above, or an optax schedule of it.
        momentum: From 0 to below 1.
        **options: `weighted`, as for `fed_avg`, and those of `build`, such as `aggregator`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_avgm(model, batch, 0.01, momentum=0.5)
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    momentum = checks.number("momentum", momentum, "[0, 1)")

    def server(round: jax.Array, rates: Rates) -> Optimizer:
        return optax.sgd(parts.rate(server_learning_rate, rates), momentum)

    return fed_avg(model, batch, client_optimizer, server, **options)


@recorded
def fed_adagrad(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_learning_rate: ServerRate = 0.01,
    *,
    b1: float = 0.0,
    b2: float = 0.99,
    tau: float = 1e-3,
    **options: Any,
) -> Algorithm:
    """FedAvg with Adagrad at the server: a coordinate slows as its updates add up.

    With `update` as in `fed_avg`:

        m = b1 * m + (1 - b1) * update
        v = v + update**2
        x = x - lr * m / (sqrt(v) + tau)

    Reddi et al., "Adaptive Federated Optimization" (2021), algorithm 2.

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_learning_rate: `lr` above, or an optax schedule of it.
        b1: The decay of the first moment.
        b2: Unused, so that the three adaptive algorithms take the same arguments.
        tau: The larger, the less adaptive. `v` starts at its square, and no bias is corrected.
        **options: `weighted`, as for `fed_avg`, and those of `build`, such as `aggregator`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_adagrad(model, batch, 0.01, 0.1)
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """

    def second_moment(v: jax.Array, square: jax.Array) -> jax.Array:
        return v + square

    server = _adaptive(server_learning_rate, b1, tau, second_moment)
    return fed_avg(model, batch, client_optimizer, server, **options)


@recorded
def fed_adam(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_learning_rate: ServerRate = 0.01,
    *,
    b1: float = 0.9,
    b2: float = 0.99,
    tau: float = 1e-3,
    **options: Any,
) -> Algorithm:
    """FedAvg with Adam at the server: each coordinate's step is scaled by its recent size.

    With `update` as in `fed_avg`:

        m = b1 * m + (1 - b1) * update
        v = b2 * v + (1 - b2) * update**2
        x = x - lr * m / (sqrt(v) + tau)

    Reddi et al., "Adaptive Federated Optimization" (2021), algorithm 2.

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_learning_rate: `lr` above, or an optax schedule of it.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        tau: The larger, the less adaptive. `v` starts at its square, and no bias is corrected.
        **options: `weighted`, as for `fed_avg`, and those of `build`, such as `aggregator`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_adam(model, batch, 0.01, 0.1)
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """

    def second_moment(v: jax.Array, square: jax.Array) -> jax.Array:
        return b2 * v + (1 - b2) * square

    server = _adaptive(server_learning_rate, b1, tau, second_moment)
    return fed_avg(model, batch, client_optimizer, server, **options)


@recorded
def fed_yogi(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_learning_rate: ServerRate = 0.01,
    *,
    b1: float = 0.9,
    b2: float = 0.99,
    tau: float = 1e-3,
    **options: Any,
) -> Algorithm:
    """FedAvg with Yogi at the server: as `fed_adam`, but a coordinate's rate rises only slowly.

    With `update` as in `fed_avg`:

        m = b1 * m + (1 - b1) * update
        v = v - (1 - b2) * update**2 * sign(v - update**2)
        x = x - lr * m / (sqrt(v) + tau)

    Reddi et al., "Adaptive Federated Optimization" (2021), algorithm 2.

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_learning_rate: `lr` above, or an optax schedule of it.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        tau: The larger, the less adaptive. `v` starts at its square, and no bias is corrected.
        **options: `weighted`, as for `fed_avg`, and those of `build`, such as `aggregator`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_yogi(model, batch, 0.01, 0.1)
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """

    def second_moment(v: jax.Array, square: jax.Array) -> jax.Array:
        return v - (1 - b2) * square * jnp.sign(v - square)

    server = _adaptive(server_learning_rate, b1, tau, second_moment)
    return fed_avg(model, batch, client_optimizer, server, **options)


def _adaptive(
    rate: ServerRate, b1: float, tau: float, second_moment: Callable[..., jax.Array]
) -> Optimizer:
    """The server's optimizer of Reddi et al. It differs from optax's in where `v` starts."""
    checks.number("tau", tau)

    def init(params: Params) -> optax.OptState:
        return optax.tree.zeros_like(params), optax.tree.full_like(params, tau**2)

    def update(delta: Params, state: optax.OptState, params: Params = None) -> tuple[Params, Tree]:
        first, second = state
        first = optax.tree.update_moment(delta, first, b1, 1)
        second = jax.tree.map(lambda v, d: second_moment(v, d * d), second, delta)
        direction = jax.tree.map(lambda m, v: m / (v**0.5 + tau), first, second)
        return direction, (first, second)

    def optimizer(round: jax.Array, rates: Rates) -> Optimizer:
        step = optax.scale_by_learning_rate(parts.rate(rate, rates))
        return optax.chain(optax.GradientTransformation(init, update), step)

    return optimizer
