"""Ditto, in which each client also trains a model of its own."""

from __future__ import annotations

from typing import Any

import jax

from tff_jax._support import trees
from tff_jax._support.aliases import Carry, Optimizer, Params, TypeSpec
from tff_jax._support.origins import recorded
from tff_jax.learning.algorithms import parts
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.builder import build
from tff_jax.learning.algorithms.parts import Client, Inputs, Report, Step
from tff_jax.learning.models.model import Model, network_of
from tff_jax.learning.models.weights import Personal


@recorded
def ditto(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    mu: float | str,
    personal_optimizer: Optimizer = None,
    weighted: bool = True,
    **options: Any,
) -> Algorithm:
    """FedAvg, beside which each client trains a personal model that is drawn to the server's `x`.

    Its model `v` starts from the first weights and never leaves it. On each of the round's batches
    it takes a step on

        loss(v) + mu / 2 * norm(v - x)**2

    `train` logs `test_personal_accuracy` and the like beside the server's results. With a client's
    memory, `evaluate` and `Model.weights` use its personal model.

    Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization" (2021).

    Args:
        model: What to train. It can have neither local layers nor batch statistics.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_optimizer: Given in the same way. It takes the mean update as its gradient.
        mu: The paper's lambda. At 0 each client trains alone.
        personal_optimizer: For `v`, if it is to be another than `client_optimizer`.
        weighted: Count each client by its number of examples, and not once.
        **options: For `build`, such as `aggregator` and `seed`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.ditto(model, batch, 0.01, mu=0.1)
        >>> last = learning.train(algorithm, task.train, 9, test=task.test, progress=False).metrics
        >>> last[-1]["test_personal_accuracy"] > last[-1]["test_accuracy"]
        True
    """
    network = network_of(model)
    if network.is_personal or network.moving(network.shared.state) is not None:
        raise ValueError(
            "Ditto's personal models have no local layers or batch statistics of their own. Leave "
            "local= out, and freeze batch norm or use group norm."
        )
    parts.check_rate("mu", mu)
    shared = parts.optimizer_client(client_optimizer, weighted=weighted)
    own = shared if personal_optimizer is None else parts.optimizer_client(personal_optimizer)

    def start(inputs: Inputs) -> Carry:
        """The carry has the states of both optimizers, and the personal model."""
        personal = inputs.memory.personal
        return shared.start(inputs), own.start(inputs._replace(params=personal)), personal

    def step(inputs: Inputs, carry: Carry, at: Step) -> tuple[Params, Carry]:
        shared_state, own_state, personal = carry
        params, shared_state = shared.step(inputs, shared_state, at)
        loss, gradient = jax.value_and_grad(at.loss_at)(personal)
        pull = trees.subtract(personal, inputs.params)
        gradient = trees.add(gradient, pull, parts.rate(mu, inputs.rates))
        at_personal = at._replace(params=personal, loss=loss, gradient=gradient)
        personal, own_state = own.step(inputs, own_state, at_personal)
        return params, (shared_state, own_state, personal)

    def finish(inputs: Inputs, carry: Carry, params: Params) -> Report:
        shared_state, _, personal = carry
        return shared.finish(inputs, shared_state, params)._replace(memory=Personal(personal))

    client = Client(start, step, finish, memory=Personal)
    return build(model, batch, client, parts.optimizer_server(server_optimizer), **options)
