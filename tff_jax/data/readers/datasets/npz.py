"""NumPy's `.npz`, with an array for each feature. Names such as `x_train` give the split."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.datasets import arrays
from tff_jax.data.readers.splits import split_in


def _members(archive: zipfile.ZipFile) -> dict[str, tuple[str | None, str]]:
    """The split and the feature of each member."""
    names = archive.namelist()
    if not names or not all(name.endswith(".npy") for name in names):
        raise ValueError("It is a zip archive and no .npz; extract it first.")
    return {name: split_in(name.removesuffix(".npy")) for name in names}


def splits(source: Source) -> list[str]:
    with zipfile.ZipFile(source.path) as archive:
        members = _members(archive).values()
    named = {split for split, _ in members}
    # Arrays that name no split, beside `x_test`, are the training split.
    return sorted({split or "train" for split in named} if any(named) else ())


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    with zipfile.ZipFile(source.path) as archive, contextlib.ExitStack() as stack:
        members = _members(archive)
        own = {feature: m for m, (split, feature) in members.items() if split == source.split}
        own = own or {feature: m for m, (split, feature) in members.items() if split is None}
        client, features = options.columns(list(own))
        options.known.present.update(features)
        names = [*features, *filter(None, [client])]
        streams = {n: _stream(n, stack.enter_context(archive.open(own[n]))) for n in names}
        for piece in arrays.together({n: s for n, s in streams.items() if s.shape}):
            yield Piece(piece, piece.pop(client).tolist() if client else [source.client])


def _stream(name: str, file: IO[bytes]) -> arrays.Stream:
    is_first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise ValueError(
            f"The array {name!r} holds Python objects, which would have to be unpickled. Save it "
            "as numbers, or as text with astype(str)."
        )
    if is_fortran:  # Its rows aren't stored one after another, so it is read whole.
        file = io.BytesIO(np.frombuffer(file.read(), dtype).reshape(shape, order="F").tobytes())
    return arrays.Stream(file, dtype, shape)
