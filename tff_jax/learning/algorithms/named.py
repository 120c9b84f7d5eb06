"""The named algorithms, each a short composition of parts.

All take a model and a batch's type, and pass further `options` on to `build`. An optimizer is an
optax transformation, a learning rate for plain SGD, or a function from the round to either.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from tff_jax import aggregators
from tff_jax._support import checks, trees
from tff_jax._support.trees import Tree
from tff_jax.learning.algorithms.builder import Algorithm, build
from tff_jax.learning.algorithms.parts import (
    Client,
    Inputs,
    Optimizer,
    Report,
    Server,
    Step,
    Totals,
    descend,
    optimizer_client,
    optimizer_server,
    transformation,
)
from tff_jax.learning.models.frameworks import from_jax
from tff_jax.learning.models.model import Model


def fed_avg(
    model: Model,
    batch: Any,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    weighted: bool = True,
    **options: Any,
) -> Algorithm:
    """Local training, then the mean of the models (McMahan et al., 2017)."""
    client = optimizer_client(client_optimizer, weighted=weighted)
    return _join(
        model, batch, client, optimizer_server(server_optimizer), client_optimizer, options
    )


def fed_avgm(
    model: Model,
    batch: Any,
    client_optimizer: Optimizer,
    server_learning_rate: Any = 1.0,
    *,
    momentum: float = 0.9,
    **options: Any,
) -> Algorithm:
    """FedAvg with momentum at the server (Hsu et al., 2019)."""
    server = optax.sgd(server_learning_rate, checks.number("momentum", momentum, "[0, 1)"))
    return fed_avg(model, batch, client_optimizer, server, **options)


def _adaptive(name: str, second_moment: Any) -> Any:
    def algorithm(
        model: Model,
        batch: Any,
        client_optimizer: Optimizer,
        server_learning_rate: Any = 0.01,
        *,
        b1: float = 0.0 if name == "adagrad" else 0.9,
        b2: float = 0.99,
        tau: float = 1e-3,
        **options: Any,
    ) -> Algorithm:
        checks.number("tau", tau)

        def init(params: Tree) -> Tree:
            return optax.tree.zeros_like(params), optax.tree.full_like(params, tau**2)

        def update(delta: Tree, state: Tree, params: Tree = None) -> Any:
            first = optax.tree.update_moment(delta, state[0], b1, 1)
            second = jax.tree.map(lambda v, d: second_moment(v, d * d, b2), state[1], delta)
            return jax.tree.map(lambda m, v: m / (v**0.5 + tau), first, second), (first, second)

        scaling = optax.GradientTransformation(init, update)
        server = optax.chain(scaling, optax.scale_by_learning_rate(server_learning_rate))
        return fed_avg(model, batch, client_optimizer, server, **options)

    algorithm.__name__ = algorithm.__qualname__ = f"fed_{name}"
    algorithm.__doc__ = (
        f"FedAvg with {name.title()} at the server, as in algorithm 2 of Reddi et al. (2021). "
        "Unlike optax's, it corrects no bias, and its second moment starts at `tau**2`."
    )
    return algorithm


fed_adagrad = _adaptive("adagrad", lambda v, square, _: v + square)
fed_adam = _adaptive("adam", lambda v, square, b2: b2 * v + (1 - b2) * square)
fed_yogi = _adaptive("yogi", lambda v, square, b2: v - (1 - b2) * square * jnp.sign(v - square))


def dp_fed_avg(
    model: Model,
    batch: Any,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    noise_multiplier: float,
    clip_norm: Any,
    clients_per_round: float,
    **options: Any,
) -> Algorithm:
    """FedAvg over `aggregators.gaussian` (McMahan et al., 2018)."""
    private = aggregators.gaussian(noise_multiplier, clip_norm, clients_per_round)
    return fed_avg(model, batch, client_optimizer, server_optimizer, aggregator=private, **options)


def fed_sgd(
    model: Model, batch: Any, server_optimizer: Optimizer, *, weighted: bool = True, **options: Any
) -> Algorithm:
    """One step at the server, on the gradient over all the cohort's batches."""
    return build(
        model, batch, _full_gradient(weighted), optimizer_server(server_optimizer), **options
    )


