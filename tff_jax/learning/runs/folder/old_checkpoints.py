"""Reads what the checkpoints of earlier releases hold in another way than today's."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tff_jax._support.aliases import Row
from tff_jax.learning.algorithms.records import Memory
from tff_jax.learning.runs.folder import logs
from tff_jax.learning.runs.folder.config import Json
from tff_jax.learning.training.client_states import ClientStates
from tff_jax.learning.training.experiment import Progress
from tff_jax.learning.training.privacy.accountant import PrivacyAccountant


def restore_rows(
    folder: Path,
    arrays: Mapping[str, Any],
    stored: Json,
    progress: Progress,
    accountant: PrivacyAccountant | None,
) -> bool:
    """Gives `progress` the rows and the ledger of a checkpoint that doesn't name its run.

    Returns whether the checkpoint is of the run whose configuration is `stored`.
    """
    if stored["began_in"] != 1 or "metrics" not in arrays:
        return False
    progress.rows = [json.loads(line) for line in arrays["metrics"].tobytes().splitlines()]
    if not _agree(progress.rows, logs.readable_rows(folder / logs.NAME)):
        return False
    if accountant:
        is_noise_known = stored["settings"].get("noise_multiplier") is not None
        progress.ledger = accountant.inferred(progress.rows, is_noise_known)
    return True


def upgrade_client_states(states: ClientStates, stored: Json, configuration: Json) -> None:
    """Zeroes top-k's errors, which up to version 2 FedNova's clients kept divided by their work."""
    is_fed_nova = configuration["algorithm"].get("name") == "fed_nova"
    has_top_k = '"top_k"' in json.dumps(configuration["aggregator"])
    if not (is_fed_nova and has_top_k and stored["version"] <= 2):
        return
    for client, state in states.items():
        if isinstance(state, Memory):  # For a real site there is only a token.
            zeros = jax.tree.map(np.zeros_like, state.aggregator)
            states.update({client: state._replace(aggregator=zeros)})


def _agree(stored: Sequence[Row], logged: Sequence[Row]) -> bool:
    """Version 1 has only its losses to tell its run by. A spreadsheet may have rounded them."""
    return all(
        math.isclose(old[name], new[name], rel_tol=1e-2, abs_tol=1e-2)
        for old, new in zip(stored, logged)
        for name in ("train_loss", "test_loss")
        if old["round"] == new["round"] and all(logs.is_number(row.get(name)) for row in (old, new))
    )
