"""Describes an algorithm, an aggregator and weights in JSON, in ways that outlast an upgrade.

Another machine may round numbers differently. So those under "relative" are to be compared by their
ratio, and those under "absolute" by their difference.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tff_jax._support import origins, trees
from tff_jax._support.aliases import Optimizer, Rates, Tree
from tff_jax.aggregators import Aggregator
from tff_jax.learning.algorithms import parts
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.attacks import Attack
from tff_jax.learning.models.model import network_of

_STEPS = [0, 1, 2, 9, 99, 999]  # At which an optimizer is described.
# An algorithm's arguments that other parts of `config.json` cover.
_DESCRIBED_ELSEWHERE = [
    "model", "batch", "aggregator", "seed", "centroids", "drawn_from", "attack", "rates",
]  # fmt: skip


class _Form(NamedTuple):
    """A model's parameters without their sizes, which is all that a probe needs of them."""

    structure: Any  # Of the pytree.
    ranks: tuple[int, ...]


def of_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    """Describes an algorithm by the function that made it, and by that function's arguments."""
    origin = origins.of(algorithm) or origins.Origin("custom", {})
    rates = algorithm.rates
    leaves, structure = jax.tree.flatten(network_of(algorithm.model).shared.params)
    form = _Form(structure, tuple(leaf.ndim for leaf in leaves))
    described = {}
    for name, value in origin.arguments.items():
        if name in _DESCRIBED_ELSEWHERE:
            continue
        is_optimizer = name.endswith(("optimizer", "learning_rate"))
        if is_optimizer and (callable(value) or hasattr(value, "init")):
            described[name] = _of_optimizer(value, form, rates)
        elif isinstance(value, str) and value in rates:  # The name of a rate stands for its value.
            described[name] = _of_value(rates[value])
        else:
            described[name] = _of_value(value)
    return {"name": origin.name, **described, "rates": dict(rates)}


def of_attack(attack: Attack) -> dict[str, Any]:
    """Describes an attack by the call that made it, or else by its fraction of attackers."""
    return _of_call(origins.of(attack) or origins.Origin("custom", {"fraction": attack.fraction}))


def of_aggregator(aggregator: Aggregator) -> dict[str, Any]:
    """Describes an aggregator by the call that made it, or else by its privacy."""
    arguments: dict[str, Any] = {"privacy": aggregator.privacy}
    if aggregator.privacy:
        arguments["mechanism"] = aggregator.privacy.name
    return _of_call(origins.of(aggregator) or origins.Origin("custom", arguments))


def _of_call(origin: origins.Origin) -> dict[str, Any]:
    arguments = {name: _of_value(value) for name, value in origin.arguments.items()}
    return {"name": origin.name, **arguments}


def _of_value(value: Any) -> Any:
    if isinstance(value, Aggregator):
        return of_aggregator(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, numbers.Real | str | None) or getattr(value, "shape", None) == ():
        return np.asarray(value).tolist()
    return "custom"


def _of_optimizer(optimizer: Optimizer, form: _Form, rates: Rates) -> Any:
    """An optimizer has no settings to read, so it is described by how far it moves the weights."""
    # Only one with named rates is likely to come again, as in a sweep.
    is_worth_keeping = isinstance(optimizer, Hashable) and rates
    make_probe = _cached_probe if is_worth_keeping else _probe
    try:
        moves = np.asarray(make_probe(optimizer, form)(dict(rates)))
    except Exception:  # It needs more than a gradient, such as a loss for a line search.
        return "custom"
    return {"relative": [float(f"{x:.6g}") for x in np.nan_to_num(moves[_STEPS])]}


def _probe(optimizer: Optimizer, form: _Form) -> Callable[[Rates], jax.Array]:
    """Returns a function from the rates to the optimizer's mean move at each step.

    The weights are 2 at each step, and the gradient is 1 / (step + 1). A step is also a round.
    """
    weights = form.structure.unflatten(np.full([1] * rank, 2, np.float32) for rank in form.ranks)

    def steps(rates: Rates) -> jax.Array:
        def step(state: optax.OptState, number: jax.Array) -> tuple[optax.OptState, jax.Array]:
            gradient = optax.tree.full_like(weights, 1 / (number + 1))
            chosen = parts.transformation(optimizer, number, rates)
            updates, state = chosen.update(gradient, state, weights)
            return state, -jnp.stack([x.sum() for x in jax.tree.leaves(updates)]).mean()

        first = parts.transformation(optimizer, jnp.int32(0), rates).init(trees.as_arrays(weights))
        _, moves = jax.lax.scan(step, first, jnp.arange(_STEPS[-1] + 1, dtype=jnp.int32))
        return moves

    return jax.jit(steps)


_cached_probe = functools.lru_cache(maxsize=8)(_probe)


def of_weights(tree: Tree) -> dict[str, list[float]]:
    """Describes weights by three sums over their arrays, in which each array counts alike.

    The first is of the logarithms of their norms. The others are of two random projections, each
    divided by the array's norm.
    """
    total = np.zeros(3)
    rng = np.random.default_rng(0)
    for array in map(trees.to_array, jax.tree.leaves(tree)):
        sums = np.zeros(3)
        for piece in np.array_split(array.ravel(), array.size // 2**20 + 1):
            x = np.nan_to_num(piece.real.astype(float), posinf=0, neginf=0)
            directions = rng.random((2, len(x)), np.float32) - 0.5
            sums += [x @ x, *(directions @ x)]
        norm = np.sqrt(sums[0]) + 1e-3
        total += [np.log(norm), *(sums[1:] / norm)]
    return {"absolute": [round(x, 7) for x in total.tolist()]}
