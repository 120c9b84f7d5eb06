"""The former place of `accountant`."""

from tff_jax.learning.training.privacy.accountant import PrivacyAccountant

__all__ = ["PrivacyAccountant"]
