"""Keeps a warm start from being tested on examples that the earlier run trained on."""

from pathlib import Path

import numpy as np

from tff_jax.data._dataset import digest, rows_of
from tff_jax.data.tasks.findings import Holdout
from tff_jax.data.tasks.stored import split_file, task_file
from tff_jax.data.tasks.task import Task, details_of, origins_of
from tff_jax.learning.runs.folder import checkpointer


def check(folder: Path, task: Task, name: str | None = None) -> None:
    """Refuses a task that draws another test set from the data of the run in `folder`.

    Args:
        folder: The earlier run's.
        task: The new task. One whose source has a test set of its own always passes.
        name: That of its source. Data is known by it too, since rows may have been added.
    """
    new = details_of(task).report.holdout
    if new is None or not len(task.test):
        return
    old = task_file.holdout_of(folder)
    was_held_out = _was_held_out(folder, task)
    if was_held_out:
        return
    if was_held_out is not None:
        raise _refusal(folder, old, new)

    # The stored rows don't apply, so digests and seeds have to tell.
    settings = checkpointer.settings_of(folder)
    has_same_content = old is not None and old.source is not None and old.source == new.source
    has_same_name = name is not None and name == settings.get("data")
    if not (has_same_content or has_same_name):
        return
    if settings.get("test_digest") == digest(task.test):
        return
    # Each site draws its own test set, whatever the other sites are.
    if old == new and new.fraction and (has_same_content or task.test.is_at_sites):
        return
    raise _refusal(folder, old, new, name=None if has_same_content else name)


def _was_held_out(folder: Path, task: Task) -> bool | None:
    """Whether each row of a task's test set was in the run's own test set.

    It returns `None` if the run stored no split, or if the task is not of the very same source.
    """
    origins = origins_of(task)
    stored = split_file.read(folder)
    if origins is None or stored is None or rows_of(task.test).table not in origins.tables:
        return None
    tested = origins.locate(task.test)
    if origins.parts[tested.part].fingerprint != stored.parts[0]:
        return None
    is_held_out = np.zeros(stored.parts[0].rows, bool)
    for name in "test", "run/test":
        if name in stored.sets and stored.sets[name].part == 0:
            is_held_out[stored.sets[name].rows] = True
    return bool(is_held_out[tested.rows].all())


def _refusal(
    folder: Path, old: Holdout | None, new: Holdout, name: str | None = None
) -> ValueError:
    """Returns the error. It has a `name` if that is all that the data was known by."""
    advice = "Test on separate data, with --test-data or test_source="
    if old and (old.seed, old.fraction) != (new.seed, new.fraction):
        advice += f"; or give that run's test fraction, {old.fraction}, and its seed, {old.seed}"
    if name is None:
        advice += ". From Python, data.load gives that run's own split with like="
    else:
        advice += f". If this data shares no examples with that run's, don't call it {name}"
    return ValueError(
        f"The run in {folder} held out other examples, so it may have trained on this test set. "
        f"{advice}."
    )
