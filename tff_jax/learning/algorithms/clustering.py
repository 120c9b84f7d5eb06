"""Federated k-means."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tff_jax._support import checks, trees
from tff_jax._support.aliases import Carry, Params, TypeSpec
from tff_jax._support.origins import recorded
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data._streams import Stream
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.algorithms.builder import build
from tff_jax.learning.algorithms.parts import Client, Inputs, Report, Server, Step, Totals
from tff_jax.learning.models.adapters.jax_adapter import from_jax
from tff_jax.learning.models.model import Model
from tff_jax.learning.models.objectives import weighting


@recorded
def k_means(
    centroids: ArrayLike,
    batch: TypeSpec,
    *,
    decay: float = 0.0,
    drawn_from: FederatedData | None = None,
    **options: Any,
) -> Algorithm:
    """Moves each centroid to the mean of the cohort's examples that are nearest to it.

    With `n` such examples, whose sum is `total`:

        seen = decay * seen + n
        centroid = centroid + (total - n * centroid) / seen

    The loss is the squared distance to the nearest centroid.

    Lloyd, "Least Squares Quantization in PCM" (1982); Sculley, "Web-Scale K-Means Clustering"
    (2010).

    Args:
        centroids: The first ones, each shaped like an example's `x`; or their number.
        batch: A batch or its type, such as `data.batch_type(batch_size)`. It needs no labels.
        decay: At 0 a round is a step of Lloyd's algorithm, and at 1 of mini-batch k-means.
        drawn_from: With a number, the data whose random examples are the first centroids. That
            reveals them, so a private aggregator is refused.
        **options: For `build`, such as `aggregator` and `seed`.

    Returns:
        The algorithm, for `train`. Its model's `weights` are the centroids.

    Example:
        >>> from tff_jax import data, learning
        >>> points = data.from_clients({"a": {"x": [[0.0], [9.0]]}, "b": {"x": [[2.0], [11.0]]}})
        >>> algorithm = learning.k_means([[3.0], [4.0]], points.batch_type(2))
        >>> learning.train(algorithm, points, 2, progress=False).weights.tolist()
        [[1.0], [10.0]]
    """
    checks.number("decay", decay, "[0, 1]")
    if drawn_from is not None or np.ndim(centroids) == 0:
        count = checks.integer("The number of centroids", centroids)
        centroids = _drawn(drawn_from, count, options)

    def start(inputs: Inputs) -> Carry:
        """The carry has, for each centroid, the sum and the count of its examples."""
        return jnp.zeros_like(inputs.params), jnp.zeros(len(inputs.params))

    def step(inputs: Inputs, carry: Carry, at: Step) -> tuple[Params, Carry]:
        centroids = at.params
        x = at.batch["x"]
        weights = weighting.of_examples(at.batch | {"y": None})
        nearest = _distances(centroids, x).argmin(axis=1)
        members = jax.nn.one_hot(nearest, len(centroids)) * weights[:, None]
        sums = jnp.tensordot(members.T, x, 1, precision="highest").reshape(centroids.shape)
        return centroids, trees.add(carry, (sums, members.sum(axis=0)))

    def finish(inputs: Inputs, carry: Carry, params: Params) -> Report:
        """The update is for one example, so that the weighted mean restores the totals."""
        _, counts = carry
        return Report(trees.scale(1 / counts.sum(), carry), inputs.weight)

    def apply(centroids: Params, seen: jax.Array, totals: Totals) -> tuple[Params, jax.Array]:
        sums, counts = trees.scale(totals.weight, totals.update)
        seen = decay * seen + counts
        # Transposed, the centroids' axis is the last, so that the counts broadcast along it.
        moved = centroids.T + (sums.T - counts * centroids.T) / seen
        return jnp.where(counts > 0, moved, centroids.T).T, seen

    server = Server(lambda centroids: jnp.zeros(len(centroids)), apply)
    return build(nearest_centroid(centroids), batch, Client(start, step, finish), server, **options)


def nearest_centroid(centroids: ArrayLike) -> Model:
    """A model whose outputs are the squared distances to the centroids. Its loss is the least."""

    def loss(distances: jax.Array, labels: object) -> jax.Array:
        return distances.min(axis=1)

    first = jnp.asarray(centroids, jnp.float32)
    return from_jax(_distances, first, loss=loss, metrics={"accuracy": None})


def _distances(centroids: jax.Array, x: jax.Array) -> jax.Array:
    """The squared distances, with a row for each example and a column for each centroid."""
    return jnp.square(x.reshape(len(x), 1, -1) - centroids.reshape(len(centroids), -1)).sum(2)


def _drawn(data: FederatedData | None, count: int, options: dict[str, Any]) -> np.ndarray:
    """Draws `count` of the clients' examples, to be the first centroids."""
    if data is None or getattr(options.get("aggregator"), "privacy", None):
        raise ValueError(
            "A number of centroids needs drawn_from=, and no private aggregator, since they are "
            "then clients' own examples. Otherwise give the centroids themselves."
        )
    if data.is_at_sites:
        raise checks.Unsuitable(
            "The first centroids would be people's own rows, which never leave a site. Give the "
            "centroids themselves."
        )
    if count > data.sizes.sum():
        raise checks.Unsuitable(f"{count} clusters are more than there are examples.")
    seed = checks.seed(options.get("seed", 0))
    rng = np.random.default_rng([seed, Stream.FIRST_CENTROIDS])
    chosen = rng.choice(data.sizes.sum(), count, replace=False)
    return rows_of(data).at(chosen).read("x")["x"]
