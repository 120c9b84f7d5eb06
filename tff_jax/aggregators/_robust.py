"""Rules that a minority of bad clients can't move far.

They see every value at once, in a buffer with room for `capacity` clients. Each client of nonzero
weight counts once, since a bad one could claim any weight, and one that isn't finite is left out.
"""

from collections.abc import Callable

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from tff_jax._language.intrinsics import (
    federated_aggregate,
    federated_broadcast,
    federated_secure_sum,
    federated_sum,
    federated_value,
    federated_zip,
)
from tff_jax._language.placed import apply, zeros
from tff_jax._language.tracing.decorators import jax_computation
from tff_jax._support import checks, trees
from tff_jax._support.aliases import Placed, Tree
from tff_jax._support.origins import recorded
from tff_jax.aggregators._base import Aggregated, Aggregator, Contributions, restore_floats

# The clients' flattened values as the first rows of a buffer of zeros, and how many they are.
_Stack = tuple[jax.Array, jax.Array]
Rule = Callable[[jax.Array, jax.Array], jax.Array]  # Makes one row of a stack's two parts.


@recorded
def median(*, capacity: int) -> Aggregator:
    """The median of each coordinate over the clients, which fewer than half can't move far.

    Each client counts once, whatever its weight, and one that isn't finite is left out.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates" (2018).

    Args:
        capacity: The largest cohort, for which the server keeps room. A larger one is an error.

    Returns:
        The aggregator.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.median(capacity=10)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 2, 1000]))
        2.0
    """
    return _stacking(_median, capacity)


@recorded
def trimmed_mean(fraction: float, *, capacity: int) -> Aggregator:
    """The mean of each coordinate, without its `floor(fraction * n)` largest and smallest.

    Each client counts once, whatever its weight, and one that isn't finite is left out.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates" (2018).

    Args:
        fraction: The part of the `n` clients that is dropped at each end; below 0.5.
        capacity: The largest cohort, for which the server keeps room. A larger one is an error.

    Returns:
        The aggregator.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.trimmed_mean(0.25, capacity=10)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([-50, 2, 4, 1000]))
        3.0
    """
    checks.number("fraction", fraction, "[0, 0.5)")
    # A table for each size of cohort, since in float32 the product could round to another integer.
    sizes = np.arange(checks.integer("capacity", capacity) + 1)
    dropped = np.floor(fraction * sizes + 1e-9).astype(np.int32)

    def rule(rows: jax.Array, count: jax.Array) -> jax.Array:
        return _trimmed(rows, count, jnp.asarray(dropped)[count])

    return _stacking(rule, capacity)


@recorded
def krum(byzantine: int, *, capacity: int, select: int = 1) -> Aggregator:
    """The value that lies nearest to the others.

    A value's score is the sum of its squared distances to its `n - byzantine - 2` closest
    neighbours, and the least wins. The guarantee needs `n > 2 * byzantine + 2`; in a smaller round,
    at least one neighbour counts.

    Each client counts once, whatever its weight, and one that isn't finite is left out.

    Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent"
    (2017).

    Args:
        byzantine: The most clients of a cohort that may be bad.
        capacity: The largest cohort, for which the server keeps room. A larger one is an error.
        select: Above one it is Multi-Krum: the mean of that many best values.

    Returns:
        The aggregator.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.krum(1, capacity=10)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> print(combine([1, 2, 3, 7, 1000]))
        2.0
    """
    checks.integer("byzantine", byzantine, 0)
    checks.integer(f"With {byzantine} byzantine clients, capacity", capacity, 2 * byzantine + 3)
    checks.integer("select", select, 1, capacity)

    def rule(rows: jax.Array, count: jax.Array) -> jax.Array:
        ranks = jnp.arange(len(rows))
        squared_distances = lax.map(lambda row: jnp.square(rows - row).sum(axis=1), rows)
        # Each row's distances, from the nearest on. The first is zero, from itself.
        nearest = jnp.sort(jnp.where(ranks < count, squared_distances, jnp.inf), axis=1)
        neighbours = jnp.minimum(jnp.maximum(count - byzantine - 2, 1), count - 1)
        scores = jnp.where(ranks <= neighbours, nearest, 0).sum(axis=1)
        # Ties go to the smaller value, so that the order of the clients does not matter.
        best = jnp.lexsort((jnp.square(rows).sum(axis=1), scores, ranks >= count))
        return _mean_of(rows[best[:select]], ranks[:select] < count)

    return _stacking(rule, capacity)


