"""The statistics and the values of a regression's metrics. The conventions are scikit-learn's."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tff_jax._support import checks, trees
from tff_jax._support.aliases import Tree
from tff_jax.learning.models.objectives import losses

_PLACES = 256.0 ** np.arange(-16, 20)  # The values of a long number's digits.


def fits(outputs: Tree, labels: Tree) -> bool:
    if not isinstance(outputs, Array) or not isinstance(labels, Array):
        return False
    shapes = outputs.shape, labels.shape
    return shapes[0] in (shapes[1], (*shapes[1], 1)) or shapes[1] == (*shapes[0], 1)


def columns(name: str, outputs: Tree, labels: Tree, weights: Array) -> tuple[Array, Array, Array]:
    """The errors, the labels and the weights, with a column for each target of an example."""
    if not fits(outputs, labels):
        raise checks.Unsuitable(
            f"{name} needs a regression, whose outputs have the labels' shape. "
            + losses.shapes(outputs, labels)
        )
    outputs, labels, weights = (x.reshape(len(x), -1) for x in (outputs, labels, weights))
    errors = jnp.where(weights == 0, 0, trees.widen(outputs) - trees.widen(labels))
    return errors, jnp.where(weights == 0, 0, labels), weights


def mean(total: Array) -> Array:
    return total[0] / total[1]


def _squares(errors: Array, labels: Array, weights: Array) -> Array:
    return jnp.stack([weights * errors**2, weights]).sum(axis=1)


def _sizes(errors: Array, labels: Array, weights: Array) -> Array:
    return jnp.stack([weights * abs(errors), weights]).sum(axis=1)


def _moments(errors: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    """The labels' variance is a small difference of large sums, which float32 would lose. So those
    are taken in float64 and written as digits in base 256, which add up exactly as integers."""
    with jax.enable_x64(True):
        w, y = weights.astype(jnp.float64), labels.astype(jnp.float64)
        scaled = jnp.stack([w, w * y, w * y * y]).sum(axis=1)[..., None] / _PLACES
        digits = (jnp.round(scaled) - 256 * jnp.round(scaled / 256)).astype(jnp.int32)
    return _squares(errors, labels, weights)[0], digits


def _r2(total: tuple[Array, Array]) -> Array:
    """Where the labels are all equal, it is 1 for no error and else 0."""
    squares, digits = total
    with jax.enable_x64(True):
        weight, first, second = (digits.astype(jnp.float64) * _PLACES).sum(axis=-1)
        spread = second - first**2 / weight
        each = jnp.where(spread <= 1e-14 * second, 1 - jnp.sign(squares), 1 - squares / spread)
        return each.mean().astype(squares.dtype)


METRICS = {
    "rmse": (_squares, lambda total: jnp.sqrt(mean(total)).mean()),
    "mae": (_sizes, lambda total: mean(total).mean()),
    "r2": (_moments, _r2),
}
