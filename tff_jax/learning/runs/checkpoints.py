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

from tff_jax._support.trees import Tree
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
        names = (path.name for path in self._folder.glob("*.safetensors"))
        return sorted(int(name[:-12]) for name in names if re.fullmatch(r"\d{8,}", name[:-12]))

    def write(self, number: int, checkpoint: Checkpoint) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path(number), _encode(checkpoint))
        for old in self.numbers()[: -self._keep] if self._keep else ():
            self.path(old).unlink()

    def read(self, number: int) -> Checkpoint:
        path = self.path(number)
        try:
            header, raw = _decode(path.read_bytes())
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


def _decode(content: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    raw = safetensors.numpy.load(content)
    length = int.from_bytes(content[:8], "little")
    stored = json.loads(content[8 : 8 + length])["__metadata__"]["tff-jax"]
    if stored[:64] != _checksum(stored[64:], raw) or any(a.dtype != np.uint8 for a in raw.values()):
        raise ValueError("The checksum is wrong.")
    return json.loads(stored[64:]), raw


def to_array(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if api.is_prng_key(leaf) else leaf)


def to_arrays(prefix: str, tree: Tree) -> dict[str, np.ndarray]:
    return {f"{prefix}/{i}": to_array(leaf) for i, leaf in enumerate(jax.tree.leaves(tree))}


def from_array(array: Any, like: Any) -> Any:
    if api.is_prng_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array[()]
