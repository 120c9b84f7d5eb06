"""A model that remembers the run that its first weights came from, for a private run's account."""

from typing import Any

from tff_jax.learning.models.model import Model, Network


class WarmStart(Model):
    """`earlier` describes that run, as the training's `Earlier` does."""

    def __init__(self, network: Network, earlier: Any) -> None:
        super().__init__(network)
        self.earlier = earlier


def started_like(model: Model, network: Network) -> Model:
    """A model of `network`, whose first weights came from where those of `model` did."""
    if isinstance(model, WarmStart):
        return WarmStart(network, model.earlier)
    return Model(network)
