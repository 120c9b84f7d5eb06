"""Makes a client's size count once, where it decides both its weight and its chance to be drawn.

The weighted mean over a cohort should estimate the one over all clients. So a size is divided by
the client's chance to be in a cohort, as in Hájek's estimator. A small cohort then counts its
clients about equally, and a cohort of everyone counts them by size.
"""

import dataclasses

import numpy as np

from tff_jax._support import origins
from tff_jax.data._samplers import Sampler, WeightedSampler, shares_of
from tff_jax.learning.algorithms.algorithm import Algorithm, traced_round_of
from tff_jax.learning.algorithms.calling import Next

_BISECTIONS = 50


def counting_once(algorithm: Algorithm, sampler: Sampler, sizes: np.ndarray) -> Algorithm:
    """Gives the algorithm to train with. It is the same one unless `sampler` draws by size."""
    design = traced_round_of(algorithm)
    if not (isinstance(sampler, WeightedSampler) and isinstance(algorithm.next, Next) and design):
        return algorithm
    shares = shares_of(sampler)
    if not _follow(shares, sizes):
        return algorithm
    chances = _inclusion_chances(shares, sampler.clients_per_round)
    # This scale gives a cohort the total weight that it has under uniform sampling.
    corrections = chances.mean() / np.where(chances > 0, chances, 1)
    round = design.corrected_round(len(sizes))
    next = algorithm.next.corrected(round, corrections.astype(np.float32))
    return origins.inherited(dataclasses.replace(algorithm, next=next), algorithm)


def _follow(shares: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the shares are those of the sizes, or nearly, as with sizes from before a split.

    Other weights say something else, such as which clients to favour, and keep their effect.
    """
    if shares.shape != sizes.shape or not sizes.any():
        return False
    by_size = sizes / sizes.sum()
    distance = np.abs(shares - by_size).sum()
    distance_of_uniform = np.abs(1 / len(sizes) - by_size).sum()
    return bool(distance < distance_of_uniform / 4)


def _inclusion_chances(shares: np.ndarray, count: int) -> np.ndarray:
    """Each client's chance to be among `count` that are drawn in turn, without replacement.

    Those are the first to ring, if each has an exponential clock at the rate of its share. This is
    Rosén's approximation: the chance to have rung by the time when `count` have on average.
    """
    is_possible = shares > 0
    if count == is_possible.sum():
        return is_possible.astype(float)
    early = float(count)
    late = 50 / shares[is_possible].min()
    for _ in range(_BISECTIONS):
        time = np.sqrt(early * late)
        chances = -np.expm1(-shares * time)
        if chances.sum() < count:
            early = time
        else:
            late = time
    return chances
