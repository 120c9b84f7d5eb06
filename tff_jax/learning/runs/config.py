"""`config.json`: what must stay the same for a run to be continued."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tff_jax.data import _dataset
from tff_jax.data._samplers import CyclicSampler, PoissonSampler, Sampler, UniformSampler
from tff_jax.learning.algorithms.round import State
from tff_jax.learning.models.model import network_of
from tff_jax.learning.runs.checkpoints import to_array
from tff_jax.learning.training.experiment import Experiment

Json = dict[str, Any]

VERSION = 1
_BEFORE_THEY_WERE_STORED = {"compute_dtype": None}  # What older runs had for newer settings.


def describe(experiment: Experiment, first_state: State, own: Mapping[str, Any]) -> str:
    """The file's text, with the user's `own` settings."""
    algorithm, schedule, test = experiment.algorithm, experiment.schedule, experiment.test
    leaves = map(to_array, jax.tree.leaves(first_state))
    weights = map(to_array, jax.tree.leaves(first_state.weights))
    settings = {
        **own,
        "seed": schedule.seed,
        "batch_size": schedule.batch_size,
        "epochs": schedule.epochs,
        "steps": schedule.steps,
        "shuffle": schedule.shuffle,
        "eval_every": experiment.eval_every,
        "compute_dtype": getattr(network_of(algorithm.model).compute_dtype, "name", None),
        "sampler": _sampler(schedule.sampler),
        "data_digest": _dataset.digest(schedule.data),
        "test_digest": None if test is None else _dataset.digest(test),
        "state_digest": _digest(str([(x.dtype.name, x.shape) for x in leaves]).encode()),
        "algorithm_key": np.asarray(first_state.key).tolist(),
        "initial_weights_sum": {
            "about": sum(float(np.nan_to_num(x.real.sum(dtype=float))) for x in weights)
        },
        "delta": experiment.delta,
    }
    # Epsilon is reckoned as if every round had this noise.
    if algorithm.aggregator.privacy and settings.get("noise_multiplier") is None:
        settings["noise_multiplier"] = algorithm.aggregator.privacy.noise_multiplier
    proto = algorithm.next.to_proto().SerializeToString(deterministic=True)
    program = {"digest": _digest(proto), "versions": _versions()}
    config = {"version": VERSION, "settings": settings, "program": program}
    return json.dumps(config, indent=2, default=_plain) + "\n"


def _versions() -> dict[str, str]:
    """Other versions may trace the same program to other bytes."""
    names = ["federated-language", "jax", "optax", "flax", "equinox", "torch"]
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    versions = {name: each.version for name, each in found.items() if each}
    # An install from git can change with no new version number.
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return versions | {"tff-jax": _digest(b"".join(path.read_bytes() for path in sources))}


def _sampler(sampler: Sampler) -> Json:
    """By its settings, or else by its first cohorts."""
    if isinstance(sampler, UniformSampler | PoissonSampler | CyclicSampler):
        return {"kind": type(sampler).__name__, **dataclasses.asdict(sampler)}
    cohorts = [np.asarray(sampler(round)).tolist() for round in range(3)]
    return {"first_cohorts": _digest(str(cohorts).encode())}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _plain(value: object) -> object:
    if isinstance(value, Path | np.generic | np.ndarray):
        return str(value) if isinstance(value, Path) else value.tolist()
    raise TypeError(f"config= must hold only what JSON can, not a {type(value).__name__}.")


def _read(path: Path) -> Json:
    try:
        config = json.loads(path.read_bytes())
        if config["version"] <= VERSION:
            return {part: dict(config[part]) for part in ("settings", "program")}
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"{path} is damaged, or was not written by tff-jax. Restore it, or use another folder."
        ) from None
    raise ValueError(f"{path} is from a newer tff-jax. Upgrade it to continue that run.")


def require_same(path: Path, text: str) -> None:
    """A setting that an older version did not know is new, and can't conflict."""
    old, new = _read(path), json.loads(text)
    was, now = _BEFORE_THEY_WERE_STORED | old["settings"], new["settings"]
    same_versions = old["program"].get("versions") == new["program"]["versions"]
    names = was | now if same_versions else was
    changes = [
        f"{name} was {was.get(name)!r} and is now {now.get(name)!r}"
        for name in names
        if not _agree(was.get(name), now.get(name))
    ]
    if not changes and same_versions and old["program"].get("digest") != new["program"]["digest"]:
        changes = ["the model or the algorithm differs, perhaps in a learning rate"]
    if changes:
        raise ValueError(
            f"{path.parent} holds a run with another configuration: {'; '.join(changes[:3])}. "
            "Use another folder, or the same configuration; only the number of rounds may change."
        )


def _agree(old: object, new: object) -> bool:
    """Another machine may round the initial weights differently."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys() == {"about"}:
        return math.isclose(old["about"], new["about"], rel_tol=1e-3, abs_tol=1e-3)
    return old == new