def _full_gradient(weighted: bool) -> Client:
    def start(inputs: Inputs) -> Tree:
        return optax.tree.zeros_like(trees.widen(inputs.params)), 0.0

    def step(inputs: Inputs, carry: Tree, at: Step) -> Any:
        count = at.batch["mask"].sum()
        return at.params, (trees.add(carry[0], at.gradient, count), carry[1] + count)

    def finish(inputs: Inputs, carry: Tree, params: Tree) -> Report:
        mean = trees.cast_like(trees.scale(1 / carry[1], carry[0]), params)
        return Report(mean, inputs.size if weighted else 1)

    return Client(start, step, finish)


def fed_prox(
    model: Model,
    batch: Any,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    mu: float,
    weighted: bool = True,
    **options: Any,
) -> Algorithm:
    """Adds `mu / 2` times the squared distance from the server's model to each client's objective
    (Li et al., 2020). The reported loss is without that term."""
    checks.number("mu", mu, "[0, inf)")
    plain = optimizer_client(client_optimizer, weighted=weighted)

    def step(inputs: Inputs, state: Tree, at: Step) -> Any:
        gradient = trees.add(at.gradient, trees.subtract(at.params, inputs.params), mu)
        return plain.step(inputs, state, at._replace(gradient=gradient))

    server = optimizer_server(server_optimizer)
    return _join(model, batch, plain._replace(step=step), server, client_optimizer, options)


def scaffold(
    model: Model,
    batch: Any,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    *,
    population: int,
    **options: Any,
) -> Algorithm:
    """Corrects each client's drift with control variates (Karimireddy et al., 2020).

    A client's new variate is the mean of its steps' gradients. With SGD that is the paper's option
    II, and it holds for other optimizers too. `population` is the number of all clients.
    """
    checks.integer("population", population)
    plain, server = optimizer_client(client_optimizer), optimizer_server(server_optimizer)

    def variate(params: Tree) -> Tree:
        return optax.tree.zeros_like(trees.widen(params))

    def step(inputs: Inputs, carry: Tree, at: Step) -> Any:
        state, total, steps = carry
        corrected = trees.add(at.gradient, trees.subtract(inputs.shared, inputs.memory))
        params, state = plain.step(inputs, state, at._replace(gradient=corrected))
        return params, (state, trees.add(total, at.gradient), steps + 1)

    def finish(inputs: Inputs, carry: Tree, params: Tree) -> Report:
        new = trees.scale(1 / carry[2], carry[1])
        change = trees.subtract(new, inputs.memory)
        return Report(trees.subtract(inputs.params, params), 1, memory=new, averaged=change)

    def apply(params: Tree, state: Tree, totals: Totals) -> Any:
        params, optimizer = server.apply(params, state[0], totals)
        return params, (
            optimizer,
            trees.add(state[1], totals.averaged, totals.clients / population),
        )

    client = Client(lambda i: (plain.start(i), variate(i.params), 0), step, finish, variate)
    tracking = Server(lambda params: (server.init(params), variate(params)), apply, lambda s: s[1])
    return _join(model, batch, client, tracking, client_optimizer, options)


def fed_nova(
    model: Model,
    batch: Any,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = 1.0,
    **options: Any,
) -> Algorithm:
    """Divides each update by its client's amount of local work (Wang et al., 2020).

    That amount is how far the optimizer goes on a constant gradient of one, which for SGD, with
    or without momentum, is the learning rate times the paper's norm of `a`.
    """
    plain, server = optimizer_client(client_optimizer), optimizer_server(server_optimizer)

    def start(inputs: Inputs) -> Tree:
        probe = jax.tree.map(lambda x: jnp.zeros([1] * x.ndim), inputs.params)
        return plain.start(inputs), plain.start(inputs._replace(params=probe)), probe

    def step(inputs: Inputs, carry: Tree, at: Step) -> Any:
        params, state = plain.step(inputs, carry[0], at)
        zeros, ones = optax.tree.zeros_like(carry[2]), optax.tree.ones_like(carry[2])
        moved, probing = descend(client_optimizer, inputs.round, zeros, carry[1], ones)
        return params, (state, probing, trees.subtract(carry[2], moved))

    def finish(inputs: Inputs, carry: Tree, params: Tree) -> Report:
        report, work = plain.finish(inputs, carry[0], params), carry[2]
        unit = jax.tree.map(lambda x, a: x / jnp.where(a == 0, 1, a), report.update, work)
        return report._replace(update=unit, averaged=work)

    def apply(params: Tree, state: Tree, totals: Totals) -> Any:
        update = trees.cast_like(optax.tree.mul(totals.update, totals.averaged), params)
        return server.apply(params, state, totals._replace(update=update))

    client = Client(start, step, finish)
    return _join(model, batch, client, server._replace(apply=apply), client_optimizer, options)


