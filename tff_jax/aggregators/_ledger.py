"""The former place of `_privacy.ledger`."""

from typing import Any

from tff_jax.aggregators._privacy import ledger
from tff_jax.aggregators._privacy.ledger import Ledger

__all__ = ["Ledger", "Spending"]


def Spending(**entry: Any) -> ledger.Spending:
    return ledger.from_json([entry])[0]
