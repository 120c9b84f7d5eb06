"""Which options of `train` need which others."""

from typing import Any

import click

from tff_jax._cli import algorithms, options, pretrained, setup
from tff_jax._cli.options import Flags
from tff_jax._cli.setup import is_private
from tff_jax.learning.models.objectives.metrics import by_name

_ALWAYS_WEIGHTED = ["fednova", "mime", "mimelite", "kmeans"]
_NOISE = "--noise-multiplier or --epsilon"
_OF_PRIVACY = ["delta", "accountant", "tree", "unnoised_metrics", "noise_seed", "public_encoding"]


def is_set(value: Any) -> bool:
    return value not in (None, ()) and value is not False


def unset(value: Any) -> Any:
    """What its option has when it is left out."""
    return type(value)() if isinstance(value, bool | tuple) else None


def idle(flags: Flags) -> dict[str, str]:
    """The options that would have no effect, each with what it needs."""
    algorithm, has_time = flags["algorithm"], flags["speed"] or flags["bandwidth"]
    has_momentum = algorithm == "fedavgm" or flags["optimizer"] == "momentum"
    is_local = not flags["scheduler"]
    needs = {
        "mu": (algorithm in ("fedprox", "ditto"), "--algorithm fedprox or ditto"),
        **dict.fromkeys(["buffer", "staleness"], (algorithm == "fedbuff", "--algorithm fedbuff")),
        **dict.fromkeys(
            ["monitor", "keep_best", "patience"],
            (flags["validation_fraction"], "--validation-fraction"),
        ),
        "start_from": (algorithm != "kmeans", "an algorithm other than kmeans"),
        "attackers": (flags["attack"], "--attack"),
        "deadline": (has_time, "--speed or --bandwidth"),
        "client_epochs": (
            not (flags["epochs"] or flags["steps"]),
            "to be given without --epochs or --steps",
        ),
        "clusters": (algorithm == "kmeans", "--algorithm kmeans"),
        "model": (algorithm != "kmeans", "an algorithm other than kmeans"),
        "class_weights": (algorithm != "kmeans", "an algorithm other than kmeans"),
        "lora": (pretrained.name_in(flags), "--model hf:NAME_OR_FOLDER"),
        "metric": (algorithm != "kmeans", "an algorithm other than kmeans"),
        "momentum": (has_momentum, "fedavgm or --optimizer momentum"),
        "server_lr": (algorithm not in ("fedsgd", "kmeans"), "an algorithm with local steps"),
        "unweighted": (algorithm not in _ALWAYS_WEIGHTED, f"an algorithm other than {algorithm}"),
        "steps": (not flags["epochs"], "to be given without --epochs"),
        "epsilon": (flags["noise_multiplier"] is None, "to be given without --noise-multiplier"),
        "rotate": (flags["quantize"], "--quantize"),
        "shares": (flags["scheduler"], "--scheduler"),
        "device": (is_local, "a local run; a cluster's workers use their own"),
        "deterministic": (is_local, "a local run; give a cluster's workers XLA_FLAGS"),
        **dict.fromkeys(_OF_PRIVACY, (is_private(flags), _NOISE)),
        "public_start": (
            is_private(flags) and (flags["start_from"] or pretrained.run_of(flags)),
            f"--start-from, and {_NOISE}",
        ),
    }
    return {
        name: need for name, (is_met, need) in needs.items() if is_set(flags[name]) and not is_met
    }


def check(flags: Flags) -> None:
    """Refuses an option that would have no effect, or that contradicts another."""
    algorithm = flags["algorithm"]
    for name, need in idle(flags).items():
        raise click.UsageError(f"--{name.replace('_', '-')} needs {need}.")
    if algorithm == "kmeans" and flags["precision"] != "float32":
        raise click.UsageError("--precision needs an algorithm other than kmeans.")
    if algorithm == "dp-fedavg" and not is_private(flags):
        raise click.UsageError(f"--algorithm dp-fedavg needs {_NOISE}.")
    if is_private(flags) and (flags["aggregator"] != "mean" or algorithm == "kmeans"):
        raise click.UsageError("The privacy guarantee holds only for the mean of model updates.")
    options.parse("--partition", flags["partition"] or "iid", setup.PARTITIONS)
    options.parse("--aggregator", flags["aggregator"], algorithms.AGGREGATORS)
    by_name(flags["metric"])
    setup.make_world(flags)
    algorithms.attack_named(flags)
