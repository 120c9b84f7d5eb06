"""The client's and the server's parts of an algorithm: records of pure JAX functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from tff_jax._support import checks, trees
from tff_jax._support.trees import Tree

# An optax transformation, a learning rate for plain SGD, or a function from the round to either.
Optimizer = Any


class Inputs(NamedTuple):
    """What a client knows throughout a round."""

    params: Tree  # The server's.
    shared: Tree  # What `Server.share` gave.
    survey: Tree  # The mean of the survey's updates, if the algorithm has one.
    memory: Tree  # Its own, from the last round that it took part in.
    round: jax.Array  # From 0.
    size: jax.Array  # The number of its examples.
    key: jax.Array


class Step(NamedTuple):
    """What a client has at one batch."""

    params: Tree
    loss: jax.Array  # The mean over the batch, at `params`.
    gradient: Tree
    loss_at: Callable[[Tree], jax.Array]  # The same batch's loss at other parameters.
    batch: dict[str, Any]


class Report(NamedTuple):
    """What a client ends a round with."""

    update: Tree  # Goes through the aggregator. Start minus end, so that it is like a gradient.
    weight: Any
    memory: Tree = ()
    averaged: Tree = ()  # Goes past the aggregator, to a plain weighted mean.


class Totals(NamedTuple):
    """What the server learns from the clients that had a weight and a finite update."""

    update: Tree
    averaged: Tree
    weight: jax.Array
    clients: jax.Array
    round: jax.Array
    survey: Tree


class Client(NamedTuple):
    """A fold over a client's batches. What it carries along has one shape throughout."""

    start: Callable[[Inputs], Tree]
    step: Callable[[Inputs, Tree, Step], tuple[Tree, Tree]]  # Gives the parameters and the carry.
    finish: Callable[[Inputs, Tree, Tree], Report]  # From the carry and the last parameters.
    memory: Callable[[Tree], Tree] = trees.empty  # From the parameters, a new client's memory.


class Server(NamedTuple):
    init: Callable[[Tree], Tree]  # From the parameters, its state.
    apply: Callable[[Tree, Tree, Totals], tuple[Tree, Tree]]  # From and to (parameters, state).
    share: Callable[[Tree], Tree] = (
        trees.empty
    )  # From its state, what clients get beside the model.


def transformation(optimizer: Optimizer, round: Any) -> optax.GradientTransformationExtraArgs:
    chosen = optimizer(round) if callable(optimizer) else optimizer
    if not hasattr(chosen, "init"):
        if not isinstance(chosen, jax.Array):
            checks.number("An optimizer that is not an optax transformation", chosen, "[0, inf)")
        chosen = optax.sgd(chosen)
    return optax.with_extra_args_support(chosen)


def descend(
    optimizer: Optimizer, round: Any, params: Tree, state: Tree, gradient: Tree, **extra: Any
) -> tuple[Tree, Tree]:
    """One step of `optimizer`: the new parameters and state."""
    updates, state = transformation(optimizer, round).update(gradient, state, params, **extra)
    return optax.apply_updates(params, updates), state


def optimizer_client(optimizer: Optimizer, *, weighted: bool = True) -> Client:
    """Local training with a fresh optimizer each round, weighted by size or uniformly."""

    def start(inputs: Inputs) -> Tree:
        return transformation(optimizer, inputs.round).init(inputs.params)

    def step(inputs: Inputs, state: Tree, at: Step) -> tuple[Tree, Tree]:
        extra = {"value": at.loss, "grad": at.gradient, "value_fn": at.loss_at}
        return descend(optimizer, inputs.round, at.params, state, at.gradient, **extra)

    def finish(inputs: Inputs, state: Tree, params: Tree) -> Report:
        return Report(trees.subtract(inputs.params, params), inputs.size if weighted else 1)

    return Client(start, step, finish)


def optimizer_server(optimizer: Optimizer = 1.0) -> Server:
    """Treats the aggregate as a gradient. SGD at the rate 1 moves to the clients' mean."""

    def apply(params: Tree, state: Tree, totals: Totals) -> tuple[Tree, Tree]:
        return descend(optimizer, totals.round, params, state, totals.update)

    return Server(lambda params: transformation(optimizer, 0).init(params), apply)
