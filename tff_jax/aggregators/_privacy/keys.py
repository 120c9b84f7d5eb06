"""The key of a private aggregator's noise: a secret from the operating system, or a seed's."""

import jax
import jax.numpy as jnp
import numpy as np

from tff_jax._language.intrinsics import federated_zip
from tff_jax._language.placed import apply
from tff_jax._support import checks
from tff_jax._support.aliases import Placed
from tff_jax_executor import api


def secret_like(key: Placed) -> Placed:
    """Returns a raw key of the same shape, all of whose bits are secret.

    The executor knows this step by the name of its argument, and replaces its zeros with new bits
    in each call. So a saved computation holds no secret.
    """

    def draw(marked: dict[str, jax.Array]) -> jax.Array:
        return jnp.zeros_like(marked[api.noise.SECRET])

    return apply(draw, federated_zip({api.noise.SECRET: key}))


def checked_seed(noise_seed: int) -> np.uint32:
    """Returns the user's noise seed as a computation takes it, or refuses it."""
    return np.uint32(checks.integer("noise_seed", noise_seed, 0, 2**32 - 1))


def seeded(key: Placed, noise_seed: Placed | np.uint32) -> Placed:
    """Returns another raw key for each noise seed. The seed 0 gives `key` itself."""

    def mix(key: jax.Array, noise_seed: jax.Array) -> jax.Array:
        return key.at[-1].set(key[-1] ^ noise_seed)

    return apply(mix, key, noise_seed)
