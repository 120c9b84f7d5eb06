"""Keeps a client's size from counting twice: in its weight, and in its chance to be drawn.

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
from tff_jax.learning.algorithms.clients import Broadcast, ClientPhases, Participant
from tff_jax.learning.algorithms.local_training import Context
from tff_jax.learning.algorithms.records import Memory
from tff_jax.learning.algorithms.round import Phases

_CORRECTIONS = "corrections"  # The entry of `Settings.extras` that has a factor for each client.
_BISECTIONS = 50


def counting_once(algorithm: Algorithm, sampler: Sampler, sizes: np.ndarray) -> Algorithm:
    """Gives the algorithm to train with. It is the same one unless `sampler` draws by size."""
    traced = traced_round_of(algorithm)
    if traced is None or not isinstance(algorithm.next, Next):
        return algorithm
    if not isinstance(sampler, WeightedSampler):
        return algorithm
    shares = shares_of(sampler)
    if not _follow(shares, sizes):
        return algorithm
    chances = _inclusion_chances(shares, sampler.clients_per_round)
    # This scale gives a cohort the total weight that it has under uniform sampling.
    corrections = chances.mean() / np.where(chances > 0, chances, 1)
    round = traced.corrected_round(len(sizes))
    next = algorithm.next.with_round(round, {_CORRECTIONS: corrections.astype(np.float32)})
    return origins.inherited(dataclasses.replace(algorithm, next=next), algorithm)


def corrected(phases: Phases, population: int) -> Phases:
    """Wraps a round, so that each client's `Inputs.weight` is multiplied by its correction."""

    def wrap(inner: ClientPhases) -> ClientPhases:
        def prepare(participant: Participant, memory: Memory, broadcast: Broadcast) -> Context:
            context = inner.prepare(participant, memory, broadcast)
            corrections = broadcast.settings.extras[_CORRECTIONS]
            return context._replace(weight_factor=corrections[context.inputs.position])

        example = {_CORRECTIONS: np.ones(population, np.float32)}
        return inner._replace(prepare=prepare, extra_settings=inner.extra_settings | example)

    survey = wrap(phases.survey) if phases.survey else None
    return phases._replace(clients=wrap(phases.clients), survey=survey)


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
    Rosén's approximation: the chance to have rung by the time when `count` have on average. That
    time has no closed form, so it is found by bisection, on a logarithmic scale.
    """
    is_possible = shares > 0
    if count == is_possible.sum():
        return is_possible.astype(float)
    early = float(count)
    late = 50 / shares[is_possible].min()  # By then even the slowest clock has all but surely rung.
    for _ in range(_BISECTIONS):
        time = np.sqrt(early * late)
        chances = -np.expm1(-shares * time)
        if chances.sum() < count:
            early = time
        else:
            late = time
    return chances
