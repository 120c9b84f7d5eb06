"""Joins a client, an aggregator and a server into `initialize` and `next`."""

import functools
from collections.abc import Callable, Mapping

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language import placed
from tff_jax._language.computations import Computation
from tff_jax._language.intrinsics import federated_zip
from tff_jax._language.tracing.decorators import federated_computation
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Optimizer, Params, Placed, Rates, Tree, TypeSpec
from tff_jax._support.origins import recorded
from tff_jax.aggregators import _privacy, _secrets
from tff_jax.aggregators._base import Aggregator
from tff_jax.aggregators._mean import nested
from tff_jax.data._dataset import cohort_type
from tff_jax.learning.algorithms import local_training, measured
from tff_jax.learning.algorithms.algorithm import Algorithm, TracedRound, assembled, checked_rates
from tff_jax.learning.algorithms.attacks import Attack
from tff_jax.learning.algorithms.parts import Client, Server
from tff_jax.learning.algorithms.records import Memory, Settings, Start, State
from tff_jax.learning.algorithms.round import Measure, Phases
from tff_jax.learning.models.model import Model, Network, network_of
from tff_jax.learning.models.objectives.weighting import Balanced
from tff_jax_executor import api
from tff_jax_proto import structs


@recorded
def build(
    model: Model,
    batch: TypeSpec,
    client: Client,
    server: Server,
    *,
    aggregator: Aggregator | None = None,
    survey: Client | None = None,
    local_optimizer: Optimizer = None,
    seed: int = 0,
    unnoised_metrics: bool = False,
    rates: Mapping[str, float] | None = None,
    client_metrics: Measure | None = None,
    attack: Attack | None = None,
    buffer: int | None = None,
    staleness: float | Callable[[jax.Array], jax.Array] = 0.5,
    noise_seed: int | None = None,
) -> Algorithm:
    """Makes an algorithm from a client, an aggregator and a server.

    In a round each client folds `client.step` over its batches and reports, the aggregator combines
    the updates, and `server.apply` takes the result. Keys, padding, model state, local layers,
    metrics and clients that aren't finite are taken care of.

    Args:
        model: What to train.
        batch: A batch or its type, such as `data.batch_type(batch_size)`.
        client: What each client does.
        server: What the server shares, and does with the aggregate.
        aggregator: Combines the updates. By default, the weighted mean.
        survey: A pass over the clients' data before `client`'s. Both `client` and `server` get
            the weighted mean of its updates.
        local_optimizer: Trains the model's local parameters, if it has any.
        seed: Of dropout, and of the aggregator's rounding.
        unnoised_metrics: Release the clients' metrics though the aggregator is private. The
            guarantee does not cover them.
        rates: Numbers by name, which `Algorithm.varied` can change. A name stands for its number
            as an optimizer, as a server's rate and as `mu`. An optimizer's function gets them all
            if it has a parameter `rates`, and the parts find them in `Inputs` and `Totals`.
        client_metrics: From what `Client.finish` gets, a dict of numbers or arrays. The round gives
            each one's mean over the clients that counted, unless it is private.
        attack: What some of the clients do instead, such as `scale_updates(...)`.
        buffer: Makes it asynchronous, as `fed_buff` is, with so many updates in a step.
        staleness: With a buffer, how much less an old update counts, as for `fed_buff`.
        noise_seed: Makes a private aggregator's noise repeatable, and so no secret. A run then
            reports a `simulated_epsilon`. By default the noise's key is from the operating system.

    Returns:
        The algorithm, for `train`.

    Example:
        A server that follows only the sign of the clients' mean update:

        >>> import jax
        >>> from tff_jax import data, learning
        >>> def apply(params, state, totals):
        ...     signs = jax.tree.map(jax.numpy.sign, totals.update)
        ...     return jax.tree.map(lambda w, sign: w - 0.01 * sign, params, signs), state
        >>> task = data.load("synthetic")
        >>> model = learning.builtin_model("linear", task)
        >>> client, server = learning.optimizer_client(0.01), learning.Server(lambda _: (), apply)
        >>> algorithm = learning.build(model, task.train.batch_type(10), client, server)
        >>> rows = learning.train(algorithm, task.train, 5, progress=False).metrics
        >>> rows[-1]["train_loss"] < rows[0]["train_loss"]
        True
    """
    network = network_of(model)
    if network.shared.params is None:
        raise ValueError("Every parameter of the model is frozen or local, so none can be trained.")
    if local_optimizer is None and network.local.params is not None:
        raise ValueError("The model has local parameters. Pass local_optimizer= to train them.")
    if not isinstance(attack, Attack | None):
        raise TypeError(f"attack= takes an Attack, such as scale_updates(...), got {attack!r}.")
    aggregator, batch = nested(aggregator, "aggregator="), local_training.batch_type(batch)
    if noise_seed is not None and not aggregator.privacy:
        raise ValueError("noise_seed is for a private algorithm, and this one adds no noise.")
    seed, sums = checks.seed(seed), local_training.zero_sums(network, batch, True)
    names, rates = tuple(name for name in sums if name != "examples"), checked_rates(rates or {})
    is_silent = bool(aggregator.privacy) and not unnoised_metrics
    if is_silent:
        network = network.without_metrics()
        sums = {name: sums[name] for name in ("loss", "examples")}
    poison, scalars = attack.batch if attack else None, jax.tree.map(np.float32, rates)
    trainer = local_training.Trainer(network, client, local_optimizer, sums, poison)
    discount = None if buffer is None else _discount(staleness)
    phases = Phases(
        trainer, aggregator, server, survey, is_silent, attack, discount, client_metrics
    )
    inputs, report = phases.shapes(scalars)
    if aggregator.privacy:
        _refuse_leaks(network, report.averaged, survey)
    if buffer is not None:
        buffer = checks.integer("buffer", buffer)
        _refuse_unbufferable(aggregator, (inputs.shared, inputs.survey))

    def memory(network: Network) -> Memory:
        memories = client.memory(network.shared.params), aggregator.memory(_zeros(report.update))
        return Memory(network.local, *jax.device_get(trees.as_arrays(memories)))

    start = _start(phases, report.update, has_noise_seed=False)
    seeded_start = functools.cache(lambda: _start(phases, report.update, has_noise_seed=True))
    size, traffic = structs.leaf_types(batch)[0].shape[0], phases.traffic(inputs, report)

    @functools.cache
    def expecting(cohort: float) -> TracedRound:
        with _privacy.expecting(aggregator, cohort) as changed:
            return traced(phases._replace(aggregator=changed))

    def traced(phases: Phases) -> TracedRound:
        state = start.type_signature.result
        trace = functools.partial(_round, phases, state, batch, memory(network), scalars)
        with measured.noticing() as found:
            round = trace()
        return TracedRound(
            start=start,
            seeded_start=seeded_start,
            round=round,
            memory=memory,
            aggregator=phases.aggregator,
            batch_size=size,
            metrics=names,
            traffic=traffic,
            attack=attack,
            buffer=buffer,
            measured=frozenset(found),
            expecting=expecting,
            corrected_round=functools.cache(trace),
        )

    return assembled(traced(phases), model, seed, rates, noise_seed)


