"""What a run computes: each round is a function of the settings and the progress so far."""

import dataclasses
import hashlib
import json
import warnings
from concurrent import futures
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tff_jax import aggregators
from tff_jax.aggregators import _accounting
from tff_jax.data import _samplers
from tff_jax.data._dataset import FederatedData
from tff_jax.learning.algorithms.builder import Algorithm
from tff_jax.learning.runs import checkpoints
from tff_jax.learning.runs.checkpoints import Checkpoint
from tff_jax.learning.runs.logs import Row, flat_row
from tff_jax.learning.training.evaluation import evaluate
from tff_jax.learning.training.residence import Residence

_ALWAYS = ["round", "train_loss", "test_loss", "test_accuracy"]


@dataclasses.dataclass
class Progress:
    """All that a run needs to go on."""

    state: Any
    memories: dict[int, Any] = dataclasses.field(default_factory=dict)  # By position in the data.
    rows: list[Row] = dataclasses.field(default_factory=list)  # One for each finished round.

    def __post_init__(self) -> None:
        self._lines: list[bytes] = []  # The rows in JSON, so that each is encoded only once.

    def to_checkpoint(self) -> Checkpoint:
        arrays = checkpoints.to_arrays("state", self.state)
        arrays["clients"] = np.array(list(self.memories), np.int64)
        for number, leaves in enumerate(zip(*map(jax.tree.leaves, self.memories.values()))):
            arrays[f"memories/{number}"] = np.stack(list(map(checkpoints.to_array, leaves)))
        self._lines += [f"{json.dumps(row)}\n".encode() for row in self.rows[len(self._lines) :]]
        arrays["metrics"] = np.frombuffer(b"".join(self._lines), np.uint8)
        return Checkpoint(arrays, {"round": len(self.rows)})

    @classmethod
    def of(cls, checkpoint: Checkpoint, first_state: Any, first_memory: Any) -> "Progress":
        def restore(prefix: str, like: Any, index: Any) -> Any:
            leaves, structure = jax.tree.flatten(like)
            stored = (arrays[f"{prefix}/{number}"][index] for number in range(len(leaves)))
            return jax.tree.unflatten(structure, map(checkpoints.from_array, stored, leaves))

        arrays = checkpoint.arrays
        memories = {
            client: restore("memories", first_memory, (row, ...))
            for row, client in enumerate(arrays["clients"].tolist())
        }
        rows = list(map(json.loads, arrays["metrics"].tobytes().splitlines()))
        return cls(restore("state", first_state, ...), memories, rows)


