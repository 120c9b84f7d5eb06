"""The algorithms that correct for how clients drift apart in their local steps."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from tff_jax._support import checks, trees
from tff_jax._support.aliases import Carry, Optimizer, Params, ServerState, TypeSpec
from tff_jax._support.origins import recorded
from tff_jax.learning.algorithms import parts
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.builder import build
from tff_jax.learning.algorithms.parts import Client, Inputs, Report, Server, Step, Totals
from tff_jax.learning.models.model import Model


@recorded
def scaffold(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    population: int,
    **options: Any,
) -> Algorithm:
    """Corrects each client's drift with control variates: its own `c_i`, and the server's `c`.

    Each client counts once, and remembers `c_i` from round to round:

        a local step follows  gradient - c_i + c
        new c_i = the mean of the round's gradients
        c = c + sum(new c_i - c_i) / population

    With SGD that is the paper's option II, and it holds for other optimizers too.

    Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning" (2020).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_optimizer: Given in the same way. It takes the mean update as its gradient.
        population: The number of all clients, not of a cohort.
        **options: For `build`, such as `aggregator` and `seed`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.scaffold(model, batch, 0.01, population=len(task.train))
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    checks.integer("population", population)
    plain = parts.optimizer_client(client_optimizer)
    plain_server = parts.optimizer_server(server_optimizer)

    def zero_variate(params: Params) -> Params:
        return optax.tree.zeros_like(trees.widen(params))

    def start(inputs: Inputs) -> Carry:
        """The carry has the optimizer's state, the sum of the gradients, and their number."""
        return plain.start(inputs), zero_variate(inputs.params), 0

    def step(inputs: Inputs, carry: Carry, at: Step) -> tuple[Params, Carry]:
        optimizer, gradients, steps = carry
        corrected = trees.add(at.gradient, trees.subtract(inputs.shared, inputs.memory))
        params, optimizer = plain.step(inputs, optimizer, at._replace(gradient=corrected))
        return params, (optimizer, trees.add(gradients, at.gradient), steps + 1)

    def finish(inputs: Inputs, carry: Carry, params: Params) -> Report:
        _, gradients, steps = carry
        variate = trees.scale(1 / steps, gradients)
        change = trees.subtract(variate, inputs.memory)
        update = trees.subtract(inputs.params, params)
        return Report(update, weight=1, memory=variate, averaged=change)

    def init(params: Params) -> ServerState:
        return plain_server.init(params), zero_variate(params)

    def apply(params: Params, state: ServerState, totals: Totals) -> tuple[Params, ServerState]:
        optimizer, variate = state
        params, optimizer = plain_server.apply(params, optimizer, totals)
        return params, (optimizer, trees.add(variate, totals.averaged, totals.clients / population))

    def share(state: ServerState) -> Params:
        _, variate = state
        return variate

    client = Client(start, step, finish, memory=zero_variate)
    options.setdefault("local_optimizer", client_optimizer)
    return build(model, batch, client, Server(init, apply, share), **options)


