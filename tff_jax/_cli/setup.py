"""Turns the options of `tff-jax train` into data, a sampler, a world and a model."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from tff_jax import data as datasets
from tff_jax import learning
from tff_jax._cli import holdout, options, pretrained
from tff_jax._cli.options import Flags
from tff_jax._language.running.sites import SitesContext
from tff_jax.data import _splits
from tff_jax.data._dataset import is_central
from tff_jax.data._remote import Remote
from tff_jax.data._samplers import SeededSampler
from tff_jax.data.readers.base import Options
from tff_jax.data.readers.files import Readable
from tff_jax.data.tasks import processors
from tff_jax.data.tasks.findings import TaskOptions
from tff_jax.data.tasks.loading import details_of, is_table, task_of
from tff_jax.learning.models.builtin import BUILTIN
from tff_jax.learning.models.model import amended, in_precision, network_of
from tff_jax.learning.models.objectives import weighting
from tff_jax.learning.models.objectives.weighting import ClassWeights
from tff_jax.learning.models.warm_start import WarmStart
from tff_jax.learning.runs.folder import config
from tff_jax.learning.runs.inference import holdouts, trained
from tff_jax.learning.training import suggestion
from tff_jax.learning.training.privacy import privacy_rules
from tff_jax.learning.training.scheduling import world

PARTITIONS = ["iid", "shards:N", "dirichlet:ALPHA", "quantity:SIGMA"]
SUGGESTED = "suggested"  # As the optimizer.
_MOST_NAMED = 20  # Columns, in one message.


class Sets(NamedTuple):
    task: datasets.Task
    train: datasets.FederatedData
    validation: datasets.FederatedData | None


def is_private(flags: Flags) -> bool:
    return flags["noise_multiplier"] is not None or flags["epsilon"] is not None


def is_guarded(flags: Flags, version: int) -> bool:
    """Whether the run is private, and didn't begin under the looser rules of an earlier version."""
    return is_private(flags) and version >= config.FIRST_WITH_SECRETS


def load_data(flags: Flags, version: int) -> Sets:
    """`version` is the one that the run began in."""
    task = load_task(flags["data"], flags, version)
    if not is_guarded(flags, version):
        return with_validation(flags, task, _clients(flags, task, version))
    task = holdout.by_person(task)
    keeps_clients = flags["partition"] is None and not is_central(task.train)
    if keeps_clients:
        _check_count(flags, task.train)
    task = holdout.with_test_set(task, flags["test_fraction"])
    task, validation = holdout.with_validation_set(task, flags["validation_fraction"])
    return Sets(task, task.train if keeps_clients else _clients(flags, task, version), validation)


def with_validation(flags: Flags, task: datasets.Task, data: datasets.FederatedData) -> Sets:
    fraction = flags["validation_fraction"]
    # With the test set's seed, a small client's two counts would round the same way.
    seed = (flags["seed"] + 1) % 2**32
    return Sets(task, *(data.split_examples(fraction, seed) if fraction else (data, None)))


def load_task(source: Readable, flags: Flags, version: int) -> datasets.Task:
    meaning = options.meaning(flags)
    meaning["standardize"] &= not is_private(flags) or flags["public_encoding"]
    guarded = is_guarded(flags, version)
    is_at_sites = isinstance(source, SitesContext)
    if guarded and not (is_at_sites and flags["unnoised_metrics"]):
        if is_at_sites and flags["test_fraction"] not in (0, TaskOptions().test_fraction):
            raise click.UsageError(
                "Epsilon would not cover the test metrics, which are of the sites that it trains "
                "on. Leave out --test-fraction, or release them with --unnoised-metrics."
            )
        meaning["test_fraction"] = 0  # Its test set can't be a part of each client's examples.
    version = min(version, _splits.VERSION)
    name = pretrained.name_in(flags)
    processor = processors.opened(name) if name else None
    if flags["max_length"] and not isinstance(processor, processors.Tokenizer):
        raise click.UsageError("--max-length needs an hf: model of text.")
    reading = Options(**options.reading(flags), version=version, is_raw=bool(name))
    meaning |= {"seed": flags["seed"], "needs_label": flags["algorithm"] != "kmeans"}
    wishes = TaskOptions(
        **meaning, version=version, processor=processor, max_length=flags["max_length"]
    )
    task = task_of(source, reading, wishes, flags["split"], flags["test_data"])
    if guarded:
        found = privacy_rules.of_preparation(task.train, flags["public_encoding"])
        privacy_rules.refuse([*_raw_columns(flags, task), *found])
    return task


