"""A model that remembers the run that its first weights came from, for a private run's account."""

from typing import Any

from tff_jax.learning.models.model import Model, Network


class WarmStart(Model):
    """A model that starts from a stored run's weights. `earlier` describes that run."""

    def __init__(self, network: Network, earlier: Any) -> None:
        super().__init__(network)
        self.earlier = earlier


def started_like(model: Model, network: Network) -> Model:
    """Wraps `network` as a model, which is a warm start from the same run if `model` is one."""
    if isinstance(model, WarmStart):
        return WarmStart(network, model.earlier)
    return Model(network)
