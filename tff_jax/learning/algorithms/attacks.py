"""Clients that work against the run, and the wrapper that puts them in a round."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from tff_jax._language import placed
from tff_jax._language.intrinsics import federated_sum
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Batch, Placed, Tree
from tff_jax._support.origins import recorded
from tff_jax.data._streams import Stream
from tff_jax.learning.algorithms.clients import (
    Broadcast,
    ClientPhases,
    Draft,
    Participant,
    contribution,
)
from tff_jax.learning.algorithms.local_training import Context, Work, step_key
from tff_jax.learning.algorithms.parts import Inputs
from tff_jax.learning.algorithms.records import Memory

ATTACKING = "attacking"  # The entry of `Settings.extras` that says for each client if it attacks.
_POISON_KEY = 2**31 - 1  # Sets the key of an attacker's batch apart from the model's own keys.


@dataclasses.dataclass(frozen=True)
class Attack:
    """What some clients do in place of honest work. Give it to an algorithm as `attack=`.

    The algorithm's seed chooses the attackers once, and its `attackers` lists them. The functions
    are in JAX.

    Attributes:
        fraction: The fraction of all clients that attack, from 0 to 1. Their number is rounded.
        population: The number of all clients, not of a cohort.
        batch: Takes an attacker's `Inputs` and a batch, and returns the batch that it trains on.
        update: Takes its `Inputs` and the update that it made, and returns the update that it
            sends. With a parameter `honest`, the function also learns the `mean` and the standard
            `deviation` of each coordinate of the cohort's honest updates, and the numbers of
            `clients` in the cohort and of `attackers` among them.

    Example:
        >>> import optax
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> idle = learning.Attack(0.1, 30, update=lambda _, own: optax.tree.zeros_like(own))
        >>> len(learning.fed_avg(model, batch, 0.01, attack=idle).attackers)
        3
    """

    fraction: float
    population: int
    batch: Callable[[Inputs, Batch], Batch] | None = None
    update: Callable[..., Tree] | None = None

    def __post_init__(self) -> None:
        checks.number("The fraction of attackers", self.fraction, "[0, 1]")
        checks.integer("population", self.population)
        if not (callable(self.batch) or callable(self.update)):
            raise TypeError("An attack needs a function as batch= or update=, or it does nothing.")
        if self.fraction and not round(self.fraction * self.population):
            raise checks.Unsuitable(
                f"{self.fraction} of {self.population} clients is no attacker. Raise the fraction, "
                "or give 0."
            )


class Honest(NamedTuple):
    """What an informed attacker learns of the cohort: `Attack.update` gets it as `honest`."""

    mean: Tree
    deviation: Tree
    clients: jax.Array
    attackers: jax.Array


def choose_attackers(attack: Attack, seed: int) -> np.ndarray:
    """Says for each client whether it attacks. A larger fraction only adds to the attackers."""
    ranks = np.random.default_rng([seed, Stream.ATTACKERS]).permutation(attack.population)
    return ranks < round(attack.fraction * attack.population)


def is_informed(attack: Attack | None) -> bool:
    """Whether the attackers see the honest clients' updates."""
    if attack is None or attack.update is None:
        return False
    return "honest" in inspect.signature(attack.update).parameters


def attacked(inner: ClientPhases, attack: Attack) -> ClientPhases:
    """Wraps the clients' side of a round, so that the chosen clients carry out `attack`.

    All clients run one program. Each computes what an attacker would do, and only an attacker
    keeps it.
    """

    def prepare(participant: Participant, memory: Memory, broadcast: Broadcast) -> Context:
        context = inner.prepare(participant, memory, broadcast)
        attacking = broadcast.settings.extras[ATTACKING]
        is_attacker = attacking.at[context.inputs.position].get(mode="fill", fill_value=False)
        return context.noting(is_attacker=is_attacker)

    def step(context: Context, work: Work, batch: Batch) -> Work:
        if attack.batch:
            key = jax.random.fold_in(step_key(context, work), _POISON_KEY)
            poisoned = attack.batch(context.inputs._replace(key=key), batch)
            batch = trees.select(context.notes["is_attacker"], poisoned, batch)
        return inner.step(context, work, batch)

    def inform(contexts: Placed, work: Placed) -> Placed:
        contexts = inner.inform(contexts, work)
        if not is_informed(attack):
            return contexts
        moments = federated_sum(placed.apply(functools.partial(_moments, inner), contexts, work))
        honest = placed.apply(_from_moments, moments)
        return placed.apply(lambda context, honest: context.noting(honest=honest), contexts, honest)

    def report(context: Context, work: Work) -> Draft:
        draft = inner.report(context, work)
        is_attacker = context.notes["is_attacker"]
        update = draft.report.update
        if attack.update:
            keywords = {"honest": context.notes["honest"]} if is_informed(attack) else {}
            forged = attack.update(context.inputs, update, **keywords)
            update = trees.select(is_attacker, forged, update)
        return draft._replace(
            report=draft.report._replace(update=update),
            flags=draft.flags | {"attackers": is_attacker},
        )

    return inner._replace(
        prepare=prepare,
        step=step,
        inform=inform,
        report=report,
        extra_settings=inner.extra_settings | {ATTACKING: np.zeros(attack.population, bool)},
    )


