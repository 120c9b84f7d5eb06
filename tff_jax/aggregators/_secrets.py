"""The former place of `_privacy.keys`."""

from tff_jax.aggregators._privacy.keys import checked_seed, secret_like, seeded

__all__ = ["checked_seed", "secret_like", "seeded"]
