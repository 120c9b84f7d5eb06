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
    from tff_jax._cli import compile_cache, describe, pretrained, setup
    from tff_jax.learning.runs.config import began_in

    tell = (lambda text: None) if flags["quiet"] else say
    if name := pretrained.name_in(flags):
        flags |= pretrained.defaults(flags, _is_given)
    setup.check_flags(flags)
    config = {flag: x for flag, x in sorted(flags.items()) if flag not in _FREE}
    config["data"] = Path(flags["data"]).resolve().name
    if flags["precision"] == "float32":  # So that a run from before this option keeps its folder.
        del config["precision"]
    has_rate = _is_given("lr") or bool(name)
    is_builtin = not Path(flags["data"]).expanduser().exists()
    out = flags["out"] or _default_folder(config, has_rate or is_builtin)
    with compile_cache.enabled(), _context(flags):
        task, data = setup.load_data(flags, began_in(out.expanduser()))
        tell("\n".join(describe.understood(task, data)))
        sampler = setup.make_sampler(flags, data)
        base = pretrained.Pretrained(name, flags, task) if name else None
        model = setup.make_model(flags, task, base.model if base else None)
        if base:
            tell(base.describe(flags))
        if changes := {} if has_rate else setup.suggested(flags, task, data, model):
            flags, config["lr"] = flags | changes, changes["lr"]
            tell(describe.training(flags))
        algorithm = setup.make_algorithm(flags, task, data, sampler, model)
        if privacy := algorithm.aggregator.privacy:
            tell(f"The noise multiplier is {privacy.noise_multiplier:.4g}")
        warnings.simplefilter("error", tff_jax.learning.DivergenceWarning)
        result = tff_jax.learning.train(
            algorithm,
            data,
            sampler=sampler,
            test=task.test if len(task.test) else None,
            out=out,
            config=config,
            progress=not flags["quiet"],
            task=task,
            save_computations=True,
            **{flag: flags[flag] for flag in _OF_THE_LOOP},
        )
    saved = f"{base.save(out.expanduser(), result.weights)}/, " if base else ""
    tell(f"Wrote {saved}metrics.csv, curves.png and weights.safetensors to {out}")


def _is_given(flag: str) -> bool:
    return click.get_current_context().get_parameter_source(flag) is not ParameterSource.DEFAULT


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
