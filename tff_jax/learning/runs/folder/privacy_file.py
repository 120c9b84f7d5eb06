"""`privacy.json`: a private run's guarantee, for those who build on that run.

Until the run ends, it counts all the rounds that the run is to have.
"""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path

from tff_jax.aggregators import _ledger
from tff_jax.aggregators._ledger import Spending
from tff_jax.learning.runs.folder import archive
from tff_jax.learning.training.privacy.guarantee import EXEMPTIONS, MADE_UP_CLIENT, Guarantee
from tff_jax_proto.files import write_atomically

NAME = "privacy.json"
VERSION = 1


def write(folder: Path, guarantee: Guarantee) -> None:
    content = {
        "version": VERSION,
        guarantee.column: guarantee.epsilon,
        "delta": guarantee.delta,
        "accountant": guarantee.accountant,
        "unit": guarantee.unit,
        "exemptions": guarantee.exemptions,
        "spent": [[each._asdict() for each in ledger] for ledger in guarantee.ledgers],
    }
    write_atomically(folder / NAME, (json.dumps(content, indent=2) + "\n").encode())


def read(folder: Path) -> Guarantee | None:
    """`None` unless the folder has a private run."""
    path = folder / NAME
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["version"] <= VERSION:
            is_simulated = "epsilon" not in content
            return Guarantee(
                epsilon=content["simulated_epsilon" if is_simulated else "epsilon"],
                delta=float(content["delta"]),
                accountant=content["accountant"],
                unit=content["unit"],
                is_simulated=is_simulated,
                exemptions=tuple(name for name in EXEMPTIONS if name in content["exemptions"]),
                ledgers=tuple([Spending(**each) for each in own] for own in content["spent"]),
            )
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(
            f"{path} is damaged. Give the run's command again to write it anew."
        ) from None
    raise ValueError(f"{path} is from a newer tff-jax. Upgrade it to use that run.")


def composed(folders: Sequence[Path]) -> Guarantee | None:
    """What the runs in `folders` spent together. `None` if none is private."""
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
        ledgers=tuple(ledger for each in private for ledger in each.ledgers),
    )
    if len(private) < len(found):
        return dataclasses.replace(together, epsilon=math.inf)
    if any(each.epsilon is None for each in private):
        return together
    epsilon = _ledger.composed(together.ledgers, together.delta, together.accountant)
    return dataclasses.replace(together, epsilon=epsilon)


def _shared_unit(guarantees: Sequence[Guarantee], folders: Sequence[Path]) -> str:
    """Another seed's partition makes other clients, so no whole client is common to such runs."""
    units = {each.unit for each in guarantees}
    is_shared = len(units) == 1
    if units == {MADE_UP_CLIENT}:
        is_shared = len({archive.settings_of(folder).get("data_digest") for folder in folders}) == 1
    return units.pop() if is_shared else "whatever is at one client in each run"
