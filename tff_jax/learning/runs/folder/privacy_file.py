"""`privacy.json`: a private run's guarantee, for those who build on that run.

Until the run ends, it counts all the rounds that the run is to have.
"""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tff_jax.aggregators._privacy import ledger
from tff_jax.data.tasks.stored import migration
from tff_jax.learning.runs.folder import checkpointer
from tff_jax.learning.training.privacy.guarantee import (
    COLUMN,
    EXEMPTIONS,
    MADE_UP_CLIENT,
    SIMULATED_COLUMN,
    Guarantee,
)
from tff_jax_proto.files import write_atomically

NAME = "privacy.json"
VERSION = 1


def write(folder: Path, guarantee: Guarantee) -> None:
    """Writes the file in the folder of a run or a sweep."""
    content = {
        "version": VERSION,
        guarantee.column: guarantee.epsilon,
        "delta": guarantee.delta,
        "accountant": guarantee.accountant,
        "unit": guarantee.unit,
        "exemptions": guarantee.exemptions,
        "spent": [ledger.to_json(each) for each in guarantee.ledgers],
    }
    write_atomically(folder / NAME, (json.dumps(content, indent=2) + "\n").encode())


def read(folder: Path) -> Guarantee | None:
    """Returns the stored guarantee, or `None` if the folder has no private run."""
    path = folder / NAME
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["version"] <= VERSION:
            return _from_json(content)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(
            f"{path} is damaged. Give the run's command again to write it anew."
        ) from None
    raise ValueError(f"{path} is from a newer tff-jax. Upgrade it to use that run.")


def _from_json(content: dict[str, Any]) -> Guarantee:
    is_simulated = COLUMN not in content
    return Guarantee(
        epsilon=content[SIMULATED_COLUMN if is_simulated else COLUMN],
        delta=float(content["delta"]),
        accountant=content["accountant"],
        unit=content["unit"],
        is_simulated=is_simulated,
        exemptions=tuple(name for name in EXEMPTIONS if name in content["exemptions"]),
        ledgers=tuple(ledger.from_json(migration.spent(entries)) for entries in content["spent"]),
    )


def composed(folders: Sequence[Path]) -> Guarantee | None:
    """Returns what the runs in `folders` spent together, or `None` if none of them is private."""
    found = [read(folder) for folder in folders]
    private = [each for each in found if each]
    if not private:
        return None
    exempted = {name for each in private for name in each.exemptions}
    together = Guarantee(
        epsilon=None,
        delta=min(each.delta for each in private),
        accountant="pld" if all(each.accountant == "pld" for each in private) else "rdp",
        unit=_shared_unit(private, folders),
        is_simulated=any(each.is_simulated for each in private),
        exemptions=tuple(name for name in EXEMPTIONS if name in exempted),
        ledgers=tuple(spent for each in private for spent in each.ledgers),
    )
    if len(private) < len(found):  # A run without noise has released everything.
        return dataclasses.replace(together, epsilon=math.inf)
    if any(each.epsilon is None for each in private):
        return together
    epsilon = ledger.epsilon(together.ledgers, together.delta, together.accountant)
    return dataclasses.replace(together, epsilon=epsilon)


def _shared_unit(guarantees: Sequence[Guarantee], folders: Sequence[Path]) -> str:
    """Says whom the runs protect together, which is a whole client only if they had the same."""
    units = {each.unit for each in guarantees}
    if units == {MADE_UP_CLIENT}:  # Another seed's partition makes other clients.
        digests = {checkpointer.settings_of(folder).get("data_digest") for folder in folders}
        is_shared = len(digests) == 1
    else:
        is_shared = len(units) == 1
    return units.pop() if is_shared else "whatever is at one client in each run"
