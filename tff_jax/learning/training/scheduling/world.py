"""The clients' devices: how fast each is, how often it is online, and how much it does."""

import dataclasses
import hashlib
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tff_jax._support import checks
from tff_jax.data import _dataset
from tff_jax.data._dataset import FederatedData
from tff_jax.data._streams import Stream

PerClient = Any  # A number, an array, a dict by id, or the text of a distribution.

_FORMS = "a number, uniform:LOW,HIGH, lognormal:MEDIAN,SIGMA or choice:A,B,..."
_MOST_EPOCHS = 2**20
# Each property of a client, with the two random streams from which it is drawn.
_STREAMS = {
    "speed": (Stream.SPEED, Stream.SPEED_SECOND),
    "bandwidth": (Stream.BANDWIDTH, Stream.BANDWIDTH_SECOND),
    "availability": (Stream.AVAILABILITY, Stream.AVAILABILITY_SECOND),
    "epochs": (Stream.EPOCHS, Stream.EPOCHS_SECOND),
}


@dataclasses.dataclass(frozen=True)
class World:
    """What a run's clients are like, for `train(world=)`.

    Each of the first four is a number, an array in the order of `data.ids`, a dict by id, or one of
    "uniform:LOW,HIGH", "lognormal:MEDIAN,SIGMA" and "choice:A,B,...". Those are drawn once for each
    client, from its id and the run's seed.

    With a speed or a bandwidth a run logs its simulated `time`. A client takes `examples / speed +
    bytes / bandwidth` seconds, and a round as long as its slowest client.

    Attributes:
        speed: The examples that a client trains on in a second.
        bandwidth: The bytes that it sends or gets in a second.
        availability: The chance that it is online in a round.
        epochs: Its own number in a round, in place of `train`'s.
        deadline: The seconds after which the server gives a client up, and counts it as `late`.

    Example:
        >>> from tff_jax import data, learning
        >>> task = data.load("synthetic")
        >>> model, batch = learning.builtin_model("linear", task), task.train.batch_type(10)
        >>> algorithm = learning.fed_avg(model, batch, 0.01)
        >>> world = learning.World(speed="lognormal:100,1", deadline=2)
        >>> rows = learning.train(algorithm, task.train, 3, world=world, progress=False).metrics
        >>> rows[-1]["time"]
        6.0
    """

    speed: PerClient = None
    bandwidth: PerClient = None
    availability: PerClient = None
    epochs: PerClient = None
    deadline: float | None = None

    def __post_init__(self) -> None:
        for name in _STREAMS:
            given = getattr(self, name)
            if isinstance(given, str):
                _parse(name, given)  # So that a mistake is reported where it was made.
        if self.deadline is not None:
            checks.number("deadline", self.deadline)
            if self.speed is None and self.bandwidth is None:
                raise checks.Unsuitable("A deadline needs a speed or a bandwidth, to tell time by.")


class Devices(NamedTuple):
    """A `World`, with a value for each client of a dataset."""

    speed: np.ndarray | None = None
    bandwidth: np.ndarray | None = None
    availability: np.ndarray | None = None
    epochs: np.ndarray | None = None
    deadline: float | None = None

    @property
    def are_simulated(self) -> bool:
        """Whether any of the fields is set."""
        return any(field is not None for field in self)

    @property
    def keep_time(self) -> bool:
        """Whether the run has a simulated clock."""
        return self.speed is not None or self.bandwidth is not None

    def described(self) -> dict[str, Any] | None:
        """Returns a summary for `config.json`, or `None` if nothing is simulated."""
        if not self.are_simulated:
            return None
        return {
            name: _summary(value) if np.ndim(value) else value
            for name, value in self._asdict().items()
            if value is not None
        }


def _summary(values: np.ndarray) -> str:
    # The digest is of float32, since another machine may round a draw's last bits differently.
    digest = hashlib.sha256(values.astype(np.float32).tobytes()).hexdigest()[:16]
    return f"{values.min():.6g} to {values.max():.6g}, {digest}"


