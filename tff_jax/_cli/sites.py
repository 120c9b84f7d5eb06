"""`tff-jax provision` and `tff-jax site`, and the options of `train` that go with them."""

from pathlib import Path
from typing import Any

import click

from tff_jax._cli import options
from tff_jax._cli.options import COUNT, PATH, PEOPLE, Number, option, section
from tff_jax._cli.output import say
from tff_jax._support import checks
from tff_jax_proto.sites.circles import Rules

_MODULES = ["cryptography", "grpc"]

OF_TRAIN = section(
    "Real sites",
    option("--kit FOLDER", PATH, "The server's, from provision. The clients are then its sites."),
    option("--min-sites N", COUNT, "How many must remain, if the sites agree.  [default: all]"),
    option(
        "--timeout SECONDS",
        Number(0, 1e7, min_open=True),
        "For a site to connect, to approve, to compute or to send.",
        300.0,
    ),
    option("--plain", bool, "Don't mask the sums. Each site must allow that."),
    option("--listen HOST:PORT", str, "Where to listen, if that isn't what the sites dial."),
)


@click.command(cls=options.Sections)
@section(
    "Options",
    option("--server HOST:PORT", str, "What the sites will dial. Needed the first time."),
    option("--site NAME", str, "A site to make a kit for. Repeatable.", multiple=True),
    option("--remove NAME", str, "A site to shut out. Repeatable.", multiple=True),
    option("--out FOLDER", PATH, "Gets a folder for each party.", "kits"),
)
def provision(
    server: str | None, site: tuple[str, ...], remove: tuple[str, ...], out: Path
) -> None:
    """Make the keys for a server and its sites. Give it again to add or remove one."""
    checks.extras(_MODULES, "sites", "Making kits")
    from tff_jax_proto.sites import authority

    folder = out.expanduser()
    changed = authority.provision(folder, server, site, remove)
    say(f"Give each of these to its own party alone: {', '.join(str(out / x) for x in changed)}")
    if remove:
        say(
            "Give the other sites their new kit.json, so that no server can count on a removed one."
        )
    say(f"Keep {out / 'authority'} from all of them, since it can make any kit.")


@click.command(cls=options.Sections)
@section(
    "Options",
    option("--kit FOLDER", PATH, "This site's, from provision.", required=True),
    option("--data PATH", str, "A file or a folder. All its rows are one client's."),
    option("--test-data PATH", str, "The test set. Without one, some of the rows are held out."),
    *(each for each in options.READING if each is not options.CLIENT_COLUMN),
)
@section(
    "What may run and leave",
    option(
        "--approve DIGEST",
        str,
        "A program to run from now on. Without --data it is only recorded, for a site that is "
        "running. Repeatable.",
        multiple=True,
    ),
    option("--trust-server", bool, "Run any program that the options below allow, unasked."),
    option("--allow-plain", bool, "Let values leave without masks, as a median needs."),
    option(
        "--min-sites N",
        COUNT,
        "The fewest behind a sum, this one included.  [default: all of the roster, and 3 or more]",
    ),
    option(
        "--min-people N", PEOPLE, "The fewest behind a text, a mean or a count.", Rules().people
    ),
)
def site(kit: Path, approve: tuple[str, ...], **flags: Any) -> None:
    """Compute for a server on data that stays here. It runs until it is stopped."""
    checks.extras(_MODULES, "sites", "A site")
    from tff_jax._site import approvals, daemon
    from tff_jax_proto.sites import kits

    if not (flags["data"] or approve):
        raise click.UsageError("Give the site its --data, or a program to --approve.")
    own = kits.Kit(kit, kits.SITE)
    for digest in approve:
        approvals.record(own.folder, digest)
        say(f"Approved {digest}")
    if flags["data"]:
        policy = approvals.Policy(
            trusts_server=flags["trust_server"],
            allows_plain=flags["allow_plain"],
            min_sites=flags["min_sites"],
            min_people=flags["min_people"],
        )
        files = {name: flags[name] for name in ("data", "test_data", "split")}
        reading = options.reading(flags | {"client_column": None})
        daemon.Site(own, files | {"options": reading}, policy, say).serve()
