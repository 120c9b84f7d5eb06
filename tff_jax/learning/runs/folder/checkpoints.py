"""Numbered checkpoints in a folder. docs/format.md specifies the file."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from tff_jax.data._table import rows_in_a_piece
from tff_jax_proto.files import write_pieces

VERSION = 2
_OF_DAMAGE = safetensors.SafetensorError, ValueError, KeyError, TypeError


class Damaged(ValueError):
    """The file is not what was written."""


Sliceable = Any  # An array, or whatever has a `dtype` and a `shape` and gives slices of its rows.


class Checkpoint(NamedTuple):
    arrays: dict[str, Sliceable]
    facts: dict[str, Any]  # Anything that JSON can hold.


class Checkpoints:
    def __init__(self, folder: Path, keep: int | None, left: str | None = None) -> None:
        """Arrays whose names start with `left` are left in the file, to be read in `pieces`."""
        self._folder, self._keep, self._left = folder, keep, left

    def path(self, number: int) -> Path:
        return self._folder / f"{number:08}.safetensors"

    def numbers(self) -> list[int]:
        # Not by `glob`, to which another user's folder would look empty.
        paths = self._folder.iterdir() if self._folder.exists() else ()
        stems = (path.stem for path in paths if path.suffix == ".safetensors")
        return sorted(int(stem) for stem in stems if re.fullmatch(r"\d{8,}", stem))

    def write(self, number: int, checkpoint: Checkpoint) -> None:
        """Only its owner can read it, since it may hold the key of privacy noise."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        write_pieces(self.path(number), _encoded(checkpoint), is_secret=True)
        for old in self.numbers()[: -self._keep] if self._keep else ():
            self.path(old).unlink()

    def read(self, number: int) -> Checkpoint:
        path = self.path(number)
        try:
            version, checkpoint = _decode(path, self._left)
        except _OF_DAMAGE as error:
            raise Damaged(f"The checkpoint {path} is damaged") from error
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this tff-jax reads version "
                f"{VERSION}. Upgrade tff-jax."
            )
        return checkpoint

    def latest_facts(self) -> dict[str, Any]:
        """Those of the newest that this user can open, unchecked. No array is read."""
        if not os.access(self._folder, os.R_OK):
            return {}
        for number in reversed(self.numbers()):
            with (
                contextlib.suppress(OSError, *_OF_DAMAGE),
                safetensors.safe_open(self.path(number), "numpy") as file,
            ):
                return dict(json.loads(file.metadata()["tff-jax"][64:])["facts"])
        return {}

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


def pieces(array: Sliceable) -> Iterator[np.ndarray]:
    """Its rows, a few megabytes at a time."""
    if not array.shape:
        yield np.asarray(array)
        return
    step = rows_in_a_piece(array.dtype.itemsize * math.prod(array.shape[1:]))
    yield from (array[start : start + step] for start in range(0, array.shape[0], step))


def _bytes(array: Sliceable) -> Iterator[memoryview]:
    return (np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data for piece in pieces(array))


def _checksum(header: str, arrays: Mapping[str, Sliceable]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(name.encode())
        for piece in _bytes(arrays[name]):
            digest.update(piece)
    return digest.hexdigest()


def _encoded(checkpoint: Checkpoint) -> Iterator[bytes | memoryview]:
    """A safetensors file in pieces. The library would want all the arrays in memory at once."""
    arrays, index, end = checkpoint.arrays, dict[str, Any](), 0
    forms = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    header = json.dumps({"version": VERSION, "arrays": forms, "facts": checkpoint.facts})
    for name, array in arrays.items():
        start, end = end, end + array.dtype.itemsize * math.prod(array.shape)
        index[name] = {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"tff-jax": _checksum(header, arrays) + header}, **index})
    yield len(text).to_bytes(8, "little") + text.encode()
    for array in arrays.values():
        yield from _bytes(array)


@dataclasses.dataclass(frozen=True)
class _Stored:
    """An array that stays in its file. Each read opens that anew, so that none stays mapped."""

    path: Path
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        size = self.dtype.itemsize * math.prod(self.shape[1:])
        with safetensors.safe_open(self.path, "numpy") as file:
            raw = file.get_slice(self.name)[start * size : stop * size]
        return raw.view(self.dtype).reshape(stop - start, *self.shape[1:])


def _decode(path: Path, left: str | None) -> tuple[int, Checkpoint]:
    arrays: dict[str, Any] = {}
    with safetensors.safe_open(path, "numpy") as file:
        stored = file.metadata()["tff-jax"]
        header = json.loads(stored[64:])
        for name, (kind, shape) in header["arrays"].items():
            dtype, (size,) = jnp.dtype(kind), file.get_slice(name).get_shape()
            if size != dtype.itemsize * math.prod(shape):
                raise ValueError("An array has the wrong size.")
            if left and name.startswith(left) and size:
                arrays[name] = _Stored(path, name, dtype, tuple(shape))
            else:
                arrays[name] = file.get_tensor(name).view(dtype).reshape(shape)
    if stored[:64] != _checksum(stored[64:], arrays):
        raise ValueError("The checksum is wrong.")
    return header["version"], Checkpoint(arrays, header["facts"])
