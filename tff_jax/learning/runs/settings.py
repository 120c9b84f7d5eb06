"""The arguments of `train` as one record, with the checks that need nothing else."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_jax._support import checks
from tff_jax.data import Task
from tff_jax.data._dataset import Examples, FederatedData
from tff_jax.data._samplers import Sampler
from tff_jax.learning.training.scheduling.world import World


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What a run was asked to do. `train` documents each field."""

    # The rounds.
    rounds: int
    clients_per_round: int | None
    sampler: Sampler | None
    epochs: int | None
    steps: int | None
    shuffle: bool
    seed: int
    world: World | None

    # Evaluation.
    test: FederatedData | Examples
    validation: FederatedData | Examples
    eval_every: int
    monitor: str | None
    keep_best: bool
    patience: int | None

    # Privacy.
    delta: float | None
    accountant: str | None
    noise_seed: int | None
    public_encoding: bool

    # The folder, and what it gets.
    folder: Path | None
    config: Mapping[str, Any] | None
    checkpoint_every: int | None
    tensorboard: bool
    task: Task | None
    save_computations: bool
    per_client: bool

    def __post_init__(self) -> None:
        if self.sampler is not None and self.clients_per_round is not None:
            raise ValueError("Give clients_per_round or a sampler, not both.")
        for_the_folder = [
            self.config,
            self.checkpoint_every,
            self.tensorboard,
            self.task,
            self.save_computations,
            self.per_client,
        ]
        if self.folder is None and any(for_the_folder):
            raise ValueError("Checkpoints, logs, config and other files need a folder: pass out=.")
        if self.per_client and self.test is None:
            raise ValueError("per_client gives the clients' results on a test set. Pass test=.")
        checks.integer("rounds", self.rounds)
        checks.integer("eval_every", self.eval_every)
        if self.checkpoint_every is not None:
            checks.integer("checkpoint_every", self.checkpoint_every)
