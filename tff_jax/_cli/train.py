"""`tff-jax train`."""

import warnings
from typing import Any

import click

from tff_jax._cli import options, sites, train_options
from tff_jax._cli.output import say


@click.command(cls=options.Sections)
@options.stacked([*train_options.SECTIONS, sites.OF_TRAIN])
def train(**flags: Any) -> None:
    """Train a model. Give the same command again to resume.

    With no options, it trains FedAvg on built-in handwritten digits.
    """
    from tff_jax import learning
    from tff_jax._cli import needs, runner, site_runner

    of_sites = site_runner.taken_from(flags, options.given())
    flags = runner.completed(flags, options.given())
    needs.check(flags)
    warnings.simplefilter("error", learning.DivergenceWarning)
    tell = (lambda text: None) if flags["quiet"] else say
    if of_sites["kit"]:
        return site_runner.run(flags, of_sites, tell)
    with runner.context(flags):
        out = flags["out"] or runner.default_folder(flags)
        runner.Runner(tell, not flags["quiet"]).run(flags, out)
