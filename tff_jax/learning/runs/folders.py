"""A run's folder: one run at a time, always with the same configuration."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import safetensors.numpy

from tff_jax.learning.models.model import Model, named_leaves
from tff_jax.learning.runs import checkpoints
from tff_jax_proto.files import write_atomically

VERSION = 1
_OUTPUTS = ["metrics.csv", "weights.safetensors", "checkpoints"]
_BEFORE_THEY_WERE_STORED = {"compute_dtype": None}  # What older runs had for newer settings.


@contextlib.contextmanager
def claim(folder: Path, settings: dict[str, Any], program: dict[str, Any]) -> Iterator[None]:
    """Holds the folder for a run. `program` has the `digest` of what runs, and the `versions`
    that traced it; other versions may trace the same program to other bytes."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder for the run.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise RuntimeError(f"Another run is using {folder}. Wait, or use another folder.") from None
    try:
        config = {"version": VERSION, "settings": settings, "program": program}
        text, path = json.dumps(config, indent=2, default=_plain) + "\n", folder / "config.json"
        if path.exists():
            _compare(folder, _read(path), json.loads(text))
        elif found := [name for name in _OUTPUTS if (folder / name).exists()]:
            raise FileExistsError(
                f"{folder} has {found[0]} but no config.json, so it may be another run's. Use an "
                "empty folder."
            )
        else:
            write_atomically(path, text.encode())
        for leftover in [
            *folder.glob(".tff-jax-*.tmp"),
            *folder.glob("checkpoints/.tff-jax-*.tmp"),
        ]:
            leftover.unlink()
        yield
    finally:
        lock.release()


def _plain(value: Any) -> Any:
    if isinstance(value, Path | np.generic | np.ndarray):
        return str(value) if isinstance(value, Path) else value.tolist()
    raise TypeError(f"config= must hold only what JSON can, not a {type(value).__name__}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        if config["version"] <= VERSION:
            return config | {
                "settings": dict(config["settings"]),
                "program": dict(config["program"]),
            }
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"{path} is damaged, or was not written by tff-jax. Restore it, or use another folder."
        ) from None
    raise ValueError(f"{path} is from a newer tff-jax. Upgrade it to continue that run.")


def _compare(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Any other setting that the old run did not know is new, and can't conflict."""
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
            f"{folder} holds a run with another configuration: {'; '.join(changes[:3])}. Use "
            "another folder, or the same configuration; only the number of rounds may change."
        )


def _agree(old: Any, new: Any) -> bool:
    """Another machine may round the initial weights differently."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys() == {"about"}:
        return math.isclose(old["about"], new["about"], rel_tol=1e-3, abs_tol=1e-3)
    return old == new


def write_weights(folder: Path, model: Model, state: Any) -> None:
    params, statistics = map(named_leaves, model._whole(state.weights, model._local))
    named = params | {f"state/{n}" if n in params else n: x for n, x in statistics.items()}
    arrays = {n or "params": np.array(checkpoints.to_array(x), order="C") for n, x in named.items()}
    content = safetensors.numpy.save(jax.device_get(arrays), {"tff-jax-weights": str(VERSION)})
    write_atomically(folder / "weights.safetensors", content)
