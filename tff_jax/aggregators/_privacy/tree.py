"""Tree aggregation, the mechanism of DP-FTRL, whose noise partly cancels over the rounds."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from tff_jax._support import checks, trees
from tff_jax._support.aliases import Tree
from tff_jax.aggregators._base import Aggregator
from tff_jax.aggregators._clipping import Bound
from tff_jax.aggregators._privacy.mechanism import DpEvent, Mechanism, dp_accounting
from tff_jax.aggregators._privacy.noisy_mean import noisy_mean, standard_normal
from tff_jax.data._samplers import CyclicSampler, Sampler, SeededSampler
from tff_jax_executor import api

_NEVER = 2**31 - 1  # No run has so many rounds.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeAggregation(Mechanism):
    """The mechanism of `tree_aggregation`."""

    restart_every: int | None = None

    name = "tree_aggregation"
    samplers = (CyclicSampler,)
    refusal_at_sites = api.noise.TREE_REFUSAL

    def noise(self, key: jax.Array, round: jax.Array, like: Tree) -> Tree:
        """Adds the node that this round completes, and takes away the nodes that it covers."""
        tree_number, earlier_leaves = jnp.divmod(round, self.restart_every or _NEVER)

        def node(level: jax.Array, leaves: jax.Array) -> Tree:
            """Gives the noise of the last whole node on `level`, in a tree of so many leaves."""
            level_key = jax.random.fold_in(jax.random.fold_in(key, tree_number), level)
            return standard_normal(jax.random.fold_in(level_key, leaves >> level), like)

        def remove_covered(level: jax.Array, total: Tree) -> Tree:
            return trees.subtract(total, node(level, earlier_leaves))

        # Each set bit of the number of leaves is a node. Adding one clears the trailing ones, which
        # are the covered nodes, and sets the next bit, which is the new node.
        height = lax.population_count(earlier_leaves ^ (earlier_leaves + 1)) - 1
        return lax.fori_loop(jnp.int32(0), height, remove_covered, node(height, earlier_leaves + 1))

    @classmethod
    def event(cls, noise_multiplier: float, rounds: int) -> DpEvent:
        levels = rounds.bit_length()  # A client's value is in one node on each level.
        return dp_accounting().GaussianDpEvent(noise_multiplier / math.sqrt(levels))

    @classmethod
    def for_sampler(cls, sampler: SeededSampler, noise_multiplier: float) -> Self:
        assert isinstance(sampler, CyclicSampler)
        mechanism = super().for_sampler(sampler, noise_multiplier)
        return dataclasses.replace(mechanism, restart_every=sampler.period)

    @classmethod
    def check_sampler(cls, sampler: Sampler) -> None:
        if type(sampler) not in cls.samplers:
            raise ValueError(
                "Tree aggregation lets each client take part only once in a tree, which "
                f"{type(sampler).__name__} does not ensure. Use a CyclicSampler."
            )

    def check_run(self, sampler: Sampler, rounds: int) -> None:
        """Also refuses trees that are not the sampler's passes, unless the run has only one."""
        super().check_run(sampler, rounds)
        assert isinstance(sampler, CyclicSampler)
        period = sampler.period
        has_one_tree_and_pass = rounds <= min(period, self.restart_every or _NEVER)
        if self.restart_every != period and not has_one_tree_and_pass:
            raise ValueError(
                f"The sampler comes back to the same clients after {period} rounds, so the tree "
                f"must restart then: pass restart_every={period} to tree_aggregation."
            )

    def adaptive_noise(self) -> tuple[float, float]:
        raise ValueError("The noise of a tree's nodes must cancel, so clip_norm must be a number.")


def tree_aggregation(
    noise_multiplier: float,
    clip_norm: float | Bound,
    clients_per_round: float,
    *,
    restart_every: int | None = None,
) -> Aggregator:
    """As `gaussian`, with the correlated noise of DP-FTRL, which needs no random sampling.

    Rounds are the leaves of a binary tree, and each node has its own noise. The sum of the first t
    results has the noise of one node for each set bit of t, and not of t rounds. A client may take
    part only once in a tree, so use a `data.CyclicSampler`.

    Kairouz et al., "Practical and Private (Deep) Learning without Sampling or Shuffling" (2021).

    Args:
        noise_multiplier: The standard deviation of a node's noise over `clip_norm`.
        clip_norm: The largest L2 norm of a client's value. It must be a number.
        clients_per_round: The size of a cohort.
        restart_every: The rounds in a tree: the sampler's `period`. By default it never restarts.

    Returns:
        The aggregator, with the metric `clipping_norm`. `epsilon` says what it spends.

    Example:
        >>> import numpy as np, tff_jax as tff
        >>> aggregator = tff.aggregators.tree_aggregation(1.0, 2.0, clients_per_round=1000)
        >>> @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
        ... def combine(values):
        ...     return aggregator(aggregator.initialize(np.float32), values).value
        >>> round(float(combine([1, 50] * 500)), 1)
        1.5
    """
    if restart_every is not None:
        restart_every = checks.integer("restart_every", restart_every)
    mechanism = TreeAggregation(
        noise_multiplier=noise_multiplier,
        clients_per_round=clients_per_round,
        restart_every=restart_every,
    )
    return noisy_mean(mechanism, clip_norm)
