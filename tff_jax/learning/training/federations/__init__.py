"""The clients of a run, which are either simulated in this process or real sites.

`protocol` says what the rest of the learning layer may ask of them. `simulation` and `sites` are
the two answers.
"""

from tff_jax.data._dataset import FederatedData
from tff_jax.data._remote import Remote
from tff_jax.learning.training.federations.protocol import Federation
from tff_jax.learning.training.federations.simulation import Simulation
from tff_jax.learning.training.federations.sites import Sites

__all__ = ["Federation", "federation_of"]


def federation_of(data: FederatedData) -> Federation:
    """Returns the federation whose clients hold `data`."""
    if isinstance(data, Remote):
        return Sites(data)
    return Simulation(data)
