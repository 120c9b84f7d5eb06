"""The Gaussian mechanism, which adds independent noise in each round."""

import dataclasses

import jax

from tff_jax._support import checks
from tff_jax._support.aliases import Tree
from tff_jax.aggregators._base import Aggregator
from tff_jax.aggregators._clipping import Bound
from tff_jax.aggregators._privacy.mechanism import DpEvent, Mechanism, dp_accounting
from tff_jax.aggregators._privacy.noisy_mean import noisy_mean, standard_normal
from tff_jax_executor import api


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gaussian(Mechanism):
    """The mechanism of `gaussian`."""

    count_noise: float | None = None

    name = "gaussian"
    mark = api.noise.INDEPENDENT
    refusal_at_sites = None

    def noise(self, key: jax.Array, round: jax.Array, like: Tree) -> Tree:
        return standard_normal(jax.random.fold_in(key, round), like)

    @classmethod
    def event(cls, noise_multiplier: float, rounds: int) -> DpEvent:
        return dp_accounting().GaussianDpEvent(noise_multiplier)

    def adaptive_noise(self) -> tuple[float, float]:
        """Follows theorem 1 of Andrew et al., by which the two together spend as one Gaussian."""
        total = self.noise_multiplier
        if total == 0:
            return 0.0, 0.0
        count_noise = self.count_noise
        if count_noise is None:
            count_noise = max(self.clients_per_round / 20, 2 * total)
        if checks.number("count_noise", count_noise) <= total / 2:
            raise ValueError(
                f"With count_noise={count_noise}, the count alone spends more privacy than the "
                f"noise multiplier {total} allows. Make it more than {total / 2}."
            )
        value_multiplier = total / (1 - (total / count_noise / 2) ** 2) ** 0.5
        return value_multiplier, count_noise


def gaussian(
    noise_multiplier: float,
    clip_norm: float | Bound,
    clients_per_round: float,
    *,
    count_noise: float | None = None,
) -> Aggregator:
    """A mean with differential privacy for each client, by the Gaussian mechanism.

    Every client of nonzero weight counts once, whatever its weight:

        noise = normal(0, noise_multiplier * clip_norm)
        (sum(clip(value, clip_norm)) + noise) / clients_per_round

    The noise's key is a secret, which each call of an `initialize` gets from the operating system.

    McMahan et al., "Learning Differentially Private Recurrent Language Models" (2018).
    Andrew et al., "Differentially Private Learning with Adaptive Clipping" (2021).

    Args:
        noise_multiplier: The standard deviation of the noise over `clip_norm`.
        clip_norm: A number, or a `quantile`. Estimating that spends part of the noise multiplier,
            so the values get more noise and the guarantee stays the same.
        clients_per_round: The expected size of a cohort.
        count_noise: The standard deviation on a quantile's count of unclipped clients. By default
            it is `clients_per_round / 20`, and at least twice the noise multiplier.

    Returns:
        The aggregator, with the metric `clipping_norm`. `epsilon` says what it spends.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.gaussian(1.0, clip_norm=2.0, clients_per_round=1000)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> round(float(combine([1, 50] * 500)), 1)
        1.5
    """
    mechanism = Gaussian(
        noise_multiplier=noise_multiplier,
        clients_per_round=clients_per_round,
        count_noise=count_noise,
    )
    return noisy_mean(mechanism, clip_norm)
