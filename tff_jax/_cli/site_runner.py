"""Carries out `train --kit`, whose data is at real sites."""

from collections.abc import Callable, Collection
from pathlib import Path

import click

import tff_jax
from tff_jax import learning
from tff_jax._cli import compile_cache, pretrained, runner, setup, train_options
from tff_jax._cli.options import Flags
from tff_jax._language.running.sites import SitesContext
from tff_jax.data.tasks import summary
from tff_jax.learning.runs.folder import config, sites_file

_OWN = "kit min_sites timeout plain listen".split()
_FOR_A_SITE = "data split test_data encoding decimal delimiter header missing min_people".split()
_SIMULATED = (
    "client_column partition clients sampler dropout device deterministic scheduler shares tree"
).split()


def taken_from(flags: Flags, given: Collection[str]) -> Flags:
    """Takes the options of sites out of `flags`, and refuses those that don't go with them."""
    own = {name: flags.pop(name) for name in _OWN}
    simulated = [*_SIMULATED, *train_options.names_in("Stragglers and attackers")]
    for name in sorted(given):
        flag = f"--{name.replace('_', '-')}"
        if name in own and not own["kit"]:
            raise click.UsageError(f"{flag} needs --kit.")
        if name in _FOR_A_SITE and own["kit"]:
            raise click.UsageError(f"With --kit the data is the sites'. Give {flag} to each site.")
        if name in simulated and own["kit"]:
            raise click.UsageError(f"{flag} is for a simulation. With --kit, leave it out.")
    if own["kit"] and flags["algorithm"] in ("fedbuff", "kmeans"):
        raise click.UsageError(f"{flags['algorithm']} doesn't run at sites. Choose another.")
    if own["kit"] and pretrained.name_in(flags):
        raise click.UsageError(
            "Sites can't prepare an hf: model's inputs. Give them arrays, and the model as "
            "--model module:function."
        )
    return own


def run(flags: Flags, own: Flags, tell: Callable[[str], None]) -> None:
    same = {name: own[name] for name in ("min_sites", "timeout", "listen")}
    sites = tff_jax.create_sites_execution_context(own["kit"], masked=not own["plain"], **same)
    if flags["clients_per_round"] not in (None, len(sites.names)):
        raise click.UsageError("A round takes all the sites. Leave --clients-per-round out.")
    if flags["checkpoint_every"] not in (None, 1):
        raise click.UsageError("With sites each round is saved. Leave --checkpoint-every out.")
    flags = flags | {"clients_per_round": None, "data": f"sites-{sites.authority[:8]}"}
    out = flags["out"] or runner.default_folder(flags)
    with compile_cache.enabled(), sites:
        tell(f"Listening for {summary.some(sites.names)}")
        _SiteRunner(sites, out.expanduser(), tell, not flags["quiet"]).run(flags, out)


class _SiteRunner(runner.Runner):
    """A run that goes on takes from its folder what it asked the sites at its start."""

    def __init__(
        self, sites: SitesContext, folder: Path, tell: Callable[[str], None], shows_rounds: bool
    ) -> None:
        super().__init__(tell, shows_rounds)
        self._sites, self._stored = sites, sites_file.task_in(folder)
        self._settings = (config.stored(folder) or {}).get("settings")

    def _load(self, flags: Flags, version: int) -> setup.Sets:
        task = self._stored or setup.load_task(self._sites, flags, version)
        return setup.with_validation(flags, task, task.train)

    def _suggested(self, flags: Flags, sets: setup.Sets, model: learning.Model | None) -> Flags:
        return setup.suggested(flags, sets, model, self._settings if self._stored else None)