def _clients(flags: Flags, task: datasets.Task, version: int) -> datasets.FederatedData:
    data = task.train
    if flags["partition"] is None and (len(data) > 1 or flags["client_column"]):
        _check_count(flags, data)
        return data
    if flags["local"]:
        raise click.UsageError(
            "--local needs data with its own clients, to test each one's layers."
        )
    name, values = options.parse("--partition", flags["partition"] or "iid", PARTITIONS)
    clients = flags["clients"] or int(np.clip(data.sizes.sum() // 10, 1, 100))
    more = {"seed": flags["seed"]}
    if name == "dirichlet":
        more["version"] = min(version, _splits.VERSION)
    has_labels = "y" in data.features and not details_of(task).encoding.is_language
    if name in ("dirichlet", "shards") and not has_labels:
        raise click.UsageError(f"--partition {name} needs labels. Name them with --label-column.")
    return getattr(datasets, f"partition_{name}")(data, clients, *values, **more)


def _check_count(flags: Flags, data: datasets.FederatedData) -> None:
    if flags["clients"] not in (None, len(data)):
        raise click.UsageError(
            f"The data has {len(data):,} clients of its own. To deal it out to "
            f"{flags['clients']} others, add --partition."
        )


def _raw_columns(flags: Flags, task: datasets.Task) -> list[str]:
    """As a finding of the privacy rules, the columns that only the data itself could scale."""
    encoding = details_of(task).encoding
    if flags["no_standardize"] or flags["public_encoding"] or encoding.processor:
        return []
    raw = [entry["column"] for entry in task.inputs if "fill" in entry]
    if encoding.label and task.classes is None and "scale" not in encoding.label:
        raw += [encoding.label["column"]]
    if not raw:
        return []
    ranges = " ".join(f"--range '{name}=LOW,HIGH'" for name in raw[:_MOST_NAMED])
    more = f" and {len(raw) - _MOST_NAMED} more" if len(raw) > _MOST_NAMED else ""
    return [
        f"standardizing by the data's own means and deviations. Give public bounds, as {ranges}"
        f"{more}; or if the numbers are near 1 in size, give --no-standardize"
    ]


def make_sampler(flags: Flags, data: datasets.FederatedData) -> SeededSampler:
    private = "cyclic" if flags["tree"] else "poisson"
    name = flags["sampler"] or (private if is_private(flags) else "uniform")
    count = flags["clients_per_round"] or (
        len(data) if isinstance(data, Remote) else min(len(data), 10)
    )
    if count > len(data):
        raise click.UsageError(
            f"--clients-per-round is {count}, but there are only {len(data)} clients to train on."
        )
    population = data.sizes if name == "weighted" else len(data)
    kind = getattr(datasets, f"{name.title()}Sampler")
    return kind(population, count, seed=flags["seed"], dropout=flags["dropout"])


def make_world(flags: Flags) -> learning.World:
    names = "speed bandwidth availability client_epochs deadline".split()
    return learning.World(*map(flags.get, names))


def make_model(
    flags: Flags, task: datasets.Task, version: int, given: learning.Model | None = None
) -> learning.Model | None:
    if flags["algorithm"] == "kmeans":
        return None
    model = _amended(given or _model(flags, task), flags, task)
    earlier = _earlier_run(flags)
    if earlier is None:
        return model
    is_new = version == config.VERSION  # An older run goes on with the test set that it has.
    if flags["start_from"]:
        checked = task if is_new else None
        model = learning.start_from(earlier, model, checked, public=flags["public_start"])
    else:
        model = WarmStart(network_of(model), trained.as_earlier(earlier, flags["public_start"]))
    if is_new and not flags["public_start"]:
        holdouts.check(earlier, task, Path(flags["data"]).resolve().name)
    return model


def _earlier_run(flags: Flags) -> Path | None:
    """The run whose weights this one starts from."""
    if flags["start_from"]:
        return Path(flags["start_from"]).expanduser()
    return pretrained.run_of(flags)


def for_the_data(flags: Flags, version: int) -> Flags:
    """A warm start divides its data with the earlier run's seed, and so has the same test set."""
    earlier = _earlier_run(flags) if version == config.VERSION else None
    drawn = holdouts.of_run(earlier) if earlier else None
    return flags | {"seed": drawn.seed} if drawn else flags


def suggested(
    flags: Flags, sets: Sets, model: learning.Model | None, earlier: Flags | None = None
) -> Flags:
    """The flags to change, for a run that was given no learning rate.

    With the settings that the run had `earlier`, it doesn't look at the data again.
    """
    task, data, _ = sets
    is_plain = flags["optimizer"] == "sgd" and not flags["lr_decay"]
    is_suited = is_table(task) or "scale" in (details_of(task).encoding.label or {})
    if model is None or not (is_plain and is_suited and suggestion.is_possible(model)):
        return {}
    # Only the number of inputs is public. Each is at most 1, if it has a range.
    if is_private(flags):
        width = math.prod(data.features["x"][1])
        return {} if task.classes else {"lr": min(flags["lr"], float(f"{1 / (width + 1):.2g}"))}
    has_steps = flags["algorithm"] != "fedsgd"
    work = {name: flags[name] if has_steps else 1 for name in ("epochs", "steps")}
    own = world.devices(make_world(flags), data, flags["seed"]).epochs
    work |= {"epochs": int(own.max())} if has_steps and own is not None else {}
    if earlier:
        optimizer, epochs = (
            suggestion.Suggested(earlier["lr"]),
            flags["epochs"] or earlier["epochs"],
        )
    else:
        optimizer, epochs = suggestion.for_work(model, data, flags["batch_size"], **work)
    changes = {"lr": optimizer.rate, "optimizer": SUGGESTED}
    return changes | (
        {"epochs": epochs} if has_steps and not flags["steps"] and own is None else {}
    )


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
    return own_model(name, task, flags["seed"])


def own_function(name: str) -> Callable[..., Any]:
    location, _, attribute = name.rpartition(":")
    folder = Path(location).parent if location.endswith(".py") else Path()
    sys.path.insert(0, str(folder.absolute()))
    module = importlib.import_module(Path(location).stem if location.endswith(".py") else location)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise click.UsageError(f"{location} has no function {attribute!r}.")
    return function


def own_model(name: str, task: datasets.Task, seed: int = 0) -> learning.Model:
    if not all(name.rpartition(":")):
        raise click.UsageError(f"--model must be module:function; got {name!r}.")
    function = own_function(name)
    parameters = dict(inspect.signature(function).parameters)
    # One with a default keeps that, as it did in runs that are stored.
    is_seeded = "seed" in parameters and parameters["seed"].default is inspect.Parameter.empty
    given = [task] if len(parameters) > is_seeded else []
    model = function(*given, **{"seed": seed} if is_seeded else {})
    if not isinstance(model, learning.Model):
        raise click.UsageError(
            f"{name} returned a {type(model).__name__}. Wrap it with tff_jax.learning.from_jax, "
            "from_flax, from_equinox or from_torch."
        )
    return model
