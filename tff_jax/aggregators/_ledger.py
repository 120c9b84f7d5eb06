"""The former place of `_privacy.ledger`."""

from tff_jax.aggregators._privacy.ledger import Ledger

__all__ = ["Ledger"]
