"""Models, federated learning algorithms, evaluation, and a training loop."""

from tff_jax.learning._algorithms import (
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
from tff_jax.learning._builder import Algorithm, build
from tff_jax.learning._evaluation import evaluate
from tff_jax.learning._frameworks import from_equinox, from_flax, from_jax, from_torch
from tff_jax.learning._loop import train
from tff_jax.learning._model import Model
from tff_jax.learning._parts import Client, Report, Server, optimizer_client, optimizer_server
from tff_jax.learning._program import DataSource, ReleaseManager, StateManager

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