@recorded
def geometric_median(*, capacity: int, iterations: int = 50, smoothing: float = 1e-6) -> Aggregator:
    """The point with the least total distance to the values, by Weiszfeld's algorithm, smoothed.

    It starts from the median of each coordinate, and repeats:

        w_i = 1 / max(smoothing, norm(value_i - point))
        point = sum(w_i * value_i) / sum(w_i)

    The nearest value's distance is minimized exactly instead, since its weight would hold the point
    fast.

    Each client counts once, whatever its weight, and one that isn't finite is left out.

    Pillutla et al., "Robust Aggregation for Federated Learning" (2022).

    Args:
        capacity: The largest cohort, for which the server keeps room. A larger one is an error.
        iterations: How often that step is repeated.
        smoothing: The least distance, which keeps the weights finite.

    Returns:
        The aggregator.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.geometric_median(capacity=10)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> round(float(combine([1, 2, 1000])), 2)
        2.0
    """
    checks.integer("iterations", iterations)
    checks.number("smoothing", smoothing)

    def rule(rows: jax.Array, count: jax.Array) -> jax.Array:
        def step(_: int, point: jax.Array) -> jax.Array:
            is_client = jnp.arange(len(rows)) < count
            distances = jnp.where(is_client, jnp.linalg.norm(rows - point, axis=1), jnp.inf)
            nearest = rows[distances.argmin()]
            is_at_nearest = is_client & (jnp.linalg.norm(rows - nearest, axis=1) <= smoothing)

            # The other values pull the point away from the nearest, with Weiszfeld's weights.
            weights = jnp.where(is_at_nearest, 0, 1 / jnp.maximum(distances, smoothing))
            offsets = jnp.where(weights[:, None] > 0, rows - nearest, 0)
            pull = jnp.matmul(weights, offsets, precision="highest")
            # Each value at the nearest holds it back with a force of one. This fraction remains.
            remaining = 1 - is_at_nearest.sum() / jnp.linalg.norm(pull)
            moved = nearest + jnp.where(remaining > 0, remaining * pull / weights.sum(), 0)
            return jnp.where(jnp.isfinite(distances.min()), moved, point)

        return lax.fori_loop(0, iterations, step, _median(rows, count))

    return _stacking(rule, capacity)


def _median(rows: jax.Array, count: jax.Array) -> jax.Array:
    return _trimmed(rows, count, (count - 1) // 2)


def _trimmed(rows: jax.Array, count: jax.Array, trim: jax.Array) -> jax.Array:
    """Returns each column's mean, without its `trim` largest and its `trim` smallest numbers."""
    ranks = jnp.arange(len(rows))
    ordered = jnp.sort(jnp.where((ranks < count)[:, None], rows, jnp.inf), axis=0, stable=False)
    return _mean_of(ordered, (ranks >= trim) & (ranks < count - trim))


def _mean_of(rows: jax.Array, chosen: jax.Array) -> jax.Array:
    """Returns the mean of the chosen rows. It divides first, so that the sum can't overflow."""
    return jnp.where(chosen[:, None], rows / chosen.sum(), 0).sum(axis=0)


def _stacking(rule: Rule, capacity: int) -> Aggregator:
    """Makes the aggregator that stacks the clients' values, and applies `rule` to the stack."""
    checks.integer("capacity", capacity)

    def flatten(value: Tree, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Gives the client's row and 1, or zeros and 0 if it is left out."""
        takes_part = (weight != 0) & trees.is_finite(value)
        row, _ = ravel_pytree(trees.keep(takes_part, trees.widen(value)))
        return row, takes_part.astype(jnp.int32)

    def append(stack: _Stack, client: tuple[jax.Array, jax.Array]) -> _Stack:
        rows, count = stack
        row, takes_part = client
        return rows.at[count].set(row, mode="drop"), count + takes_part

    def merge(first: _Stack, second: _Stack) -> _Stack:
        rows, count = first
        other_rows, other_count = second
        return rows + jnp.roll(other_rows, count, axis=0), count + other_count

    def next(state: Placed, clients: Contributions) -> Aggregated:
        def report(stack: _Stack) -> Tree:
            rows, count = stack
            _, unravel = ravel_pytree(trees.widen(zeros(clients.values.type_signature)))
            row = trees.keep(count > 0, rule(rows, count))
            return restore_floats(unravel(row), clients)

        flat = apply(flatten, clients.values, clients.weights)
        row_type = flat.type_signature.member[0]

        def empty_stack(zero: jax.Array) -> _Stack:
            # The zero is an argument in order to declare the dtype, which may have 64 bits.
            return jnp.full((capacity, *row_type.shape), zero), jnp.int32(0)

        empty = jax_computation(empty_stack, row_type.dtype)(np.zeros((), row_type.dtype))
        value = federated_aggregate(
            flat, empty, jax_computation(append), jax_computation(merge), jax_computation(report)
        )
        _require_at_most(capacity)
        return Aggregated(value, state, {}, clients.memories)

    return Aggregator(next, capacity=capacity, averages=True)


def _require_at_most(capacity: int) -> None:
    """Makes a call with a larger cohort fail.

    The range check of a secure sum is the language's only way to fail at run time. Its error names
    the field that is out of range, so the field's name is the message.
    """
    size = federated_broadcast(federated_sum(federated_value(np.int32(1), fl.CLIENTS)))
    name = f"the cohort's size (at most {capacity}, the aggregator's capacity; raise that)"
    federated_secure_sum(federated_zip({name: size}), np.int32(capacity))
