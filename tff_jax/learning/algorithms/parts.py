"""The client's and the server's parts of an algorithm: records of pure JAX functions."""

import collections
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from tff_jax._support import checks, trees
from tff_jax._support.aliases import Batch, Carry, Optimizer, Params, Rates, ServerState, Tree


class Inputs(NamedTuple):
    """What a client knows throughout a round. Each function of a `Client` gets it.

    Attributes:
        params: The server's parameters, at the start of the round.
        shared: What `Server.share` gave.
        survey: The mean of the survey's updates, if `build` was given a survey.
        memory: The client's own, from the last round that it took part in.
        round: Counted from 0.
        size: The number of the client's examples.
        key: A random key, which differs by client and round.
        position: The client's, in `data.ids`.
        rates: The algorithm's, by name.
    """

    params: Params
    shared: Tree
    survey: Tree
    memory: Tree
    round: jax.Array
    size: jax.Array
    key: jax.Array
    position: ArrayLike = 0
    rates: Rates = {}  # noqa: RUF012


class Step(NamedTuple):
    """What a client has at one batch. `Client.step` gets it.

    Attributes:
        params: The client's parameters so far.
        loss: The mean over the batch, at `params`.
        gradient: Of that loss.
        loss_at: The same batch's loss, as a function of the parameters.
        batch: The inputs `x`, the labels `y`, and a `mask` that is false for padding.
        weight: What that mean is over: the number of the batch's examples, or their total weight.
    """

    params: Params
    loss: jax.Array
    gradient: Params
    loss_at: Callable[[Params], jax.Array]
    batch: Batch
    weight: jax.Array


class Report(NamedTuple):
    """What a client ends a round with. `Client.finish` returns it.

    Attributes:
        update: Goes through the aggregator. Start minus end makes it like a gradient.
        weight: How much the client counts. `Inputs.size` itself stands for the total weight of its
            examples, which is less where labels don't count, and follows class or example weights.
            If `train` samples by size, it is also divided by the client's chance to be drawn.
        memory: What it keeps for its next round, shaped as `Client.memory` gives it.
        averaged: Bypasses the aggregator, and goes to a plain weighted mean.
        factor: What the server multiplies the update by, after zeroing and clipping and before
            combining: a number, or one for each of the update's arrays. By default there is none.
    """

    update: Tree
    weight: ArrayLike
    memory: Tree = ()
    averaged: Tree = ()
    factor: Tree = None


class Totals(NamedTuple):
    """What the server learns from the clients that had a weight and a finite update.

    `Server.apply` gets it. In a private round, `weight` and `clients` are the expected cohort.

    Attributes:
        update: What the aggregator made of the reports' updates; by default their weighted mean.
        averaged: The weighted mean of the reports' `averaged`.
        weight: The sum of their weights.
        clients: Their number.
        round: Counted from 0.
        survey: The mean of the survey's updates, if `build` was given a survey.
        rates: The algorithm's, by name.
    """

    update: Tree
    averaged: Tree
    weight: jax.Array
    clients: jax.Array
    round: jax.Array
    survey: Tree
    rates: Rates = {}  # noqa: RUF012


class Client(NamedTuple):
    """What each client does: a fold over its batches, whose carry has one shape throughout.

    Attributes:
        start: From the `Inputs`, the first carry.
        step: From the `Inputs`, the carry and a `Step`, the new parameters and carry.
        finish: From the `Inputs`, the last carry and the last parameters, a `Report`.
        memory: From the model's first parameters, a new client's memory. By default it has none.
    """

    start: Callable[[Inputs], Carry]
    step: Callable[[Inputs, Carry, Step], tuple[Params, Carry]]
    finish: Callable[[Inputs, Carry, Params], Report]
    memory: Callable[[Params], Tree] = trees.empty


class Server(NamedTuple):
    """What the server does before and after the clients' work.

    Attributes:
        init: From the model's first parameters, its state.
        apply: From the parameters, its state and the `Totals`, the new parameters and state.
        share: From its state, what clients get as `Inputs.shared`. By default nothing.
    """

    init: Callable[[Params], ServerState]
    apply: Callable[[Params, ServerState, Totals], tuple[Params, ServerState]]
    share: Callable[[ServerState], Tree] = trees.empty


def rate(given: Any, rates: Rates) -> Any:
    """A name stands for one of `rates`."""
    try:
        return rates[given] if isinstance(given, str) else given
    except KeyError:
        raise ValueError(
            f"{given!r} is not an optax transformation, a number or the name of a rate. For a "
            f"rate, give the algorithm such as rates={{{given!r}: 0.1}}."
        ) from None