def mime(
    model: Model,
    batch: Any,
    optimizer: Optimizer,
    server_learning_rate: float = 1.0,
    **options: Any,
) -> Algorithm:
    """Clients step with the server's optimizer state, held fixed, and correct their gradients by
    the cohort's full gradient (Karimireddy et al., 2021). A round reads the data twice."""

    def corrected(inputs: Inputs, at: Step) -> Tree:
        drift = trees.subtract(inputs.survey, jax.grad(at.loss_at)(inputs.params))
        return trees.add(at.gradient, drift)

    return _mime(model, batch, optimizer, server_learning_rate, corrected, options)


def mime_lite(
    model: Model,
    batch: Any,
    optimizer: Optimizer,
    server_learning_rate: float = 1.0,
    **options: Any,
) -> Algorithm:
    """As `mime`, without the correction of the gradients."""
    return _mime(model, batch, optimizer, server_learning_rate, lambda _, at: at.gradient, options)


def _mime(
    model: Model,
    batch: Any,
    optimizer: Optimizer,
    rate: float,
    gradient: Any,
    options: dict[str, Any],
) -> Algorithm:
    def step(inputs: Inputs, carry: Tree, at: Step) -> Any:
        params, _ = descend(optimizer, inputs.round, at.params, inputs.shared, gradient(inputs, at))
        return params, carry

    def apply(params: Tree, state: Tree, totals: Totals) -> Any:
        _, state = descend(optimizer, totals.round, params, state, totals.survey)
        return trees.add(params, totals.update, -rate), state

    client = Client(lambda _: (), step, optimizer_client(optimizer).finish)
    server = Server(transformation(optimizer, 0).init, apply, share=lambda state: state)
    return _join(
        model, batch, client, server, optimizer, options | {"survey": _full_gradient(True)}
    )


def k_means(centroids: Any, batch: Any, *, decay: float = 0.0, **options: Any) -> Algorithm:
    """Moves each centroid to the mean of the cohort's examples that are nearest to it.

    With `decay` at 0 a round is a step of Lloyd's algorithm. Above that, earlier rounds keep that
    share of their weight, and at 1 it is mini-batch k-means (Sculley, 2010). The loss is the
    squared distance to the nearest centroid.
    """
    checks.number("decay", decay, "[0, 1]")

    def distances(centroids: Any, x: Any) -> jax.Array:
        return jnp.square(x.reshape(len(x), 1, -1) - centroids.reshape(len(centroids), -1)).sum(2)

    def start(inputs: Inputs) -> Tree:
        return jnp.zeros_like(inputs.params), jnp.zeros(len(inputs.params))

    def step(inputs: Inputs, carry: Tree, at: Step) -> Any:
        x, mask = at.batch["x"], at.batch["mask"]
        nearest = jax.nn.one_hot(distances(at.params, x).argmin(1), len(at.params)) * mask[:, None]
        sums = jnp.tensordot(nearest.T, x, 1, precision="highest").reshape(at.params.shape)
        return at.params, trees.add(carry, (sums, nearest.sum(0)))

    def finish(inputs: Inputs, carry: Tree, params: Tree) -> Report:
        return Report(trees.scale(1 / carry[1].sum(), carry), inputs.size)

    def apply(centroids: Tree, seen: Tree, totals: Totals) -> Any:
        sums, counts = trees.scale(totals.weight, totals.update)
        seen = decay * seen + counts
        moved = centroids.T + (sums.T - counts * centroids.T) / seen
        return jnp.where(counts > 0, moved, centroids.T).T, seen

    first = jnp.asarray(centroids, jnp.float32)
    model = from_jax(
        distances, first, loss=lambda squares, _: squares.min(1), metrics={"accuracy": None}
    )
    server = Server(lambda centroids: jnp.zeros(len(centroids)), apply)
    return build(model, batch, Client(start, step, finish), server, **options)


def _join(
    model: Model, batch: Any, client: Client, server: Server, optimizer: Optimizer, options: Any
) -> Algorithm:
    """`build`, with the clients' optimizer as the default for local parameters."""
    return build(model, batch, client, server, **{"local_optimizer": optimizer, **options})
