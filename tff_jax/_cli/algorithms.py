"""Turns the options of `train` into an aggregator, an attack and an algorithm."""

from collections.abc import Sequence
from typing import Any

import click
import optax

from tff_jax import aggregators, learning
from tff_jax._cli import options, setup
from tff_jax._cli.options import Flags
from tff_jax._cli.setup import Sets, is_private
from tff_jax._support.aliases import Rates
from tff_jax.aggregators._clipping import Bound
from tff_jax.aggregators._ledger import Ledger
from tff_jax.aggregators._privacy import private_mean_after
from tff_jax.data._samplers import SeededSampler, largest_size
from tff_jax.learning.training.suggestion import Suggested

AGGREGATORS = (
    "mean median trimmed-mean:FRACTION krum:N multi-krum:N,M geometric-median secure:BOUND"
).split()
_ATTACKS = "flip-labels flip-updates scale:FACTOR little little:Z".split()
_MU = {"fedprox": 0.01, "ditto": 0.1}
_MOST_PADDING = 2**20


def rates(flags: Flags) -> dict[str, float]:
    """The options that are arguments of the round, and no part of its program."""
    mu = _MU.get(flags["algorithm"]) if flags["mu"] is None else flags["mu"]
    found = {"lr": flags["lr"], "server_lr": flags["server_lr"], "mu": mu}
    return {name: value for name, value in found.items() if value is not None}


def make(
    flags: Flags,
    sets: Sets,
    sampler: SeededSampler,
    model: learning.Model | None,
    earlier: Sequence[Ledger],
) -> learning.Algorithm:
    """`earlier` is what the runs that a private one starts from have spent."""
    task, data, _ = sets
    if flags["batch_size"] > _MOST_PADDING and flags["batch_size"] > data.sizes.max():
        raise click.UsageError(
            f"--batch-size {flags['batch_size']} would be nearly all padding. For whole clients as "
            f"batches, give the size of the largest, {data.sizes.max()}."
        )
    name, batch = flags["algorithm"], data.batch_type(flags["batch_size"])
    momentum = 0.9 if flags["momentum"] is None else flags["momentum"]
    more = {"aggregator": _aggregator(flags, sampler, earlier), "seed": flags["seed"]}
    more |= {"attack": _attack(flags, sets)} if flags["attack"] else {}
    if model is None:
        count = flags["clusters"] or len(task.classes or range(10))
        return learning.k_means(count, batch, drawn_from=data, **more)

    def optimizer(round: Any, rates: Rates) -> optax.GradientTransformation:
        if flags["optimizer"] == setup.SUGGESTED:
            return Suggested(rates["lr"])(round)
        rate = rates["lr"] * flags["lr_decay"] ** round if flags["lr_decay"] else rates["lr"]
        if flags["optimizer"] == "adam":
            return optax.adam(rate)
        return optax.sgd(rate, momentum if flags["optimizer"] == "momentum" else None)

    staleness = 0.5 if flags["staleness"] is None else flags["staleness"]
    makers: dict[str, tuple[Any, dict[str, Any]]] = {
        "fedavg": (learning.fed_avg, {}),
        "dp-fedavg": (learning.fed_avg, {}),
        "fedsgd": (learning.fed_sgd, {"local_optimizer": optimizer}),
        "fedprox": (learning.fed_prox, {"mu": "mu"}),
        "ditto": (learning.ditto, {"mu": "mu"}),
        "fedbuff": (learning.fed_buff, {"buffer": _buffer(flags, sampler), "staleness": staleness}),
        "fedavgm": (learning.fed_avgm, {"momentum": momentum}),
        "fedadam": (learning.fed_adam, {}),
        "fedyogi": (learning.fed_yogi, {}),
        "fedadagrad": (learning.fed_adagrad, {}),
        "scaffold": (learning.scaffold, {"population": len(data)}),
        "fednova": (learning.fed_nova, {}),
        "mime": (learning.mime, {}),
        "mimelite": (learning.mime_lite, {}),
    }
    maker, own = makers[name]
    if flags["unweighted"] and name != "scaffold":  # SCAFFOLD always is.
        more["weighted"] = False
    server = ["server_lr"] if flags["server_lr"] else []
    more |= {"unnoised_metrics": flags["unnoised_metrics"], "rates": rates(flags)}
    return maker(model, batch, optimizer, *server, **own, **more)


