"""`tff-jax train`."""

import warnings
from typing import Any

import click

from tff_jax._cli import options, train_options
from tff_jax._cli.output import say


@click.command(cls=options.Sections)
@options.stacked(train_options.SECTIONS)
def train(**flags: Any) -> None:
    """Train a model. Give the same command again to resume.

    With no options, it trains FedAvg on built-in handwritten digits.
    """
    from tff_jax import learning
    from tff_jax._cli import needs, runner

    flags = runner.completed(flags, options.given())
    needs.check(flags)
    warnings.simplefilter("error", learning.DivergenceWarning)
    with runner.context(flags):
        tell = (lambda text: None) if flags["quiet"] else say
        out = flags["out"] or runner.default_folder(flags)
        runner.Runner(tell, not flags["quiet"]).run(flags, out)
