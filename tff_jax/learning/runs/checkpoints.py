"""Numbered checkpoints in a folder. docs/format.md specifies the file."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from tff_jax._support.aliases import Tree
from tff_jax_executor import api
from tff_jax_proto.files import write_atomically

VERSION = 1


class Damaged(ValueError):
    """The file is not what was written."""


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]  # Anything that JSON can hold.


class Checkpoints:
    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder, self._keep = folder, keep

    def path(self, number: int) -> Path:
        return self._folder / f"{number:08}.safetensors"

    def numbers(self) -> list[int]:
        stems = (path.stem for path in self._folder.glob("*.safetensors"))
        return sorted(int(stem) for stem in stems if re.fullmatch(r"\d{8,}", stem))

    def write(self, number: int, checkpoint: Checkpoint) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path(number), _encode(checkpoint))
        for old in self.numbers()[: -self._keep] if self._keep else ():
            self.path(old).unlink()

    def read(self, number: int) -> Checkpoint:
        path = self.path(number)
        try:
            header, raw = _decode(path)
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"The checkpoint {path} is damaged") from error
        if header["version"] > VERSION:
            raise ValueError(
                f"{path} has format version {header['version']}, and this tff-jax reads version "
                f"{VERSION}. Upgrade tff-jax."
            )
        arrays = {
            name: raw[name].view(jnp.dtype(dtype)).reshape(shape)
            for name, (dtype, shape) in header["arrays"].items()
        }
        return Checkpoint(arrays, header["facts"])

    def latest(self) -> tuple[int, Checkpoint] | None:
        """The newest that is whole. Damaged ones are set aside, with a warning."""
        for number in reversed(self.numbers()):
            try:
                return number, self.read(number)
            except Damaged as error:
                self.path(number).replace(self.path(number).with_suffix(".damaged"))
                earlier = "the one before it" if self.numbers() else "the start"
                warnings.warn(f"{error}; falling back to {earlier}.", stacklevel=2)
        return None


def _checksum(header: str, raw: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(raw):
        digest.update(name.encode())
        digest.update(raw[name].data)
    return digest.hexdigest()


def _encode(checkpoint: Checkpoint) -> bytes:
    arrays = checkpoint.arrays
    raw = {name: np.ascontiguousarray(a).reshape(-1).view(np.uint8) for name, a in arrays.items()}
    forms = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    header = json.dumps({"version": VERSION, "arrays": forms, "facts": checkpoint.facts})
    return safetensors.numpy.save(raw, {"tff-jax": _checksum(header, raw) + header})


def _decode(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with safetensors.safe_open(path, "numpy") as file:
        stored = file.metadata()["tff-jax"]
        raw = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if stored[:64] != _checksum(stored[64:], raw) or any(a.dtype != np.uint8 for a in raw.values()):
        raise ValueError("The checksum is wrong.")
    return json.loads(stored[64:]), raw


def to_array(leaf: Tree) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if api.is_prng_key(leaf) else leaf)


def from_array(array: Tree, like: Tree) -> Tree:
    if api.is_prng_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array[()]
