"""Models, federated learning algorithms, evaluation, and a training loop."""

from tff_jax.learning.algorithms.builder import Algorithm, build
from tff_jax.learning.algorithms.named import (
    dp_fed_avg,
    fed_adagrad,
    fed_adam,
    fed_avg,
    fed_avgm,
    fed_nova,
    fed_prox,
    fed_sgd,
    fed_yogi,
    k_means,
    mime,
    mime_lite,
    scaffold,
)
from tff_jax.learning.algorithms.parts import (
    Client,
    Report,
    Server,
    optimizer_client,
    optimizer_server,
)
from tff_jax.learning.models.frameworks import from_equinox, from_flax, from_jax, from_torch
from tff_jax.learning.models.model import Model
from tff_jax.learning.runs.managers import DataSource, ReleaseManager, StateManager
from tff_jax.learning.training.evaluation import evaluate
from tff_jax.learning.training.loop import train

__all__ = [
    "Algorithm",
    "Client",
    "DataSource",
    "Model",
    "ReleaseManager",
    "Report",
    "Server",
    "StateManager",
    "build",
    "dp_fed_avg",
    "evaluate",
    "fed_adagrad",
    "fed_adam",
    "fed_avg",
    "fed_avgm",
    "fed_nova",
    "fed_prox",
    "fed_sgd",
    "fed_yogi",
    "from_equinox",
    "from_flax",
    "from_jax",
    "from_torch",
    "k_means",
    "mime",
    "mime_lite",
    "optimizer_client",
    "optimizer_server",
    "scaffold",
    "train",
]