@recorded
def fed_nova(
    model: Model,
    batch: TypeSpec,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    **options: Any,
) -> Algorithm:
    """Divides each update by its client's amount of local work, so that long ones don't dominate.

    That amount, `a_i`, is how far the optimizer goes on a constant gradient, in units of its first
    step. For SGD, with or without momentum, it is the paper's norm of `a`. With means weighted by
    the clients' sizes:

        update = mean(a_i) * mean((x - y_i) / a_i)

    A client sends `x - y_i` and `a_i`. Compression, zeroing and clipping come before the division.

    Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
    Optimization" (2020).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client_optimizer: An optax transformation, a learning rate for SGD, or a function from the
            round to either. It starts afresh each round.
        server_optimizer: Given in the same way. It takes the mean update as its gradient.
        **options: For `build`, such as `aggregator` and `seed`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_nova(model, batch, 0.01)
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    plain = parts.optimizer_client(client_optimizer)
    server = parts.optimizer_server(server_optimizer)

    def start(inputs: Inputs) -> Carry:
        """The carry has the optimizer's state, and what measures the amount of work.

        A second optimizer, the probe, follows a gradient of 1 with one number for each tensor. The
        carry has its state, the distance that it has gone, and the length of its first step.
        """
        zeros = jax.tree.map(lambda x: jnp.zeros([1] * x.ndim), inputs.params)
        return plain.start(inputs), plain.start(inputs._replace(params=zeros)), zeros, zeros

    def step(inputs: Inputs, carry: Carry, at: Step) -> tuple[Params, Carry]:
        optimizer, probe, distance, first = carry
        params, optimizer = plain.step(inputs, optimizer, at)
        zeros = optax.tree.zeros_like(distance)
        ones = optax.tree.ones_like(distance)
        moved, probe = parts.descend(client_optimizer, inputs, zeros, probe, ones)
        distance = trees.subtract(distance, moved)
        # A schedule may begin at zero, so the unit is the first step that moves.
        first = jax.tree.map(lambda unit, far: jnp.where(unit == 0, far, unit), first, distance)
        return params, (optimizer, probe, distance, first)

    def finish(inputs: Inputs, carry: Carry, params: Params) -> Report:
        optimizer, _, distance, first = carry
        work = jax.tree.map(_ratio, distance, first)
        factor = jax.tree.map(_ratio, first, distance)
        return plain.finish(inputs, optimizer, params)._replace(averaged=work, factor=factor)

    def apply(params: Params, state: ServerState, totals: Totals) -> tuple[Params, ServerState]:
        update = trees.cast_like(optax.tree.mul(totals.update, totals.averaged), params)
        return server.apply(params, state, totals._replace(update=update))

    options.setdefault("local_optimizer", client_optimizer)
    return build(model, batch, Client(start, step, finish), server._replace(apply=apply), **options)


def _ratio(above: jax.Array, below: jax.Array) -> jax.Array:
    """Divides. An optimizer that never moved has zero for both, and then the ratio is zero."""
    return above / jnp.where(below == 0, 1, below)


@recorded
def mime(
    model: Model,
    batch: TypeSpec,
    optimizer: Optimizer,
    server_learning_rate: float | str = 1.0,
    **options: Any,
) -> Algorithm:
    """As `mime_lite`, and each local gradient is corrected towards the whole cohort's.

    With `c` the cohort's full gradient at the server's model `x`, and both other gradients on the
    same batch, a client at `y` gives the optimizer

        gradient(y) - gradient(x) + c

    Karimireddy et al., "Mime: Mimicking Centralized Stochastic Algorithms in Federated Learning"
    (2021).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        optimizer: An optax transformation with a state, such as momentum or Adam, or a function
            from the round to one. With a plain learning rate it is SGD.
        server_learning_rate: Scales the mean update.
        **options: For `build`, such as `aggregator` and `seed`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> import optax
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.mime(model, batch, optax.sgd(0.001, momentum=0.9))
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    lite, server = _mime_lite_parts(optimizer, server_learning_rate)

    def step(inputs: Inputs, carry: Carry, at: Step) -> tuple[Params, Carry]:
        drift = trees.subtract(inputs.survey, jax.grad(at.loss_at)(inputs.params))
        return lite.step(inputs, carry, at._replace(gradient=trees.add(at.gradient, drift)))

    options.setdefault("local_optimizer", optimizer)
    options["survey"] = parts.gradient_client(weighted=True)
    return build(model, batch, lite._replace(step=step), server, **options)


@recorded
def mime_lite(
    model: Model,
    batch: TypeSpec,
    optimizer: Optimizer,
    server_learning_rate: float | str = 1.0,
    **options: Any,
) -> Algorithm:
    """Clients step with the server's optimizer state `s`, which they hold fixed.

    A round reads the data twice, first for `c`, the cohort's full gradient at `x`:

        a local step is the optimizer's step for (gradient, s)
        s = the optimizer's next state for (c, s)
        x = x - server_learning_rate * mean(x - y_i)

    Karimireddy et al., "Mime: Mimicking Centralized Stochastic Algorithms in Federated Learning"
    (2021).

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        optimizer: An optax transformation with a state, such as momentum or Adam, or a function
            from the round to one. With a plain learning rate it is SGD.
        server_learning_rate: Scales the mean update.
        **options: For `build`, such as `aggregator` and `seed`.

    Returns:
        The algorithm, for `train`.

    Example:
        >>> import optax
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.mime_lite(model, batch, optax.sgd(0.01, momentum=0.5))
        >>> state = learning.train(algorithm, task.train, 30, progress=False).state
        >>> learning.evaluate(model, state, task.test)["accuracy"] > 0.5
        True
    """
    client, server = _mime_lite_parts(optimizer, server_learning_rate)
    options.setdefault("local_optimizer", optimizer)
    options["survey"] = parts.gradient_client(weighted=True)
    return build(model, batch, client, server, **options)


def _mime_lite_parts(optimizer: Optimizer, server_rate: float | str) -> tuple[Client, Server]:
    """The server's state is the optimizer's. It shares all of that, and only it changes it."""

    def step(inputs: Inputs, carry: Carry, at: Step) -> tuple[Params, Carry]:
        params, _ = parts.descend(optimizer, inputs, at.params, inputs.shared, at.gradient)
        return params, carry

    def apply(params: Params, state: ServerState, totals: Totals) -> tuple[Params, ServerState]:
        _, state = parts.descend(optimizer, totals, params, state, totals.survey)
        return trees.add(params, totals.update, -parts.rate(server_rate, totals.rates)), state

    client = Client(start=trees.empty, step=step, finish=parts.optimizer_client(optimizer).finish)
    init = functools.partial(parts.first_state, optimizer)
    return client, Server(init, apply, share=lambda state: state)
