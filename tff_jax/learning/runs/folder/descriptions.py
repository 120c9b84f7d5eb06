"""Describes an algorithm, an aggregator and weights in JSON, in ways that outlast an upgrade.

Another machine may round numbers differently. So those under "relative" are to be compared by their
ratio, and those under "absolute" by their difference.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable
from typing import Any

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
_ELSEWHERE = ["model", "batch", "aggregator", "seed", "centroids", "drawn_from", "attack", "rates"]


def of_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    origin = origins.of(algorithm) or origins.Origin("custom", {})
    params, rates = network_of(algorithm.model).shared.params, algorithm.rates
    leaves, structure = jax.tree.flatten(params)
    form, described = (structure, tuple(leaf.ndim for leaf in leaves)), {}
    for name, value in origin.arguments.items():
        is_optimizer = name.endswith(("optimizer", "learning_rate"))
        if is_optimizer and (callable(value) or hasattr(value, "init")):
            described[name] = _of_optimizer(value, form, rates)
        elif name not in _ELSEWHERE:
            described[name] = _of_value(
                rates.get(value, value) if isinstance(value, str) else value
            )
    return {"name": origin.name, **described, "rates": dict(rates)}


def of_attack(attack: Attack) -> dict[str, Any]:
    return _of_call(*origins.of(attack) or ("custom", {"fraction": attack.fraction}))


def of_aggregator(aggregator: Aggregator) -> dict[str, Any]:
    return _of_call(*origins.of(aggregator) or ("custom", {"privacy": aggregator.privacy}))


def _of_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, **{key: _of_value(value) for key, value in arguments.items()}}


def _of_value(value: Any) -> Any:
    if isinstance(value, Aggregator):
        return of_aggregator(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, numbers.Real | str | None) or getattr(value, "shape", None) == ():
        return np.asarray(value).tolist()
    return "custom"


def _of_optimizer(optimizer: Optimizer, form: Hashable, rates: Rates) -> Any:
    """An optimizer has no settings to read, so it is told by how far it moves the weights."""
    try:
        probe = _probe if isinstance(optimizer, Hashable) and rates else _probe.__wrapped__
        moved = np.nan_to_num(np.asarray(probe(optimizer, form)(dict(rates)))[_STEPS])
    except Exception:  # It needs more than that, such as a loss for a line search.
        return "custom"
    return {"relative": [float(f"{x:.6g}") for x in moved]}


@functools.lru_cache(maxsize=8)
def _probe(optimizer: Optimizer, form: Any) -> Callable[[Rates], jax.Array]:
    """The weights are 2 at each step, and the gradient 1 / (step + 1). A step is also a round."""
    structure, ranks = form
    weights = structure.unflatten(np.full([1] * rank, 2, np.float32) for rank in ranks)

    def steps(rates: Rates) -> jax.Array:
        def step(state: optax.OptState, number: jax.Array) -> tuple[optax.OptState, jax.Array]:
            gradient = optax.tree.full_like(weights, 1 / (number + 1))
            chosen = parts.transformation(optimizer, number, rates)
            updates, state = chosen.update(gradient, state, weights)
            return state, -jnp.stack([x.sum() for x in jax.tree.leaves(updates)]).mean()

        first = parts.transformation(optimizer, jnp.int32(0), rates).init(trees.as_arrays(weights))
        return jax.lax.scan(step, first, jnp.arange(_STEPS[-1] + 1, dtype=jnp.int32))[1]

    return jax.jit(steps)


def of_weights(tree: Tree) -> dict[str, list[float]]:
    """Sizes and random projections, in which each array counts alike, however large."""
    total, rng = np.zeros(3), np.random.default_rng(0)
    for array in map(trees.to_array, jax.tree.leaves(tree)):
        sums = np.zeros(3)
        for piece in np.array_split(array.ravel(), array.size // 2**20 + 1):
            x = np.nan_to_num(piece.real.astype(float), posinf=0, neginf=0)
            sums += [x @ x, *(rng.random((2, len(x)), np.float32) - 0.5) @ x]
        norm = np.sqrt(sums[0]) + 1e-3
        total += [np.log(norm), *sums[1:] / norm]
    return {"absolute": [round(x, 7) for x in total.tolist()]}
