"""Keeps a warm start from being tested on examples that the earlier run trained on."""

from pathlib import Path

from tff_jax.data import Task
from tff_jax.data._dataset import digest
from tff_jax.data._remote import Remote
from tff_jax.data.tasks.findings import Holdout
from tff_jax.data.tasks.loading import details_of
from tff_jax.learning.runs.folder import archive, task_file


def of_run(folder: Path) -> Holdout | None:
    """Reads how a run drew its test set. Before version 3, only the command stored that."""
    settings = archive.settings_of(folder)
    has_task = (folder / task_file.NAME).exists()
    stored = task_file.read(folder, settings).holdout if has_task else None
    if stored is None and "test_fraction" in settings:
        return Holdout(settings["seed"], settings["test_fraction"])
    return stored


def check(folder: Path, task: Task, name: str | None = None) -> None:
    """Refuses a task that draws another test set from the data of the run in `folder`.

    The data is known by its content, and also by its `name`, since rows may have been added.
    """
    new = details_of(task).report.holdout
    if new is None or not len(task.test):
        return
    old = of_run(folder)
    settings = archive.settings_of(folder)
    has_same_content = old is not None and old.source is not None and old.source == new.source
    has_same_name = name is not None and name == settings.get("data")
    if not (has_same_content or has_same_name):
        return
    if settings.get("test_digest") == digest(task.test):
        return
    # Each site draws its own, whatever the other sites are.
    if old == new and new.fraction and (has_same_content or isinstance(task.test, Remote)):
        return
    advice = "Test on separate data, with --test-data or test_source="
    if old and (old.seed, old.fraction) != (new.seed, new.fraction):
        advice += f"; or give that run's test fraction, {old.fraction}, and its seed, {old.seed}"
    if not has_same_content:
        advice += f". If this data shares no examples with that run's, don't call it {name}"
    raise ValueError(
        f"The run in {folder} held out other examples, so it may have trained on this test set. "
        f"{advice}."
    )