def devices(world: World | None, data: FederatedData, seed: int) -> Devices:
    """Draws or looks up each client's values, and checks them."""
    if world is None:
        return Devices()
    if not isinstance(world, World):
        raise TypeError(f"world= takes a learning.World, got a {type(world).__name__}.")
    fields = {}
    for name in _STREAMS:
        given = getattr(world, name)
        if given is not None:
            values = _values(name, given, data, seed)
            _check_range(name, values, data)
            fields[name] = values.astype(int) if name == "epochs" else values
    deadline = None if world.deadline is None else float(world.deadline)
    return Devices(**fields, deadline=deadline)


def _values(name: str, given: PerClient, data: FederatedData, seed: int) -> np.ndarray:
    """Returns a float for each client, from any of the forms that `World` takes."""
    if isinstance(given, str):
        first, second = (_dataset.chances(data, seed, stream) for stream in _STREAMS[name])
        return _draw(_parse(name, given), first, second, is_whole=name == "epochs")
    if isinstance(given, numbers.Real):
        return np.full(len(data), float(given))
    if hasattr(given, "keys"):  # This also takes a pandas Series, which is no mapping.
        by_id: Mapping[Any, float] = dict(given)
        missing = [client for client in data.ids if client not in by_id]
        if missing:
            raise ValueError(f"The world has no {name} for the client {missing[0]!r}.")
        given = [by_id[client] for client in data.ids]
    if np.shape(given) != (len(data),):
        raise ValueError(
            f"The world's {name} has the shape {list(np.shape(given))}. Give one number, or one "
            f"for each of the {len(data)} clients."
        )
    return np.array(given, float)


def _check_range(name: str, values: np.ndarray, data: FederatedData) -> None:
    if name == "availability":
        wanted = "from 0 to 1"
        is_valid = (values >= 0) & (values <= 1)
    elif name == "epochs":
        wanted = f"whole, and from 1 to {_MOST_EPOCHS}"
        is_valid = (values >= 1) & (values <= _MOST_EPOCHS) & (values == values.round())
    else:
        wanted = "above 0"
        is_valid = values > 0
    if not is_valid.all():
        client = int(np.argmin(is_valid))
        raise checks.Unsuitable(
            f"A client's {name} must be {wanted}, and that of {data.ids[client]!r} is "
            f"{values[client]:g}."
        )


class _Distribution(NamedTuple):
    kind: str  # "uniform", "lognormal", "choice", or "" for a single number.
    parameters: list[float]


def _parse(name: str, text: str) -> _Distribution:
    kind, _, listed = text.lower().rpartition(":")
    kind = kind.strip()
    try:
        parameters = [float(part) for part in listed.split(",")]
    except ValueError:
        parameters = []
    counts = {"": 1, "uniform": 2, "lognormal": 2, "choice": max(len(parameters), 1)}
    if counts.get(kind) != len(parameters) or not np.isfinite(parameters).all():
        raise checks.Unsuitable(f"The clients' {name} must be {_FORMS}; got {text!r}.")
    return _Distribution(kind, parameters)


def _draw(
    distribution: _Distribution, first: np.ndarray, second: np.ndarray, *, is_whole: bool
) -> np.ndarray:
    """Makes each client's value from its `first` and `second` uniform numbers."""
    kind, parameters = distribution
    if kind == "uniform":
        low, high = sorted(parameters)
        if is_whole:
            return low + np.floor(first * (high - low + 1))
        return low + first * (high - low)
    if kind == "lognormal":
        median, sigma = parameters
        normal = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)  # Box and Muller.
        values = median * np.exp(np.clip(sigma * normal, -100, 100))
        if is_whole:  # A positive value is never rounded down to 0.
            return np.maximum(values.round(), np.sign(values))
        return values
    return np.array(parameters)[(first * len(parameters)).astype(int)]
