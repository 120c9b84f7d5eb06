"""Turns the options of `tff-jax train` into data, a sampler, an aggregator and an algorithm."""

import importlib
import inspect
import math
import sys
import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np
import optax

from tff_jax import aggregators, learning
from tff_jax import data as datasets
from tff_jax._cli import options, pretrained
from tff_jax._cli.options import Flags
from tff_jax.aggregators._clipping import Bound
from tff_jax.data._samplers import SeededSampler, largest_size
from tff_jax.data.readers.base import Options
from tff_jax.data.tasks import processors, summary
from tff_jax.data.tasks.findings import Wishes
from tff_jax.data.tasks.loading import details_of, is_table, task_of
from tff_jax.learning.models import weighting
from tff_jax.learning.models.builtin import BUILTIN
from tff_jax.learning.models.metrics import by_name
from tff_jax.learning.models.model import amended, in_precision, network_of
from tff_jax.learning.models.weighting import ClassWeights
from tff_jax.learning.training import suggestion

_PARTITIONS = ["iid", "shards:N", "dirichlet:ALPHA", "quantity:SIGMA"]
_AGGREGATORS = (
    "mean median trimmed-mean:FRACTION krum:N multi-krum:N,M geometric-median secure:BOUND"
).split()
_MOST_PADDING = 2**20
_ALWAYS_WEIGHTED = ["fednova", "mime", "mimelite", "kmeans"]


def _is_private(flags: Flags) -> bool:
    return flags["noise_multiplier"] is not None or flags["epsilon"] is not None


def check_flags(flags: Flags) -> None:
    """Refuses an option that would have no effect, or that contradicts another."""
    algorithm, noise = flags["algorithm"], "--noise-multiplier or --epsilon"
    has_momentum = algorithm == "fedavgm" or flags["optimizer"] == "momentum"
    is_local = not flags["scheduler"]
    needs = {
        "mu": (algorithm == "fedprox", "--algorithm fedprox"),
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
        **dict.fromkeys(
            ["delta", "accountant", "tree", "unnoised_metrics"], (_is_private(flags), noise)
        ),
    }
    for name, (is_met, need) in needs.items():
        if flags[name] not in (None, ()) and flags[name] is not False and not is_met:
            raise click.UsageError(f"--{name.replace('_', '-')} needs {need}.")
    if algorithm == "kmeans" and flags["precision"] != "float32":
        raise click.UsageError("--precision needs an algorithm other than kmeans.")
    if algorithm == "dp-fedavg" and not _is_private(flags):
        raise click.UsageError(f"--algorithm dp-fedavg needs {noise}.")
    if _is_private(flags) and (flags["aggregator"] != "mean" or algorithm == "kmeans"):
        raise click.UsageError("The privacy guarantee holds only for the mean of model updates.")
    options.parse("--partition", flags["partition"] or "iid", _PARTITIONS)
    options.parse("--aggregator", flags["aggregator"], _AGGREGATORS)
    by_name(flags["metric"])


