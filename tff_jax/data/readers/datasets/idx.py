"""Reads IDX, the format of MNIST: a file of images and a file of labels."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from tff_jax.data._dataset import NOBODY, Piece
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.datasets import arrays

SUFFIX = "-ubyte"
_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def is_idx(head: bytes) -> bool:
    """Whether a file begins with two zero bytes and the code of a dtype."""
    return len(head) > 2 and head[:2] == b"\0\0" and head[2] in _DTYPES


def pieces_of_all(sources: Sequence[Source], options: Options) -> Iterator[Piece]:
    with contextlib.ExitStack() as stack:
        streams = [_stream(stack.enter_context(open(source.path, "rb"))) for source in sources]
        named = {"y" if len(stream.shape) == 1 else "x": stream for stream in streams}
        if len(streams) != 2 or len(named) != 2:
            raise ValueError(
                "A split in IDX needs one file of images and one of labels, found "
                f"{[source.name.name for source in sources]}. Give a folder with one such dataset."
            )
        for features in arrays.together(dict(sorted(named.items()))):
            yield Piece(features, [NOBODY])
        has_more_bytes = any(stream.file.read(1) for stream in streams)
        if has_more_bytes and not options.conventions.allows_trailing_bytes:
            raise ValueError(
                "It has more bytes than its header says, so its images would be cut wrongly. "
                "Download or write it again."
            )


def _stream(file: IO[bytes]) -> arrays.Stream:
    """Reads a file's header, and returns the stream of its rows."""
    _, code, rank = struct.unpack(">HBB", file.read(4))
    shape = struct.unpack(f">{rank}I", file.read(4 * rank))
    return arrays.Stream(file, np.dtype(_DTYPES[code]), shape)
