"""`tff-jax train`: its options, and the run from start to end."""

import contextlib
import hashlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import tff_jax
from tff_jax._cli import options, train_options
from tff_jax._cli.output import say

# What may change when a run is resumed. The data is compared by its content.
_FREE = (
    "rounds out checkpoint_every tensorboard device deterministic scheduler shares quiet test_data"
).split()
_OF_THE_LOOP = "rounds epochs steps seed eval_every delta checkpoint_every tensorboard".split()


@click.command(cls=options.Sections)
@options.stacked(train_options.SECTIONS)
def train(**flags: Any) -> None:
    """Train a model. Give the same command again to resume.

    With no options, it trains FedAvg on built-in handwritten digits.
    """
    from tff_jax._cli import compile_cache, describe, setup
    from tff_jax.learning.runs.config import began_in

    tell = (lambda text: None) if flags["quiet"] else say
    setup.check_flags(flags)
    config = {name: x for name, x in sorted(flags.items()) if name not in _FREE}
    config["data"] = Path(flags["data"]).resolve().name
    if flags["precision"] == "float32":  # So that a run from before this option keeps its folder.
        del config["precision"]
    has_rate = click.get_current_context().get_parameter_source("lr") is not ParameterSource.DEFAULT
    is_builtin = not Path(flags["data"]).expanduser().exists()
    out = flags["out"] or _default_folder(config, has_rate or is_builtin)
    with compile_cache.enabled(), _context(flags):
        task, data = setup.load_data(flags, began_in(out.expanduser()))
        tell("\n".join(describe.understood(task, data)))
        sampler, model = setup.make_sampler(flags, data), setup.make_model(flags, task)
        if changes := {} if has_rate else setup.suggested(flags, task, data, model):
            flags, config["lr"] = flags | changes, changes["lr"]
            tell(describe.training(flags))
        algorithm = setup.make_algorithm(flags, task, data, sampler, model)
        if privacy := algorithm.aggregator.privacy:
            tell(f"The noise multiplier is {privacy.noise_multiplier:.4g}")
        warnings.simplefilter("error", tff_jax.learning.DivergenceWarning)
        tff_jax.learning.train(
            algorithm,
            data,
            sampler=sampler,
            test=task.test if len(task.test) else None,
            out=out,
            config=config,
            progress=not flags["quiet"],
            task=task,
            save_computations=True,
            **{name: flags[name] for name in _OF_THE_LOOP},
        )
    tell(f"Wrote metrics.csv, curves.png and weights.safetensors to {out}")


def _default_folder(config: options.Flags, is_fixed: bool) -> Path:
    from tff_jax.learning.runs.config import began_in

    # New options change nothing.
    given = {
        name: value for name, value in config.items() if value or (name, value) == ("header", False)
    }
    folder = _folder(given)
    # A suggested rate makes another run than --lr 0.1, which version 1 always had by default.
    return folder if is_fixed or began_in(folder) == 1 else _folder(given | {"lr": None})


def _folder(config: options.Flags) -> Path:
    digest = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:6]
    data = re.sub(r"\W+", "-", config["data"]).strip("-")
    return Path("runs", f"{data}-{config['algorithm']}-{digest}")


@contextlib.contextmanager
def _context(flags: options.Flags) -> Iterator[None]:
    if not flags["scheduler"]:
        local = {"devices": flags["device"], "deterministic": flags["deterministic"]}
        with tff_jax.create_local_execution_context(**local):
            yield
        return
    from tff_jax._language import execution

    with (
        execution.connect(flags["scheduler"]) as client,
        tff_jax.create_dask_execution_context(client, shares=flags["shares"]),
    ):
        yield
