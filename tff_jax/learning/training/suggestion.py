"""Local training that converges on a table, with no search for a learning rate."""

import dataclasses
import math

import jax
import numpy as np
import optax

from tff_jax._support import checks
from tff_jax._support.aliases import Optimizer
from tff_jax.data._dataset import FederatedData, is_as_at_sites, rows_of
from tff_jax.data._remote import Remote
from tff_jax.data.tasks.at_sites import questions
from tff_jax.learning.algorithms import measured
from tff_jax.learning.models.model import Model, network_of

# By the model, and whether it is a regression: the most that the rate may be, times the inputs'
# curvature, and times the steps in a round. The second keeps clients from drifting apart and a
# network from learning noise. `benchmarks/tables.py` shows what they give.
_BOUNDS = {
    ("linear", True): (0.9, 1.0),
    ("linear", False): (4.0, 4.0),
    ("mlp", True): (0.5, 0.1),
    ("mlp", False): (2.0, 0.3),
}
_FEWEST_STEPS = 5  # In a round.
_LONGEST_GRADIENT = 5.0
_HALVED_AFTER = 30  # Rounds.
_SAMPLE_VALUES = 1 << 21
_MEASURED = (
    "the learning rate that suggest_optimizer measured on the data. Give the algorithm a rate of "
    "your own, as client_optimizer=0.1"
)


@dataclasses.dataclass(frozen=True)
class Suggested:
    rate: float

    def __call__(self, round: jax.Array) -> optax.GradientTransformation:
        measured.report(_MEASURED)
        sgd = optax.sgd(self.rate / (1 + (round / _HALVED_AFTER) ** 2))
        return optax.chain(optax.clip_by_global_norm(_LONGEST_GRADIENT), sgd)


def suggest_optimizer(model: Model, data: FederatedData, batch_size: int) -> tuple[Optimizer, int]:
    """What `tff-jax train` uses on a table when it isn't given a learning rate.

    Correlated columns make the loss steep in one direction, and a fixed rate then overshoots. So
    the rate is bounded by the largest eigenvalue of the inputs' second moments. It falls as
    `1 / (1 + (round / 30)²)`, and each gradient is clipped to the norm 5, so that no outlier can
    throw the model far. Small clients take several epochs, to make about five steps.

    It looks at all clients' data, so a private run refuses its optimizer.

    Args:
        model: "linear" or "mlp", from `builtin_model`, with its own loss.
        data: The clients that it will be trained on.
        batch_size: That of the algorithm.

    Returns:
        The clients' optimizer, for an algorithm, and the epochs, for `train`.

    Example:
        >>> from tff_jax import data, learning
        >>> costs = {"x": [1.5, 2.5, 3.5, 5.5], "y": [150.5, 250.5, 350.5, 550.5]}
        >>> task = data.load(costs, test_fraction=0)
        >>> model = learning.builtin_model("linear", task)
        >>> optimizer, epochs = learning.suggest_optimizer(model, task.train, 4)
        >>> algorithm = learning.fed_avg(model, task.train.batch_type(4), optimizer)
        >>> result = learning.train(algorithm, task.train, 20, epochs=epochs, progress=False)
        >>> round(result.weights["output"]["bias"].item())
        326
    """
    if not is_possible(model):
        raise ValueError("There are suggestions only for the built-in linear and mlp.")
    return for_work(model, data, checks.integer("batch_size", batch_size), None, None)


def for_work(
    model: Model, data: FederatedData, batch_size: int, epochs: int | None, steps: int | None
) -> tuple[Suggested, int]:
    """The epochs or the steps may have been chosen already."""
    network = network_of(model)
    if isinstance(data, Remote) or is_as_at_sites(data):
        batches, curvature = questions.steepness(data, batch_size)
    else:
        batches = np.average(np.ceil(data.sizes / batch_size), weights=data.sizes)
        curvature = _curvature(data)
    epochs = epochs or math.ceil(_FEWEST_STEPS / batches)
    stable, far = _BOUNDS[str(network.builtin), network.objective.is_regression]
    rate = min(stable / curvature, far / (steps or batches * epochs))
    return Suggested(float(f"{rate:.2g}")), epochs


def is_possible(model: Model) -> bool:
    return (network_of(model).builtin, True) in _BOUNDS


def _curvature(data: FederatedData) -> float:
    """Of an even sample, with a constant input for the bias."""
    count, width = int(data.sizes.sum()), math.prod(data.features["x"][1])
    step = max(count // min(max(_SAMPLE_VALUES // width, 256), 4096), 1)
    x = rows_of(data).at(slice(None, None, step)).read("x")["x"].reshape(-1, width)
    x = np.column_stack([x, np.ones(len(x))])
    return float(np.linalg.eigvalsh(x.T @ x if width < len(x) else x @ x.T)[-1]) / len(x)
