"""FedAvg, and the algorithms that change one thing in what its clients do or send."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import optax

from tff_jax import aggregators
from tff_jax._support import trees
from tff_jax._support.aliases import Optimizer, Params, TypeSpec
from tff_jax._support.origins import recorded
from tff_jax.aggregators._clipping import Bound
from tff_jax.learning.algorithms import parts
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.builder import build
from tff_jax.learning.algorithms.parts import Inputs, Step
from tff_jax.learning.models.model import Model


@recorded
def fed_avg(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    weighted: bool = True,
    **options: Any,
) -> Algorithm:
    """Federated averaging: clients train on their own examples, and the server averages.

    Client i starts from the server's model `x` and ends at `y_i`. With `n_i` its number of
    examples, the default server moves to the weighted mean of the clients' models:

        update = sum(n_i * (x - y_i)) / sum(n_i)
        x = x - update

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data"
    (2017).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_optimizer: Given in the same way. It takes the mean update as its gradient.
        weighted: Count each client by its number of examples, and not once.
        **options: For `build`, such as `aggregator` and `seed`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_avg(model, batch, 0.01)
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    client = parts.optimizer_client(client_optimizer, weighted=weighted)
    options.setdefault("local_optimizer", client_optimizer)
    return build(model, batch, client, parts.optimizer_server(server_optimizer), **options)


@recorded
def fed_prox(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    mu: float | str,
    weighted: bool = True,
    **options: Any,
) -> Algorithm:
    """FedAvg in which a proximal term keeps each client near the server's model `x`.

    At its own model `y`, a client gives its optimizer the gradient of

        loss(y) + mu / 2 * norm(y - x)**2

    The loss that is reported is without that term.

    Li et al., "Federated Optimization in Heterogeneous Networks" (2020).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_optimizer: Given in the same way. It takes the mean update as its gradient.
        mu: The strength of the term. At 0 this is FedAvg.
        weighted: Count each client by its number of examples, and not once.
        **options: For `build`, such as `aggregator` and `seed`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_prox(model, batch, 0.01, mu=1.0)
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    parts.check_rate("mu", mu)
    plain = parts.optimizer_client(client_optimizer, weighted=weighted)

    def step(inputs: Inputs, state: optax.OptState, at: Step) -> tuple[Params, optax.OptState]:
        pull = trees.subtract(at.params, inputs.params)
        gradient = trees.add(at.gradient, pull, parts.rate(mu, inputs.rates))
        return plain.step(inputs, state, at._replace(gradient=gradient))

    server = parts.optimizer_server(server_optimizer)
    options.setdefault("local_optimizer", client_optimizer)
    return build(model, batch, plain._replace(step=step), server, **options)


@recorded
def fed_buff(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    buffer: int = 10,
    staleness: float | Callable[[jax.Array], jax.Array] = 0.5,
    **options: Any,
) -> Algorithm:
    """FedAvg that waits for no one: the server steps whenever `buffer` updates have arrived.

    `train` keeps `clients_per_round` clients at work, and replaces each as it ends, in the time of
    its `world`. A round is one step. Client i began at `x_i`, the server's model `t_i` steps ago:

        update = sum(n_i * (x_i - y_i) / (1 + t_i)**staleness) / sum(n_i)

    The paper has `weighted=False`. If all clients take the same time, and the buffer is as large as
    the number at work, this is FedAvg. Zeroing and clipping come before the discount.

    Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation" (2022).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_optimizer: Given in the same way. It takes the mean update as its gradient.
        buffer: The number of updates in a step.
        staleness: That exponent, or a function in JAX from `t_i` to the update's factor.
        **options: `weighted`, as for `fed_avg`, and those of `build`, such as `aggregator`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm, world = learning.fed_buff(model, batch, 0.01), learning.World(speed=100)
        >>> rows = learning.train(algorithm, task.train, 5, world=world, progress=False).metrics
        >>> rows[0]["staleness"] == 0 < rows[-1]["staleness"]
        True
    """
    options |= {"buffer": buffer, "staleness": staleness}
    return fed_avg(model, batch, client_optimizer, server_optimizer, **options)


@recorded
def dp_fed_avg(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    noise_multiplier: float,
    clip_norm: float | Bound,
    clients_per_round: float,
    **options: Any,
) -> Algorithm:
    """FedAvg with differential privacy for each client, by `aggregators.gaussian`.

    Each client counts once, whatever its size. From `x`, with the clients' models `y_i`:

        noise = normal(0, noise_multiplier * clip_norm)
        update = (sum(clip(x - y_i, clip_norm)) + noise) / clients_per_round

    `train` then samples by Poisson, reports `epsilon`, and logs no metric of the clients.

    McMahan et al., "Learning Differentially Private Recurrent Language Models" (2018).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_optimizer: Given in the same way. It takes the mean update as its gradient.
        noise_multiplier: The standard deviation of the noise over `clip_norm`.
        clip_norm: The largest L2 norm of an update: a number, or an `aggregators.quantile`.
        clients_per_round: The expected size of a cohort.
        **options: For `build`, such as `seed` and `unnoised_metrics`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.dp_fed_avg(
        ...     model, batch, 0.01, noise_multiplier=0.3, clip_norm=2.0, clients_per_round=20
        ... )
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    private = aggregators.gaussian(noise_multiplier, clip_norm, clients_per_round)
    return fed_avg(model, batch, client_optimizer, server_optimizer, aggregator=private, **options)


@recorded
def fed_sgd(
    model: Model,
    batch: TypeSpec,
    server_optimizer: Optimizer,
    *,
    weighted: bool = True,
    **options: Any,
) -> Algorithm:
    """Clients take no steps, and the server takes one on the gradient over all their examples.

    With `g_i` the gradient of client i's mean loss at `x`, and `n_i` its number of examples:

        update = sum(n_i * g_i) / sum(n_i)

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data"
    (2017).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        server_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It takes the update as its gradient.
        weighted: Count each client by its number of examples, and not once.
        **options: For `build`. A model with local parameters needs `local_optimizer`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_sgd(model, batch, 0.1)
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    server = parts.optimizer_server(server_optimizer)
    return build(model, batch, parts.gradient_client(weighted), server, **options)
