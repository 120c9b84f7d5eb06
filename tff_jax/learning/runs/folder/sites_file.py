"""`sites.json`: a run's sites and what they said of their data, so that none is asked again.

To ask again with one of them missing would change the encoding, and show what that one had added.
"""

import json
import secrets
import warnings
from pathlib import Path

from tff_jax.aggregators._privacy.ledger import rounds_in
from tff_jax.data import Task
from tff_jax.data._remote import Json, Remote
from tff_jax.data.tasks.stored import sites_task
from tff_jax.data.tasks.stored.sites_task import NAME, VERSION
from tff_jax.learning.training.experiment import Experiment, Progress
from tff_jax_proto.files import write_atomically


def run_name(folder: Path | None) -> str:
    """Returns the name under which real sites keep the run's client states: stored, or new."""
    with sites_task.reading(folder) as content:
        return str(content["run"]) if content else secrets.token_hex(16)


def begin(folder: Path, experiment: Experiment, progress: Progress, task: Task | None) -> None:
    """Writes the file, and has the experiment note in it each round that gets privacy noise.

    A noised round may have been seen even if its checkpoint was never written. So any such rounds
    are added to the ledger in `progress`.
    """
    data = experiment.schedule.data
    accountant = experiment.accountant
    assert isinstance(data, Remote)
    with sites_task.reading(folder) as stored:
        noised = int(stored.get("noised", 0))
    content = stored or {"version": VERSION, "run": data.run}
    if task and "task" not in content:
        content["task"] = sites_task.described(task, is_private=bool(accountant))
    _write(folder, content)
    experiment.on_noise = lambda rounds: _write(folder, content | {"noised": rounds})

    lost = noised - rounds_in(progress.ledger)
    if accountant and lost > 0:
        warnings.warn(f"Epsilon also counts the rounds that were broken off: {lost}.", stacklevel=6)
        for _ in range(lost):
            progress.ledger = accountant.after_a_round(progress.ledger)


def _write(folder: Path, content: Json) -> None:
    write_atomically(folder / NAME, json.dumps(content, indent=2).encode())
