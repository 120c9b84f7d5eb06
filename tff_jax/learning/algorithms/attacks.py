"""Clients that work against the run, for the robust aggregators to resist."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from tff_jax._support import checks, trees
from tff_jax._support.aliases import Batch, Tree
from tff_jax._support.origins import recorded
from tff_jax.learning.algorithms.parts import Inputs


@dataclasses.dataclass(frozen=True)
class Attack:
    """What some clients do in place of honest work. Give it to an algorithm as `attack=`.

    The algorithm's seed chooses the attackers once, and its `attackers` lists them. The functions
    are in JAX.

    Attributes:
        fraction: Of all the clients, from 0 to 1. Their number is rounded.
        population: The number of all clients, not of a cohort.
        batch: From an attacker's `Inputs` and a batch, the one that it trains on.
        update: From its `Inputs` and the update that it made, the one that the aggregator gets. If
            it has a parameter `honest`, it also learns the `mean` and the standard `deviation` of
            each coordinate of the cohort's honest updates, and the numbers of `clients` in the
            cohort and of `attackers` among them.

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
    mean: Tree
    deviation: Tree
    clients: jax.Array
    attackers: jax.Array


def chosen(attack: Attack, seed: int) -> np.ndarray:
    """For each client, whether it attacks. A larger fraction only adds to them."""
    ranks = np.random.default_rng([seed, 9]).permutation(attack.population)
    return ranks < round(attack.fraction * attack.population)


def is_informed(attack: Attack | None) -> bool:
    update = attack.update if attack else None
    return update is not None and "honest" in inspect.signature(update).parameters


def tampered(attack: Attack, inputs: Inputs, update: Tree, honest: Honest) -> Tree:
    told = {"honest": honest} if is_informed(attack) else {}
    return attack.update(inputs, update, **told) if attack.update else update


def moments(update: Tree, weight: jax.Array, is_attacker: jax.Array) -> Tree:
    """A client's part of the sums that `from_moments` takes."""
    counts = jnp.stack([weight != 0, (weight != 0) & is_attacker]).astype(jnp.int32)
    update = trees.keep(~is_attacker, trees.widen(update))
    return update, jax.tree.map(jnp.square, update), counts


def from_moments(sums: Tree) -> Honest:
    total, squares, (clients, attackers) = sums
    mean, second = trees.scale(1 / jnp.maximum(clients - attackers, 1), (total, squares))
    deviation = jax.tree.map(lambda m, s: jnp.sqrt(jnp.maximum(s - m * m, 0)), mean, second)
    return Honest(mean, deviation, clients, attackers)


@recorded
def flip_labels(fraction: float, *, population: int, classes: int) -> Attack:
    """Attackers train as others do, but on the label `classes - 1 - y` in place of `y`.

    Args:
        fraction: Of all the clients.
        population: Their number.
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
        fraction: Of all the clients.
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
        fraction: Of all the clients.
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
        share = 1 - needed / jnp.maximum(honest.clients - honest.attackers, 1)
        distance = ndtri(jnp.maximum(share, 0.5)) if z is None else z
        return trees.add(honest.mean, honest.deviation, -distance)

    return Attack(fraction, population, update=shift)
