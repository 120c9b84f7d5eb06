"""What a site's policy allows, and which programs its operator has approved."""

import re
import shlex
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from tff_jax._site.journal import Journal
from tff_jax_proto.schemas.sites_pb2 import Disclosure, Item
from tff_jax_proto.sites import rings
from tff_jax_proto.sites.circles import Rules
from tff_jax_proto.sites.wire import Refusal

NAME = "approved.txt"
_WAYS = {
    Item.MASKED_SUM: "masked",
    Item.MASKED_RESIDUES: "masked",
    Item.PLAIN_SUM: "PLAIN",
    Item.PLAIN: "PLAIN",
    Item.ROWS: "ROWS",
}
_PROTECTIONS = {
    Item.CELLS: ", unless a count has too few people",
    Item.GROUPS: ", unless a count has too few people",
    Item.RANKS: ", of which the server learns only the AUC",
    Item.UNCHECKED: ", WHICH MAY SHOW SINGLE PEOPLE",
}


class Policy(NamedTuple):
    trusts_server: bool = False
    allows_plain: bool = False
    min_sites: int | None = None  # By default all of the roster, and three or more.
    min_people: int = Rules().people

    @property
    def rules(self) -> Rules:
        usual = Rules().sites
        return Rules(self.min_people, min(self.min_sites or usual, usual))


def record(folder: Path, digest: str) -> None:
    if not re.fullmatch("[0-9a-f]{64}", digest.lower()):
        raise ValueError(
            f"A digest has 64 letters and digits, as the site shows it; got {digest!r}."
        )
    with open(folder / NAME, "a", encoding="utf-8") as file:
        file.write(f"\n{digest.lower()}\n"[not file.tell() :])


def described(digest: str, disclosure: Disclosure) -> str:
    """Each name is the server's own word, so none may begin a line."""
    items = [item for step in disclosure.steps for item in step.items]
    parts = {
        "Comes in": disclosure.inputs,
        "Leaves": list(map(_line, items)) or ["nothing"],
        "Stays here": disclosure.kept,
    }
    lines = [f"Program {digest}"]
    for title, own in parts.items():
        lines += [f"  {title}:", *(f"    {line}" for line in own)] if own else []
    return "\n".join(line.replace("\n", "\\n") for line in lines)


def _line(item: Item) -> str:
    return f"{_WAYS[item.way]:6}  {item.name}{_PROTECTIONS.get(item.protection, '')}"


class Approvals:
    def __init__(
        self, folder: Path, policy: Policy, journal: Journal, tell: Callable[[str], None]
    ) -> None:
        self._folder, self._policy, self._journal, self._tell = folder, policy, journal, tell
        self._shown, self._declined, self._asking = set[str](), set[str](), threading.Lock()

    def is_approved(self, digest: str, disclosure: Disclosure) -> bool:
        """Shows a new program to the operator. It refuses one that no approval could allow."""
        refusal, path = self._refusal(disclosure), self._folder / NAME
        lines = path.read_text("utf-8-sig", "replace").lower().splitlines() if path.exists() else []
        is_approved = self._policy.trusts_server or any(x.strip().startswith(digest) for x in lines)
        if digest not in self._shown:
            self._shown.add(digest)
            text = described(digest, disclosure)
            self._journal.write("shown", program=digest, text=text)
            if refusal or is_approved:
                self._tell(text)
            elif sys.stdin and sys.stdin.isatty():
                threading.Thread(target=self._ask, args=(digest, text), daemon=True).start()
            else:
                command = f"tff-jax site --kit {shlex.quote(str(self._folder))} --approve {digest}"
                self._tell(f"{text}\nIt waits for your approval: {command}")
        if refusal:
            raise Refusal(refusal)
        if digest in self._declined and not is_approved:
            raise Refusal(f"Its operator has declined the program {digest}.")
        return is_approved

    def _refusal(self, disclosure: Disclosure) -> str | None:
        items = [item for step in disclosure.steps for item in step.items]
        for item in items:
            if item.way == Item.ROWS:
                return f"The program would return rows ({item.name}), and those never leave a site."
        for item in () if self._policy.allows_plain else items:
            if item.way not in rings.MASKED:
                return (
                    f"A value would leave it without a mask ({item.name}). Use only masked sums, "
                    "or have each site consent with --allow-plain."
                )
            if item.protection == Item.UNCHECKED:
                return (
                    f"A metric's statistics ({item.name}) could show single people. Use another "
                    "metric, such as roc_auc, or have each site consent with --allow-plain."
                )
        return None

    def _ask(self, digest: str, text: str) -> None:
        with self._asking:
            self._tell(text)
            try:
                is_approved = click.confirm("Run this program, now and from now on?")
            except click.Abort:
                is_approved = False
            if is_approved:
                record(self._folder, digest)
            else:
                self._declined.add(digest)