@dataclasses.dataclass
class Experiment:
    algorithm: Algorithm
    data: FederatedData
    sampler: _samplers.Sampler
    epochs: int | None
    steps: int | None
    shuffle: bool
    seed: int
    test: FederatedData | None
    eval_every: int
    delta: float | None  # `None` if epsilon is not reported.

    def __post_init__(self) -> None:
        self._has_memory = bool(jax.tree.leaves(self.algorithm.memory))
        self._reader = futures.ThreadPoolExecutor(1, "tff-jax-data")
        self._ahead: futures.Future[None] | None = None
        self.residence = Residence(_samplers.usual_size(self.sampler))

    def first_state(self) -> Any:
        with self.residence.keeping:
            return self.algorithm.initialize()

    def check(self, rounds: int) -> None:
        """Refuses now what would otherwise fail in some later round."""
        population = getattr(self.sampler, "population", len(self.data))
        if population != len(self.data):
            raise ValueError(
                f"The sampler has {population} clients, and the data {len(self.data)}."
            )
        self._cohort(0, np.zeros(0, int))
        if privacy := self.algorithm.aggregator.privacy:
            _accounting.check_sampling(privacy, self.sampler, rounds)
            try:
                self._epsilon(rounds)
            except ModuleNotFoundError as error:
                warnings.warn(f"Epsilon won't be reported. {error}", stacklevel=3)
                self.delta = None

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def columns(self) -> list[str]:
        metrics = self.algorithm.next.type_signature.result[1].member.fields()
        tested = [f"test_{name}" for name in self.algorithm.metrics] * (self.test is not None)
        spent = ["epsilon"] * bool(self.delta)
        return list(dict.fromkeys([*_ALWAYS, *tested, *spent, *map(self._column, metrics)]))

    def _column(self, metric: str) -> str:
        return f"train_{metric}" if metric in self.algorithm.metrics else metric

    def _cohort(self, round: int, clients: np.ndarray) -> Any:
        seed = (self.seed, round) if self.shuffle else None
        size = self.algorithm.batch_size
        return self.data.cohort(clients, size, epochs=self.epochs, steps=self.steps, seed=seed)

    def _epsilon(self, rounds: int) -> float:
        assert self.delta
        return aggregators.epsilon(self.algorithm.aggregator, self.sampler, rounds, self.delta)

    def run_round(self, progress: Progress) -> tuple[Any, dict[int, Any], Row]:
        """The next state, the memories that changed, and the row of metrics."""
        round = len(progress.rows)
        clients = self.data._positions(self.sampler(round))
        if self.data._is_in_files() and (not self._ahead or self._ahead.done()):
            following = self.data._positions(self.sampler(round + 1))
            self._ahead = self._reader.submit(self.data._read_ahead, following)
        known = [progress.memories.get(c) for c in clients.tolist()] if self._has_memory else None
        cohort = self._cohort(round, clients)
        with self.residence.keeping:
            state, metrics, memories = self.algorithm.next(progress.state, cohort, known)
        metrics = dict(zip(metrics, jax.device_get(list(metrics.values()))))  # In one wait.
        changed = dict(zip(clients.tolist(), memories)) if self._has_memory else {}
        row = {"round": round + 1} | {self._column(n): x for n, x in flat_row(metrics).items()}
        if self.delta:
            row["epsilon"] = self._epsilon(round + 1)
        if (round + 1) % self.eval_every == 0:
            row |= self.evaluate(state, progress.memories, changed)
        return state, changed, row

    def evaluate(self, state: Any, *memories: dict[int, Any]) -> Row:
        if self.test is None:
            return {}
        model = self.algorithm.model
        # Local layers are their clients' secrets, which a private run's metrics may not depend on.
        is_personal = jax.tree.leaves(model._local) and not self.algorithm.aggregator.privacy
        own = (
            {self.data.ids[c]: m for part in memories for c, m in part.items()}
            if is_personal
            else {}
        )
        results = evaluate(model, state, self.test, memories=own)
        return {f"test_{name}": results[name] for name in self.algorithm.metrics}

    def settings(self, first_state: Any) -> dict[str, Any]:
        """What must stay the same for a run to be continued."""
        leaves = list(map(checkpoints.to_array, jax.tree.leaves(first_state)))
        weights = map(checkpoints.to_array, jax.tree.leaves(first_state.weights))
        return {
            "seed": self.seed,
            "batch_size": self.algorithm.batch_size,
            "epochs": self.epochs,
            "steps": self.steps,
            "shuffle": self.shuffle,
            "eval_every": self.eval_every,
            "compute_dtype": getattr(self.algorithm.model._compute_dtype, "name", None),
            "sampler": _describe(self.sampler),
            "data_digest": self.data._digest(),
            "test_digest": None if self.test is None else self.test._digest(),
            "state_digest": _digest(str([(x.dtype.name, x.shape) for x in leaves]).encode()),
            "algorithm_key": np.asarray(first_state.key).tolist(),
            "initial_weights_sum": {
                "about": sum(float(np.nan_to_num(x.real.sum(dtype=float))) for x in weights)
            },
        }

    def program(self) -> dict[str, Any]:
        proto = self.algorithm.next.to_proto().SerializeToString(deterministic=True)
        names = ["federated-language", "jax", "optax", "flax", "equinox", "torch"]
        found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
        versions = {name: each.version for name, each in found.items() if each}
        # An install from git can change with no new version number.
        sources = sorted(Path(__file__).parents[2].rglob("*.py"))
        versions["tff-jax"] = _digest(b"".join(path.read_bytes() for path in sources))
        return {"digest": _digest(proto), "versions": versions}


def default_sampler(algorithm: Algorithm, population: int, count: int | None, seed: int) -> Any:
    """Uniform; or, for a private algorithm, the kind that its accounting does best with."""
    privacy = algorithm.aggregator.privacy
    if privacy is None:
        return _samplers.UniformSampler(
            population, population if count is None else count, seed=seed
        )
    kind = _samplers.CyclicSampler if privacy.tree else _samplers.PoissonSampler
    return kind(population, round(privacy.clients_per_round) if count is None else count, seed=seed)


def _describe(sampler: Any) -> dict[str, Any]:
    """By its settings, or else by its first cohorts."""
    if isinstance(
        sampler, _samplers.UniformSampler | _samplers.PoissonSampler | _samplers.CyclicSampler
    ):
        return {"kind": type(sampler).__name__, **dataclasses.asdict(sampler)}
    cohorts = [np.asarray(sampler(round)).tolist() for round in range(3)]
    return {"first_cohorts": _digest(str(cohorts).encode())}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
