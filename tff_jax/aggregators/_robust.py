"""Rules that a minority of bad clients can't move far.

They see every value at once, in a buffer with room for `capacity` clients. Each client of nonzero
weight counts once, since a bad one could claim any weight, and one that isn't finite is left out.
"""

from collections.abc import Callable
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from tff_jax._language.decorators import jax_computation
from tff_jax._language.intrinsics import (
    federated_aggregate,
    federated_broadcast,
    federated_secure_sum,
    federated_sum,
    federated_value,
    federated_zip,
)
from tff_jax._language.placed import apply
from tff_jax._support import checks, trees
from tff_jax._support.trees import Tree
from tff_jax.aggregators._base import Aggregated, Aggregator, Contributions, restore_floats, zeros

Rule = Callable[[jax.Array, jax.Array], jax.Array]  # From the rows and how many count, one row.


def median(*, capacity: int) -> Aggregator:
    """The median of each coordinate."""
    return _stacking(_median, capacity)


def trimmed_mean(fraction: float, *, capacity: int) -> Aggregator:
    """The mean of each coordinate, without its `floor(fraction * n)` largest and smallest."""
    checks.number("fraction", fraction, "[0, 0.5)")
    sizes = np.arange(checks.integer("capacity", capacity) + 1)
    trimmed = np.floor(fraction * sizes + 1e-9).astype(np.int32)
    return _stacking(lambda rows, n: _trimmed(rows, n, jnp.asarray(trimmed)[n]), capacity)


def krum(byzantine: int, *, capacity: int, select: int = 1) -> Aggregator:
    """The value nearest its `n - byzantine - 2` closest neighbours (Blanchard et al., 2017).

    With `select` above one it is Multi-Krum: the mean of that many best values. The paper's
    guarantee needs `n > 2 * byzantine + 2`; in a smaller round, at least one neighbour counts.
    """
    checks.integer("byzantine", byzantine, 0)
    checks.integer(f"With {byzantine} byzantine clients, capacity", capacity, 2 * byzantine + 3)
    checks.integer("select", select, 1, capacity)

    def rule(rows: jax.Array, count: jax.Array) -> jax.Array:
        ranks = jnp.arange(len(rows))
        squares = lax.map(lambda row: jnp.square(rows - row).sum(axis=1), rows)
        nearest = jnp.sort(jnp.where(ranks < count, squares, jnp.inf), axis=1)  # Itself first.
        neighbours = jnp.minimum(jnp.maximum(count - byzantine - 2, 1), count - 1)
        scores = jnp.where(ranks <= neighbours, nearest, 0).sum(axis=1)
        # Ties go to the smaller value, so that the order of the clients does not matter.
        best = jnp.lexsort((jnp.square(rows).sum(axis=1), scores, ranks >= count))
        return _mean_of(rows[best[:select]], ranks[:select] < count)

    return _stacking(rule, capacity)


def geometric_median(*, capacity: int, iterations: int = 50, smoothing: float = 1e-6) -> Aggregator:
    """The point with the least total distance to the values, by the smoothed Weiszfeld algorithm
    (Pillutla et al., 2022). It starts from the median of each coordinate."""
    checks.integer("iterations", iterations)
    checks.number("smoothing", smoothing)

    def rule(rows: jax.Array, count: jax.Array) -> jax.Array:
        def step(_: Any, point: jax.Array) -> jax.Array:
            distances = jnp.maximum(jnp.linalg.norm(rows - point, axis=1), smoothing)
            weights = jnp.where(jnp.arange(len(rows)) < count, 1 / distances, 0)
            moved = jnp.matmul(weights / weights.sum(), rows, precision="highest")
            return jnp.where(weights.sum() > 0, moved, point)

        return lax.fori_loop(0, iterations, step, _median(rows, count))

    return _stacking(rule, capacity)


def _median(rows: jax.Array, count: jax.Array) -> jax.Array:
    return _trimmed(rows, count, (count - 1) // 2)


def _trimmed(rows: jax.Array, count: jax.Array, trim: jax.Array) -> jax.Array:
    ranks = jnp.arange(len(rows))
    ordered = jnp.sort(jnp.where((ranks < count)[:, None], rows, jnp.inf), axis=0, stable=False)
    return _mean_of(ordered, (ranks >= trim) & (ranks < count - trim))


def _mean_of(rows: jax.Array, chosen: jax.Array) -> jax.Array:
    return jnp.where(chosen[:, None], rows / chosen.sum(), 0).sum(axis=0)


def _stacking(rule: Rule, capacity: int) -> Aggregator:
    checks.integer("capacity", capacity)

    def flatten(value: Tree, weight: Any) -> Any:
        counts = (weight != 0) & trees.is_finite(value)
        return ravel_pytree(trees.keep(counts, trees.widen(value)))[0], counts.astype(jnp.int32)

    def append(stack: Any, client: Any) -> Any:
        (rows, count), (row, counts) = stack, client
        return rows.at[count].set(row, mode="drop"), count + counts

    def join(first: Any, second: Any) -> Any:  # Unused rows are zero.
        return first[0] + jnp.roll(second[0], first[1], axis=0), first[1] + second[1]

    def next(state: Any, clients: Contributions) -> Aggregated:
        def decide(stack: Any) -> Tree:
            like = trees.widen(zeros(clients.values.type_signature))
            row = trees.keep(stack[1] > 0, rule(*stack))
            return restore_floats(ravel_pytree(like)[1](row), clients)

        flat = apply(flatten, clients.values, clients.weights)
        row = flat.type_signature.member[0]
        # Its argument declares the dtype, which may have 64 bits.
        empty = jax_computation(
            lambda x: (jnp.full((capacity, *row.shape), x), jnp.int32(0)), row.dtype
        )
        steps = map(jax_computation, (append, join, decide))
        value = federated_aggregate(flat, empty(np.zeros((), row.dtype)), *steps)
        _require_at_most(capacity)
        return Aggregated(value, state, {}, clients.memories)

    return Aggregator(next, capacity=capacity)


def _require_at_most(capacity: int) -> None:
    """The range check of a secure sum is the language's only way to fail at run time."""
    size = federated_broadcast(federated_sum(federated_value(np.int32(1), fl.CLIENTS)))
    name = f"the cohort's size (at most {capacity}, the aggregator's capacity; raise that)"
    federated_secure_sum(federated_zip({name: size}), np.int32(capacity))
