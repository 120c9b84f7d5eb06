"""The key of a private aggregator's noise, which comes from the operating system."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tff_jax._language.intrinsics import federated_zip
from tff_jax._language.placed import apply
from tff_jax._support import checks
from tff_jax._support.aliases import Placed
from tff_jax_executor import api


class Seeding(NamedTuple):
    """Whether the noise has a seed in place of a secret, and which, as a computation's argument."""

    is_seeded: ArrayLike
    noise_seed: ArrayLike


def seeding(noise_seed: int | None) -> Seeding:
    if noise_seed is None:
        return Seeding(np.False_, np.uint32(0))
    return Seeding(np.True_, np.uint32(checks.integer("noise_seed", noise_seed, 0, 2**32 - 1)))


def concealed(key: Placed, given: Placed) -> Placed:
    """The raw `key` with all its bits made secret, unless the `Seeding` that is `given` has a seed.

    The executor draws the bits in each call, so a saved computation holds no secret.
    """

    def draw(marked: dict[str, jax.Array]) -> jax.Array:
        return jnp.zeros_like(marked[api.noise.SECRET])

    def mix(key: jax.Array, secret: jax.Array, given: Seeding) -> jax.Array:
        seeded = jnp.zeros_like(key).at[-1].set(given.noise_seed)
        return key ^ jnp.where(given.is_seeded, seeded, secret)

    secret = apply(draw, federated_zip({api.noise.SECRET: key}))
    return apply(mix, key, secret, given)