def load_data(flags: Flags, version: int) -> tuple[datasets.Task, datasets.FederatedData]:
    meaning = options.meaning(flags)
    meaning["standardize"] &= not _is_private(flags)
    name = pretrained.name_in(flags)
    processor = processors.opened(name) if name else None
    if flags["max_length"] and not isinstance(processor, processors.Tokenizer):
        raise click.UsageError("--max-length needs an hf: model of text.")
    reading = Options(**options.reading(flags), version=version, is_raw=bool(name))
    meaning |= {"seed": flags["seed"], "needs_label": flags["algorithm"] != "kmeans"}
    wishes = Wishes(**meaning, version=version, processor=processor, max_length=flags["max_length"])
    task = task_of(flags["data"], reading, wishes, flags["split"], flags["test_data"])
    if _is_private(flags) and not flags["no_standardize"]:
        _warn_of_raw_columns(task)
    data = task.train
    if flags["partition"] is None and (len(data) > 1 or flags["client_column"]):
        if flags["clients"] not in (None, len(data)):
            raise click.UsageError(
                f"The data has {len(data):,} clients of its own. To deal it out to "
                f"{flags['clients']} others, add --partition."
            )
        return task, data
    if flags["local"]:
        raise click.UsageError(
            "--local needs data with its own clients, to test each one's layers."
        )
    name, values = options.parse("--partition", flags["partition"] or "iid", _PARTITIONS)
    clients = flags["clients"] or int(np.clip(data.sizes.sum() // 10, 1, 100))
    more = {"seed": flags["seed"]} | ({"version": version} if name == "dirichlet" else {})
    has_labels = "y" in data.features and not details_of(task).encoding.is_language
    if name in ("dirichlet", "shards") and not has_labels:
        raise click.UsageError(f"--partition {name} needs labels. Name them with --label-column.")
    return task, getattr(datasets, f"partition_{name}")(data, clients, *values, **more)


def _warn_of_raw_columns(task: datasets.Task) -> None:
    encoding, _, reading = details_of(task)
    raw = [entry["column"] for entry in task.inputs if "fill" in entry]
    if encoding.label and task.classes is None and "scale" not in encoding.label:
        raw += [encoding.label["column"]]
    if raw and reading.version > 1 and not encoding.processor:
        warnings.warn(
            f"A private run can't standardize from the data, so these keep their own scales: "
            f"{summary.some(raw)}. Give each public bounds, as in --range '{raw[0]}=0,100'; or if "
            "they are near 1 in size, pass --no-standardize.",
            stacklevel=2,
        )


def make_sampler(flags: Flags, data: datasets.FederatedData) -> SeededSampler:
    private = "cyclic" if flags["tree"] else "poisson"
    name = flags["sampler"] or (private if _is_private(flags) else "uniform")
    count = flags["clients_per_round"] or min(len(data), 10)
    if count > len(data):
        raise click.UsageError(
            f"--clients-per-round is {count}, but there are only {len(data)} clients."
        )
    population = data.sizes if name == "weighted" else len(data)
    kind = getattr(datasets, f"{name.title()}Sampler")
    return kind(population, count, seed=flags["seed"], dropout=flags["dropout"])


def make_aggregator(flags: Flags, sampler: SeededSampler) -> aggregators.Aggregator:
    """Zeroing comes first, then clipping, top-k, quantization and the mean or its stand-in.
    Private clipping comes last, so that nothing stands between it and the noise."""
    if _is_private(flags):
        same = {name: flags[name] for name in "noise_multiplier epsilon rounds delta tree".split()}
        same["accountant"] = flags["accountant"] or "rdp"
        norm = _norm("--clip", flags["clip"] or "1")
        aggregator = aggregators.private_mean(sampler, clip_norm=norm, **same)
    else:
        aggregator = _center(flags, sampler)
    if flags["quantize"]:
        aggregator = aggregators.quantization(flags["quantize"], aggregator, rotate=flags["rotate"])
    if flags["top_k"]:
        aggregator = aggregators.top_k(flags["top_k"], aggregator)
    if flags["clip"] and not _is_private(flags):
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
    name, values = options.parse("--aggregator", flags["aggregator"], _AGGREGATORS)
    if name in ("mean", "secure"):
        return aggregators.mean(aggregators.secure_sum(*values) if values else None)
    capacity = largest_size(sampler)
    if name == "multi-krum":
        return aggregators.krum(values[0], select=values[1], capacity=capacity)
    return getattr(aggregators, name.replace("-", "_"))(*values, capacity=capacity)


def make_model(
    flags: Flags, task: datasets.Task, given: learning.Model | None = None
) -> learning.Model | None:
    if flags["algorithm"] == "kmeans":
        return None
    return _amended(given or _model(flags, task), flags, task)


def suggested(
    flags: Flags, task: datasets.Task, data: datasets.FederatedData, model: learning.Model | None
) -> Flags:
    """The flags to change, for a run that was given no learning rate."""
    is_plain = flags["optimizer"] == "sgd" and not flags["lr_decay"]
    is_suited = is_table(task) or "scale" in (details_of(task).encoding.label or {})
    if model is None or not (is_plain and is_suited and suggestion.is_possible(model)):
        return {}
    # Only the number of inputs is public. Each is at most 1, if it has a range.
    if _is_private(flags):
        width = math.prod(data.features["x"][1])
        return {} if task.classes else {"lr": min(flags["lr"], float(f"{1 / (width + 1):.2g}"))}
    has_steps = flags["algorithm"] != "fedsgd"
    work = {name: flags[name] if has_steps else 1 for name in ("epochs", "steps")}
    optimizer, epochs = suggestion.for_work(model, data, flags["batch_size"], **work)
    changes = {"lr": optimizer.rate, "optimizer": optimizer}
    return changes | ({"epochs": epochs} if has_steps and not flags["steps"] else {})


def make_algorithm(
    flags: Flags,
    task: datasets.Task,
    data: datasets.FederatedData,
    sampler: SeededSampler,
    model: learning.Model | None,
) -> learning.Algorithm:
    if flags["batch_size"] > max(data.sizes.max(), _MOST_PADDING):
        raise click.UsageError(
            f"--batch-size {flags['batch_size']} would be nearly all padding. For whole clients as "
            f"batches, give the size of the largest, {data.sizes.max()}."
        )
    name, batch = flags["algorithm"], data.batch_type(flags["batch_size"])
    momentum = 0.9 if flags["momentum"] is None else flags["momentum"]
    more = {"aggregator": make_aggregator(flags, sampler), "seed": flags["seed"]}
    if model is None:
        count = flags["clusters"] or len(task.classes or range(10))
        return learning.k_means(count, batch, drawn_from=data, **more)

    def optimizer(round: int) -> optax.GradientTransformation:
        if callable(flags["optimizer"]):
            return flags["optimizer"](round)
        rate = flags["lr"] * flags["lr_decay"] ** round if flags["lr_decay"] else flags["lr"]
        if flags["optimizer"] == "adam":
            return optax.adam(rate)
        return optax.sgd(rate, momentum if flags["optimizer"] == "momentum" else None)

    makers: dict[str, tuple[Any, dict[str, Any]]] = {
        "fedavg": (learning.fed_avg, {}),
        "dp-fedavg": (learning.fed_avg, {}),
        "fedsgd": (learning.fed_sgd, {"local_optimizer": optimizer}),
        "fedprox": (learning.fed_prox, {"mu": 0.01 if flags["mu"] is None else flags["mu"]}),
        "fedavgm": (learning.fed_avgm, {"momentum": momentum}),
        "fedadam": (learning.fed_adam, {}),
        "fedyogi": (learning.fed_yogi, {}),
        "fedadagrad": (learning.fed_adagrad, {}),
        "scaffold": (learning.scaffold, {"population": len(data)}),
        "fednova": (learning.fed_nova, {}),
        "mime": (learning.mime, {}),
        "mimelite": (learning.mime_lite, {}),
    }
    make, own = makers[name]
    if flags["unweighted"] and name != "scaffold":  # SCAFFOLD always is.
        more["weighted"] = False
    server = [flags["server_lr"]] if flags["server_lr"] else []
    more["unnoised_metrics"] = flags["unnoised_metrics"]
    return make(model, batch, optimizer, *server, **own, **more)


def _amended(model: learning.Model, flags: Flags, task: datasets.Task) -> learning.Model:
    """With the options that hold for any model."""
    changes: dict[str, Any] = {"is_regression": task.classes is None}
    if flags["class_weights"]:
        changes["class_weights"] = _class_weights(flags["class_weights"], task)
    network = amended(network_of(model), flags["metric"], **changes)
    return in_precision(learning.Model(network), flags["precision"])


def _class_weights(spec: str, task: datasets.Task) -> ClassWeights:
    if task.classes is None:
        raise click.UsageError("--class-weights needs classes, and this task is a regression.")
    if spec.strip().lower() == "balanced":
        return learning.balanced_weights(task.train, len(task.classes))
    try:
        return weighting.checked(
            [options.checked("--class-weights", float(x)) for x in spec.split(",")]
        )
    except ValueError:
        raise click.UsageError(
            "--class-weights must be balanced, or numbers of 0 or more, not all 0, in the sorted "
            f"order of the classes, as in 1,9; got {spec!r}."
        ) from None


def _model(flags: Flags, task: datasets.Task) -> learning.Model:
    name = flags["model"] or ("lstm" if task.vocabulary else "mlp")
    if name.lower() in BUILTIN:
        roles = {"frozen": flags["freeze"], "local": flags["local"]}
        return learning.builtin_model(name, task, seed=flags["seed"], **roles)
    if not all(name.rpartition(":")):
        known = ", ".join(BUILTIN)
        raise click.UsageError(
            f"--model must be {known}, hf:NAME or module:function; got {name!r}."
        )
    if flags["freeze"] or flags["local"]:
        raise click.UsageError("Give your own model its frozen= and local= where you make it.")
    return own_model(name, task)


def own_model(name: str, task: datasets.Task) -> learning.Model:
    if not all(name.rpartition(":")):
        raise click.UsageError(f"--model must be module:function; got {name!r}.")
    location, _, attribute = name.rpartition(":")
    folder = Path(location).parent if location.endswith(".py") else Path()
    sys.path.insert(0, str(folder.absolute()))
    module = importlib.import_module(Path(location).stem if location.endswith(".py") else location)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise click.UsageError(f"{location} has no function {attribute!r}.")
    model = function(task) if inspect.signature(function).parameters else function()
    if not isinstance(model, learning.Model):
        raise click.UsageError(
            f"{name} returned a {type(model).__name__}. Wrap it with tff_jax.learning.from_jax, "
            "from_flax, from_equinox or from_torch."
        )
    return model
