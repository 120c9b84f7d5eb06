"""Carries out the flags of `train`, once or for each run of a sweep."""

import contextlib
import hashlib
import json
import re
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tff_jax
from tff_jax import learning
from tff_jax._cli import algorithms, compile_cache, describe, pretrained, setup, train_options
from tff_jax._cli.options import Flags
from tff_jax._language.running import execution
from tff_jax.data import FederatedData
from tff_jax.data._remote import Remote
from tff_jax.data._samplers import SeededSampler
from tff_jax.learning.models.model import network_of
from tff_jax.learning.runs.folder.config import began_in
from tff_jax.learning.training.privacy import private

# What may change when a run is resumed. The data is compared by its content.
_FREE = (
    "rounds out checkpoint_every tensorboard device deterministic scheduler shares quiet test_data "
    "patience per_client"
).split()
# These are stored only if they are given, so that a run from before them stays as it is.
_NEWER = (
    "validation_fraction start_from buffer staleness monitor keep_best speed bandwidth "
    "availability client_epochs deadline attack attackers person_column min_people noise_seed "
    "public_encoding public_start"
).split()
_OF_THE_LOOP = (
    "rounds epochs steps seed eval_every delta checkpoint_every tensorboard monitor keep_best "
    "patience per_client noise_seed public_encoding"
).split()


def completed(flags: Flags, given: Collection[str]) -> Flags:
    """With `has_rate`, and a pretrained model's defaults for the flags that were not `given`."""
    is_pretrained = bool(pretrained.name_in(flags))
    flags = flags | (pretrained.defaults(flags, given.__contains__) if is_pretrained else {})
    return flags | {"has_rate": is_pretrained or "lr" in given}


def stored(flags: Flags) -> Flags:
    """What `config.json` gets."""
    unset = [name for name in _NEWER if flags.get(name) is None or flags[name] is False]
    config = {n: x for n, x in sorted(flags.items()) if n not in [*_FREE, *unset, "has_rate"]}
    config["data"] = Path(flags["data"]).resolve().name
    if flags["precision"] == "float32":  # So that a run from before this option keeps its folder.
        del config["precision"]
    return config


def default_folder(flags: Flags) -> Path:
    # New options change nothing.
    given = {
        name: value
        for name, value in stored(flags).items()
        if value or name in _NEWER or (name, value) == ("header", False)
    }
    folder, is_builtin = _folder(given), not Path(flags["data"]).expanduser().exists()
    # A suggested rate makes another run than --lr 0.1, which version 1 always had by default.
    is_fixed = flags["has_rate"] or is_builtin or began_in(folder) == 1
    return folder if is_fixed else _folder(given | {"lr": None})


def _folder(config: Flags) -> Path:
    digest = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:6]
    name = re.sub(r"\W+", "-", config["data"]).strip("-")
    return Path("runs", f"{name}-{config['algorithm']}-{digest}")