class _Moments(NamedTuple):
    """Sums over the cohort, or one client's part of them."""

    total: Tree  # Of the honest updates.
    squares: Tree
    counts: jax.Array  # The numbers of clients that count, and of attackers among them.


def _moments(phases: ClientPhases, context: Context, work: Work) -> _Moments:
    update, weight = contribution(phases, context, work)
    is_attacker = context.notes["is_attacker"]
    is_counted = weight != 0
    honest_update = trees.keep(~is_attacker, trees.widen(update))
    return _Moments(
        total=honest_update,
        squares=jax.tree.map(jnp.square, honest_update),
        counts=jnp.stack([is_counted, is_counted & is_attacker]).astype(jnp.int32),
    )


def _from_moments(moments: _Moments) -> Honest:
    def deviation(mean: jax.Array, mean_square: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.maximum(mean_square - mean * mean, 0))

    clients, attackers = moments.counts
    honest_clients = jnp.maximum(clients - attackers, 1)
    mean, mean_square = trees.scale(1 / honest_clients, (moments.total, moments.squares))
    return Honest(mean, jax.tree.map(deviation, mean, mean_square), clients, attackers)


@recorded
def flip_labels(fraction: float, *, population: int, classes: int) -> Attack:
    """Attackers train as others do, but on the label `classes - 1 - y` in place of `y`.

    Args:
        fraction: The fraction of all clients that attack.
        population: The number of all clients.
        classes: The number of classes. A label that is none of them, such as -100, stays.

    Returns:
        The attack, for an algorithm's `attack=`.
    """
    checks.integer("classes", classes, 2)

    def flip(inputs: Inputs, batch: Batch) -> Batch:
        y = batch["y"]
        return batch | {"y": jnp.where((y >= 0) & (y < classes), classes - 1 - y, y)}

    return Attack(fraction, population, batch=flip)


@recorded
def scale_updates(fraction: float, factor: float = -1.0, *, population: int) -> Attack:
    """Attackers train as others do, and send a multiple of their update.

    Args:
        fraction: The fraction of all clients that attack.
        factor: -1 flips the update, and -10 flips it and outweighs ten honest clients.
        population: The number of all clients.

    Returns:
        The attack, for an algorithm's `attack=`.
    """
    checks.number("factor", factor, "(-inf, inf)")
    return Attack(fraction, population, update=lambda inputs, own: trees.scale(factor, own))


@recorded
def little_is_enough(fraction: float, z: float | None = None, *, population: int) -> Attack:
    """Attackers all send one update, which lies within the spread of the honest ones.

    For each coordinate, over the cohort's honest clients:

        update = mean - z * deviation

    Baruch et al., "A Little Is Enough: Circumventing Defenses for Distributed Learning" (2019).

    Args:
        fraction: The fraction of all clients that attack.
        z: By default the paper's. With `m` attackers among a cohort's `n`, they need `s = n // 2 +
            1 - m` others for a majority, and `z` is the normal quantile of `(n - m - s) / (n - m)`.
            That is near 0 where attackers are few. Here `s` is at least 1, and `z` at least 0.
        population: The number of all clients.

    Returns:
        The attack, for an algorithm's `attack=`.
    """
    if z is not None:
        checks.number("z", z, "(-inf, inf)")

    def shift(inputs: Inputs, update: Tree, honest: Honest) -> Tree:
        needed = jnp.maximum(honest.clients // 2 + 1 - honest.attackers, 1)
        level = 1 - needed / jnp.maximum(honest.clients - honest.attackers, 1)
        distance = ndtri(jnp.maximum(level, 0.5)) if z is None else z
        return trees.add(honest.mean, honest.deviation, -distance)

    return Attack(fraction, population, update=shift)