def check_rate(name: str, given: float | str) -> None:
    if not isinstance(given, str):
        checks.number(name, given, "[0, inf)")


def transformation(
    optimizer: Optimizer, round: ArrayLike, rates: Rates
) -> optax.GradientTransformation:
    chosen = optimizer
    if callable(optimizer):
        takes_rates = "rates" in inspect.signature(optimizer).parameters
        chosen = optimizer(round, rates=rates) if takes_rates else optimizer(round)
    chosen = rate(chosen, rates)
    if not hasattr(chosen, "init"):
        if not isinstance(chosen, jax.Array):
            checks.number("An optimizer that is not an optax transformation", chosen, "[0, inf)")
        chosen = optax.sgd(chosen)
    return optax.with_extra_args_support(chosen)


def first_state(optimizer: Optimizer, params: Params) -> optax.OptState:
    """For the server. The rates are unknown here, so any that it stores is NaN until `descend`."""
    unknown: Rates = collections.defaultdict(lambda: jnp.float32(jnp.nan))
    return transformation(optimizer, 0, unknown).init(params)


def descend(
    optimizer: Optimizer,
    at: Inputs | Totals,
    params: Params,
    state: Tree,
    slope: Params,
    **more: Any,
) -> tuple[Params, optax.OptState]:
    """One step of `optimizer`: the new parameters and state."""
    chosen = transformation(optimizer, at.round, at.rates)
    if callable(optimizer):
        state = _with_hyperparams_of(chosen, state, params)
    updates, state = chosen.update(slope, state, params, **more)
    return optax.apply_updates(params, updates), state


def _with_hyperparams_of(
    optimizer: optax.GradientTransformation, state: optax.OptState, params: Params
) -> optax.OptState:
    """`optax.inject_hyperparams` reads its numbers from its state, which must get this round's."""

    def is_injected(node: Tree) -> bool:
        return hasattr(node, "hyperparams")

    def renewed(old: Tree, new: Tree) -> Tree:
        if not is_injected(old):
            return old
        inner = jax.tree.map(renewed, old.inner_state, new.inner_state, is_leaf=is_injected)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner)

    if not any(map(is_injected, jax.tree.leaves(state, is_leaf=is_injected))):
        return state
    return jax.tree.map(renewed, state, optimizer.init(params), is_leaf=is_injected)


def optimizer_client(optimizer: Optimizer, *, weighted: bool = True) -> Client:
    """FedAvg's client, to use or to adapt: it takes a step of an optimizer for each batch.

    Args:
        optimizer: An optax transformation, a learning rate for SGD, or a function from the round
            to either. It starts afresh each round.
        weighted: Count each client by its number of examples, and not once.

    Returns:
        A client whose carry is the optimizer's state, and whose update is start minus end.
    """

    def start(inputs: Inputs) -> optax.OptState:
        return transformation(optimizer, inputs.round, inputs.rates).init(inputs.params)

    def step(inputs: Inputs, state: optax.OptState, at: Step) -> tuple[Params, optax.OptState]:
        extra = {"value": at.loss, "grad": at.gradient, "value_fn": at.loss_at}
        return descend(optimizer, inputs, at.params, state, at.gradient, **extra)

    def finish(inputs: Inputs, state: optax.OptState, params: Params) -> Report:
        return Report(trees.subtract(inputs.params, params), inputs.size if weighted else 1)

    return Client(start, step, finish)


def optimizer_server(optimizer: Optimizer = 1.0) -> Server:
    """FedAvg's server, to use or to adapt: it treats the aggregate as a gradient.

    Args:
        optimizer: An optax transformation, a learning rate for SGD, or a function from the round
            to either. SGD at the rate 1 moves to the mean of the clients' models.

    Returns:
        A server whose state is the optimizer's.
    """

    def apply(params: Params, state: ServerState, totals: Totals) -> tuple[Params, ServerState]:
        return descend(optimizer, totals, params, state, totals.update)

    return Server(lambda params: first_state(optimizer, params), apply)


def gradient_client(weighted: bool) -> Client:
    """Stays at the server's parameters. Its update is the gradient over all its examples."""

    def start(inputs: Inputs) -> Carry:
        return optax.tree.zeros_like(trees.widen(inputs.params)), 0.0

    def step(inputs: Inputs, carry: Carry, at: Step) -> tuple[Params, Carry]:
        (total, seen), count = carry, at.weight
        return at.params, (trees.add(total, at.gradient, count), seen + count)

    def finish(inputs: Inputs, carry: Carry, params: Params) -> Report:
        total, seen = carry
        mean = trees.cast_like(trees.scale(1 / seen, total), params)
        return Report(mean, inputs.size if weighted else 1)

    return Client(start, step, finish)
