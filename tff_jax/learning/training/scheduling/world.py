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

PerClient = Any  # A number, an array, a dict by id, or the text of a distribution.

_FORMS = "a number, uniform:LOW,HIGH, lognormal:MEDIAN,SIGMA or choice:A,B,..."
_RANGES = {"speed": np.inf, "bandwidth": np.inf, "availability": 1, "epochs": 2**20}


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
        for name in _RANGES:
            if isinstance(getattr(self, name), str):
                _parsed(name, getattr(self, name))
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
    def keep_time(self) -> bool:
        return self.speed is not None or self.bandwidth is not None

    def described(self) -> dict[str, Any] | None:
        """For `config.json`. Another machine may round a draw differently."""

        def summary(x: np.ndarray) -> str:
            digest = hashlib.sha256(x.astype(np.float32).tobytes()).hexdigest()[:16]
            return f"{x.min():.6g} to {x.max():.6g}, {digest}"

        given = {name: x for name, x in self._asdict().items() if x is not None}
        return {name: summary(x) if np.ndim(x) else x for name, x in given.items()} or None


def devices(world: World | None, data: FederatedData, seed: int) -> Devices:
    if world is None:
        return Devices()
    if not isinstance(world, World):
        raise TypeError(f"world= takes a learning.World, got a {type(world).__name__}.")
    found = {}
    for stream, (name, most) in enumerate(_RANGES.items(), 5):
        if (given := getattr(world, name)) is None:
            continue
        values = _values(name, given, data, seed, 2 * stream)
        is_good = (values >= 0 if name == "availability" else values > 0) & (values <= most)
        is_good &= values == values.round() if name == "epochs" else True
        if not is_good.all():
            client = int(np.argmin(is_good))
            wanted = {"availability": "from 0 to 1", "epochs": f"whole, and from 1 to {most}"}
            raise checks.Unsuitable(
                f"A client's {name} must be {wanted.get(name, 'above 0')}, and that of "
                f"{data.ids[client]!r} is {values[client]:g}."
            )
        found[name] = values.astype(int) if name == "epochs" else values
    return Devices(**found, deadline=world.deadline and float(world.deadline))


def _values(name: str, given: PerClient, data: FederatedData, seed: int, stream: int) -> np.ndarray:
    if isinstance(given, str):
        first, second = (_dataset.chances(data, seed, each) for each in (stream, stream + 1))
        return _drawn(*_parsed(name, given), first, second, is_whole=name == "epochs")
    if isinstance(given, numbers.Real):
        return np.full(len(data), float(given))
    if hasattr(given, "keys"):  # Also a pandas Series, which is no mapping.
        known: Mapping[Any, float] = dict(given)
        for client in [client for client in data.ids if client not in known][:1]:
            raise ValueError(f"The world has no {name} for the client {client!r}.")
        given = [known[client] for client in data.ids]
    if np.shape(given) != (len(data),):
        raise ValueError(
            f"The world's {name} has the shape {list(np.shape(given))}. Give one number, or one "
            f"for each of the {len(data)} clients."
        )
    return np.array(given, float)


def _parsed(name: str, text: str) -> tuple[str, list[float]]:
    kind, _, rest = text.lower().rpartition(":")
    try:
        values = [float(part) for part in rest.split(",")]
    except ValueError:
        values = []
    counts = {"": 1, "uniform": 2, "lognormal": 2, "choice": max(len(values), 1)}
    if counts.get(kind.strip()) != len(values) or not np.isfinite(values).all():
        raise checks.Unsuitable(f"The clients' {name} must be {_FORMS}; got {text!r}.")
    return kind.strip(), values


def _drawn(
    kind: str, values: list[float], first: np.ndarray, second: np.ndarray, is_whole: bool
) -> np.ndarray:
    """From two uniform numbers for each client."""
    if kind == "uniform":
        low, high = sorted(values)
        return low + np.floor(first * (high - low + 1)) if is_whole else low + first * (high - low)
    if kind == "lognormal":
        normal = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
        drawn = values[0] * np.exp(np.clip(values[1] * normal, -100, 100))
        return np.maximum(drawn.round(), np.sign(drawn)) if is_whole else drawn
    return np.array(values)[(first * len(values)).astype(int)]