def _zeros(shapes: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, shapes)


def _start(phases: Phases, update: Tree, has_noise_seed: bool) -> Computation:
    """The first state, from the first weights, the seed and perhaps a noise seed."""

    def keys(seed: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.random.split(jax.random.PRNGKey(seed)))

    def rest(params: Params, key: jax.Array) -> tuple[Tree, ...]:
        return jnp.int32(0), phases.server.init(params), phases.aggregator.init(_zeros(update), key)

    def first_state(given: Placed) -> Placed:
        weights = given[0]
        seed = given[1]
        for_clients, for_aggregator = placed.apply(keys, seed)
        if has_noise_seed:
            for_aggregator = _secrets.seeded(for_aggregator, given[2])
        elif phases.aggregator.privacy:
            for_aggregator = _secrets.secret_like(for_aggregator)
        round, server, aggregator = placed.apply(rest, weights.params, for_aggregator)
        return federated_zip(State(round, weights, server, aggregator, for_clients))

    seeds = [np.uint32(0)] * (2 if has_noise_seed else 1)
    with jax.enable_x64(False):  # The state has no 64-bit type that the weights lack.
        given = api.infer_type((phases.trainer.network.shared, *seeds))
        return federated_computation(first_state, fl.FederatedType(given, fl.SERVER))


def _round(
    phases: Phases, state: fl.Type, batch: fl.Type, memory: Memory, rates: Rates, corrected: int = 0
) -> Computation:
    """`corrected` is the number of clients whose sizes get a correction: none, or all."""

    def at(place: fl.framework.PlacementLiteral, like: Tree) -> fl.Type:
        return fl.FederatedType(api.infer_type(like), place)

    first, attack = phases.trainer.network.shared, phases.attack
    settings = Settings(rates, np.zeros(attack.population, bool) if attack else ())
    if corrected:
        settings = settings._replace(corrections=np.ones(corrected, np.float32))
    start = Start(np.int32(0), first.params, first.state) if phases.discount else ()
    given = state, fl.FederatedType(cohort_type(batch), fl.CLIENTS), at(fl.CLIENTS, memory)
    more = at(fl.SERVER, settings), at(fl.CLIENTS, np.int32(0)), at(fl.CLIENTS, start)
    return federated_computation(phases.next, *given, *more)


def _discount(staleness: float | Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    if callable(staleness):
        return staleness
    exponent = checks.number("staleness", staleness, "[0, inf)")
    return lambda steps: (1 + steps.astype(jnp.float32)) ** -exponent


def _refuse_unbufferable(aggregator: Aggregator, others: Tree) -> None:
    if aggregator.privacy:
        raise ValueError(
            "A buffer fills with the fastest clients, which no sampling's accounting covers. Leave "
            "out either the buffer or the noise."
        )
    if jax.tree.leaves(others):
        raise ValueError(
            "With a buffer a client gets only the model, and this algorithm sends it more. Use "
            "one that doesn't, such as FedAvg, FedProx or FedAdam."
        )


def _refuse_leaks(network: Network, averaged: Tree, survey: Client | None) -> None:
    if isinstance(network.objective.class_weights, Balanced):
        raise ValueError(
            "Balanced class weights are counted from all clients' labels without noise, which "
            "would void the privacy guarantee. Give weights that are public."
        )
    if network.moving(network.shared.state) is not None:
        raise ValueError(
            "The model's state, such as batch statistics, would be averaged without noise and void "
            "the privacy guarantee. Give the model local_state=True, or use group norm."
        )
    if jax.tree.leaves(averaged) or survey:
        raise ValueError(
            "This algorithm sends the server more than the update, without noise, which would void "
            "the privacy guarantee. Use one that doesn't, such as FedAvg, FedProx or FedAdam."
        )
