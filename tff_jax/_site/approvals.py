"""What a site's policy allows, and which programs its operator has approved.

The child reads from each program a `Disclosure`: what comes in, what would leave and in which way,
and what stays. That is what the policy checks, and what the operator is shown.
"""

import re
import shlex
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from tff_jax._site.audit_log import AuditLog
from tff_jax_proto.schemas.sites_pb2 import Disclosure, Item
from tff_jax_proto.sites import rings
from tff_jax_proto.sites.circles import Rules
from tff_jax_proto.sites.wire import Refusal

NAME = "approved.txt"

# The operator's words for how a value leaves. Capitals mark what needs a closer look.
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
    """What the operator has agreed to, with the options of `tff-jax site`.

    Attributes:
        trusts_server: Whether any program that the rest of the policy allows is approved unasked.
        allows_plain: Whether values may leave without a mask, and metrics without a check.
        min_sites: The fewest sites to mask a sum among. By default all of the roster, and three.
        min_people: The fewest people behind a text, a mean or a count.
    """

    trusts_server: bool = False
    allows_plain: bool = False
    min_sites: int | None = None
    min_people: int = Rules().people

    @property
    def rules(self) -> Rules:
        """The disclosure rules that this site asks of all. They never need over three sites."""
        usual_sites = Rules().sites
        return Rules(people=self.min_people, sites=min(self.min_sites or usual_sites, usual_sites))


def record(folder: Path, digest: str) -> None:
    """Approves a program, by adding its digest to the `approved.txt` in a kit's folder."""
    if not re.fullmatch("[0-9a-f]{64}", digest.lower()):
        raise ValueError(
            f"A digest has 64 letters and digits, as the site shows it; got {digest!r}."
        )
    with open(folder / NAME, "a", encoding="utf-8") as file:
        if file.tell():  # A file that was edited by hand may not end in a line break.
            file.write("\n")
        file.write(f"{digest.lower()}\n")


class Approvals:
    """Decides whether a program may run, and asks the operator about a new one."""

    def __init__(
        self, folder: Path, policy: Policy, audit_log: AuditLog, tell: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._policy = policy
        self._audit_log = audit_log
        self._tell = tell
        self._shown = set[str]()
        self._declined = set[str]()
        self._terminal = threading.Lock()  # The operator gets one question at a time.

    def review(self, digest: str, disclosure: Disclosure) -> bool:
        """Returns whether a program is approved by now, without waiting for the operator.

        The first time, it shows the program to the operator.

        Raises:
            Refusal: If the policy forbids the program, or the operator has declined it.
        """
        objection = _objection(self._policy, disclosure)
        is_approved = self._policy.trusts_server or self._is_recorded(digest)
        if digest not in self._shown:
            self._show(digest, disclosure, needs_answer=not (objection or is_approved))
        if objection:
            raise Refusal(objection)
        if digest in self._declined and not is_approved:
            raise Refusal(f"Its operator has declined the program {digest}.")
        return is_approved

    def _is_recorded(self, digest: str) -> bool:
        """Reads the file each time, since the operator may add or delete a line at any time."""
        path = self._folder / NAME
        if not path.exists():
            return False
        lines = path.read_text("utf-8-sig", errors="replace").lower().splitlines()
        return any(line.strip().startswith(digest) for line in lines)

    def _show(self, digest: str, disclosure: Disclosure, needs_answer: bool) -> None:
        self._shown.add(digest)
        text = _describe(digest, disclosure)
        self._audit_log.write("shown", program=digest, text=text)
        if not needs_answer:
            self._tell(text)
        elif sys.stdin and sys.stdin.isatty():
            threading.Thread(target=self._ask, args=(digest, text), daemon=True).start()
        else:
            command = f"tff-jax site --kit {shlex.quote(str(self._folder))} --approve {digest}"
            self._tell(f"{text}\nIt waits for your approval: {command}")

    def _ask(self, digest: str, text: str) -> None:
        """Asks at the terminal. The server keeps offering the program in the meantime."""
        with self._terminal:
            self._tell(text)
            try:
                is_approved = click.confirm("Run this program, now and from now on?")
            except click.Abort:
                is_approved = False
            if is_approved:
                record(self._folder, digest)
            else:
                self._declined.add(digest)


def _outgoing_items(disclosure: Disclosure) -> list[Item]:
    return [item for step in disclosure.steps for item in step.items]


def _objection(policy: Policy, disclosure: Disclosure) -> str | None:
    """Returns why the policy forbids a program, whatever is approved, or `None` if it doesn't."""
    items = _outgoing_items(disclosure)
    for item in items:
        if item.way == Item.ROWS:
            return f"The program would return rows ({item.name}), and those never leave a site."
    if policy.allows_plain:
        return None
    for item in items:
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


def _describe(digest: str, disclosure: Disclosure) -> str:
    """Returns the text that the operator sees."""
    outgoing = [
        f"{_WAYS[item.way]:6}  {item.name}{_PROTECTIONS.get(item.protection, '')}"
        for item in _outgoing_items(disclosure)
    ]
    sections = {
        "Comes in": disclosure.inputs,
        "Leaves": outgoing or ["nothing"],
        "Stays here": disclosure.kept,
    }
    lines = [f"Program {digest}"]
    for title, entries in sections.items():
        if entries:
            lines.append(f"  {title}:")
            lines += [f"    {entry}" for entry in entries]
    # The server chooses the names, and could forge a whole line with a line break in one.
    return "\n".join(line.replace("\n", "\\n") for line in lines)