def _aggregator(
    flags: Flags, sampler: SeededSampler, earlier: Sequence[Ledger]
) -> aggregators.Aggregator:
    """The library runs these in the order of a round. The nesting is that of stored states."""
    if is_private(flags):
        same = {name: flags[name] for name in "noise_multiplier epsilon rounds delta tree".split()}
        same["accountant"] = flags["accountant"] or "rdp"
        norm = _norm("--clip", flags["clip"] or "1")
        aggregator = private_mean_after(earlier, sampler, clip_norm=norm, **same)
    else:
        aggregator = _center(flags, sampler)
    if flags["quantize"]:
        aggregator = aggregators.quantization(flags["quantize"], aggregator, rotate=flags["rotate"])
    if flags["top_k"]:
        aggregator = aggregators.top_k(flags["top_k"], aggregator)
    if flags["clip"] and not is_private(flags):
        aggregator = aggregators.clipping(_norm("--clip", flags["clip"]), aggregator)
    if flags["zero"]:
        norm = _norm("--zero", flags["zero"], initial=10.0, multiplier=2.0)
        aggregator = aggregators.zeroing(norm, aggregator)
    return aggregator


def _norm(flag: str, spec: str, **adaptive: float) -> float | Bound:
    try:
        return options.checked(flag, float(spec))
    except ValueError:
        _, (target,) = options.parse(flag, spec, ["a number", "quantile:Q"])
        return aggregators.quantile(target, **adaptive)


def _center(flags: Flags, sampler: SeededSampler) -> aggregators.Aggregator:
    name, values = options.parse("--aggregator", flags["aggregator"], AGGREGATORS)
    if name in ("mean", "secure"):
        return aggregators.mean(aggregators.secure_sum(*values) if values else None)
    capacity = _buffer(flags, sampler) if flags["algorithm"] == "fedbuff" else largest_size(sampler)
    if name == "multi-krum":
        return aggregators.krum(values[0], select=values[1], capacity=capacity)
    return getattr(aggregators, name.replace("-", "_"))(*values, capacity=capacity)


def _buffer(flags: Flags, sampler: SeededSampler) -> int:
    return flags["buffer"] or max(sampler.clients_per_round // 2, 1)


def attack_named(flags: Flags) -> tuple[str | None, list[float]]:
    """No name stands for none, or for the user's own."""
    module, _, function = (flags["attack"] or "").rpartition(":")
    is_own = function.isidentifier() and module not in ("", "scale", "little")
    if flags["attack"] is None or is_own:
        return None, []
    return options.parse("--attack", flags["attack"], [*_ATTACKS, "or module:function"])


def _attack(flags: Flags, sets: Sets) -> learning.Attack:
    fraction, population = (
        0.2 if flags["attackers"] is None else flags["attackers"],
        len(sets.train),
    )
    name, values = attack_named(flags)
    if name is None:
        attack = setup.own_function(flags["attack"])(fraction, population)
        if not isinstance(attack, learning.Attack):
            raise click.UsageError(f"{flags['attack']} must return a learning.Attack.")
        return attack
    if name != "flip-labels":
        maker = learning.little_is_enough if name == "little" else learning.scale_updates
        return maker(fraction, *values, population=population)
    if sets.task.classes is None or flags["algorithm"] == "kmeans":
        raise click.UsageError("--attack flip-labels needs a classifier. Try flip-updates.")
    return learning.flip_labels(fraction, population=population, classes=len(sets.task.classes))
