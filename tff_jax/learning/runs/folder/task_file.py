"""Stores a run's task in its folder: the encoding in `task.json`, and the split beside it."""

from pathlib import Path

from tff_jax.data.tasks.stored import split_file, task_file
from tff_jax.data.tasks.task import RunSets, Task
from tff_jax.learning.algorithms.algorithm import Algorithm
from tff_jax.learning.models.model import network_of


def write(folder: Path, task: Task, algorithm: Algorithm, sets: RunSets) -> None:
    """Writes both files, as a run starts. `sets` are the datasets that the run was given."""
    network = network_of(algorithm.model)
    is_private = algorithm.aggregator.privacy is not None
    task_file.write(
        folder, task, model=network.builtin, is_personal=network.is_personal, is_private=is_private
    )
    split_file.write(folder, task, sets, is_private=is_private)