@contextlib.contextmanager
def context(flags: Flags) -> Iterator[int]:
    """Gives the number of a cluster's workers, or 1."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(compile_cache.enabled())
        if flags["scheduler"]:
            client = stack.enter_context(execution.connect(flags["scheduler"]))
            chosen = tff_jax.create_dask_execution_context(client, shares=flags["shares"])
        else:
            local = {"devices": flags["device"], "deterministic": flags["deterministic"]}
            chosen = tff_jax.create_local_execution_context(**local)
        with chosen:
            yield max(len(client.nthreads()), 1) if flags["scheduler"] else 1


class _Prepared(NamedTuple):
    flags: Flags  # With what was suggested.
    sets: setup.Sets
    sampler: SeededSampler
    algorithm: learning.Algorithm
    base: pretrained.Pretrained | None


def _test_set(flags: Flags, sets: setup.Sets, version: int) -> FederatedData | None:
    """A site's test set is that site's data too, so a private run keeps its metrics secret."""
    test = sets.task.test
    is_secret = setup.is_guarded(flags, version) and not flags["unnoised_metrics"]
    if not len(test) or (is_secret and isinstance(test, Remote)):
        return None
    return test


class Runner:
    """A run takes over the last one's data and model, and any one's traced round, if they fit."""

    def __init__(self, tell: Callable[[str], None], shows_rounds: bool) -> None:
        self._tell, self._shows_rounds, self._lock = tell, shows_rounds, threading.Lock()
        self._last: dict[str, tuple[object, Any]] = {}
        self._traced: dict[str, learning.Algorithm] = {}

    def run(self, flags: Flags, out: Path) -> learning.Result:
        config = stored(flags)
        version = began_in(out.expanduser())
        with self._lock:
            flags, sets, sampler, algorithm, base = self._prepare(flags, version)
        result = learning.train(
            algorithm,
            sets.train,
            sampler=sampler,
            test=_test_set(flags, sets, version),
            validation=sets.validation,
            world=setup.make_world(flags),
            out=out,
            config=config | {"lr": flags["lr"]},
            progress=self._shows_rounds,
            task=sets.task,
            save_computations=True,
            **{flag: flags[flag] for flag in _OF_THE_LOOP},
        )
        with self._lock:
            saved = f"{base.save(out.expanduser(), result.weights)}/, " if base else ""
        if self._shows_rounds:
            wrote = f"Wrote {saved}metrics.csv, curves.png and weights.safetensors to {out}"
            self._tell("\n".join([*describe.ending(flags, result.metrics), wrote]))
        return result

    def _load(self, flags: Flags, version: int) -> setup.Sets:
        return setup.load_data(flags, version)

    def _suggested(self, flags: Flags, sets: setup.Sets, model: learning.Model | None) -> Flags:
        return setup.suggested(flags, sets, model)

    def _kept(self, kind: str, key: object, make: Callable[[], Any]) -> Any:
        if self._last.get(kind, (None,))[0] != key:
            self._last.pop(kind, None)  # So that there is no need of room for both.
            self._last[kind] = key, make()
        return self._last[kind][1]

    def _prepare(self, flags: Flags, version: int) -> _Prepared:
        def load() -> setup.Sets:
            sets = self._load(setup.for_the_data(flags, version), version)
            self._tell("\n".join(describe.understood(*sets)))
            return sets

        def make() -> tuple[pretrained.Pretrained | None, learning.Model | None]:
            name = pretrained.name_in(flags)
            base = pretrained.Pretrained(name, flags, sets.task) if name else None
            if base:
                self._tell(base.describe(flags))
            return base, setup.make_model(flags, sets.task, version, base.model if base else None)

        names = ["seed", *train_options.names_in("Data"), *train_options.names_in("Model")]
        key = [version, setup.is_private(flags), flags["algorithm"] == "kmeans"]
        names += ["public_encoding", "public_start"]
        key += [flags[name] for name in names]
        sets = self._kept("data", key, load)
        sampler = setup.make_sampler(flags, sets.train)
        base, model = self._kept("model", key, make)
        if changes := {} if flags["has_rate"] else self._suggested(flags, sets, model):
            flags = flags | changes
            self._tell(describe.training(flags))
        algorithm = self._algorithm(flags, sets, sampler, model, version)
        if privacy := algorithm.aggregator.privacy:
            self._tell(f"The noise multiplier is {privacy.noise_multiplier:.4g}")
        return _Prepared(flags, sets, sampler, algorithm, base)

    def _algorithm(
        self,
        flags: Flags,
        sets: setup.Sets,
        sampler: SeededSampler,
        model: learning.Model | None,
        version: int,
    ) -> learning.Algorithm:
        if model is None:
            return algorithms.make(flags, sets, sampler, None, ())
        earlier = private.spent_before(model) if setup.is_guarded(flags, version) else ()
        rates, network = algorithms.rates(flags), network_of(model)
        fixed = {name: x for name, x in flags.items() if name not in ("seed", *rates)}
        # What a built-in model computes follows from these. Any other may hold whatever it likes.
        weights, target = network.objective.class_weights, network.objective.target
        form = [sets.train.features, sets.task.classes, sets.task.vocabulary, weights]
        form += [target and (target.mean.tolist(), target.scale)]
        key = repr([fixed, list(rates), len(sets.train), form, earlier])
        known = self._traced.get(key)
        if known and (network.builtin or known.model is model):
            return known.varied(seed=flags["seed"], weights_of=model, **rates)
        self._traced[key] = algorithms.make(flags, sets, sampler, model, earlier)
        return self._traced[key]
