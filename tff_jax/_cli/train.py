"""`tff-jax train`. Its options are the fields of `ExperimentSpec`."""

import warnings
from pathlib import Path
from typing import Any

import click

from tff_jax import experiment
from tff_jax._cli import options


@click.command(cls=options.Sections)
@options.of_whole_spec()
def train(config: Path | None, **flags: Any) -> None:
    """Train a model. Give the same command again to resume.

    With no options, it trains FedAvg on built-in handwritten digits.
    """
    from tff_jax import learning

    spec = options.spec_of(flags, config)
    warnings.simplefilter("error", learning.DivergenceWarning)
    experiment.run(spec)
