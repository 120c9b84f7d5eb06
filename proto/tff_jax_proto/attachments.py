"""The arrays of a saved computation that are outside its proto. docs/format.md specifies them."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import federated_language as fl
import numpy as np
import safetensors

_PIECE_BYTES = 8 << 20


class Place(NamedTuple):
    """An array in a safetensors file that is in the computation's folder."""

    file: str
    name: str


class Attachment(NamedTuple):
    content: memoryview
    sha256: str
    place: Place | None = None  # Without one, it follows the proto.


def index(attachments: Sequence[Attachment]) -> bytes:
    """One line."""
    entries = [{"sha256": x.sha256, **(x.place._asdict() if x.place else {})} for x in attachments]
    return json.dumps(entries).encode() + b"\n"


def read(
    line: bytes, types: Sequence[fl.TensorType], file: BinaryIO, folder: Path
) -> Iterator[np.ndarray]:
    """One at a time, from where the proto ended in `file`."""
    entries = json.loads(line)
    if len(entries) != len(types):
        raise ValueError("Its arrays don't match its type. Save it again.")
    for entry, each in zip(entries, types):
        size = math.prod(each.shape) * each.dtype.itemsize
        content = _elsewhere(entry, folder) if "file" in entry else _next(file, size)
        if len(content) != size or hashlib.sha256(content).hexdigest() != entry["sha256"]:
            where = entry.get("file", "The file")
            raise ValueError(f"{where} was altered or is truncated. Copy or save it again.")
        yield np.frombuffer(content, each.dtype).reshape(each.shape)
    if file.read(1):
        raise ValueError("The file was altered: it goes on past its end. Copy or save it again.")


def _next(file: BinaryIO, size: int) -> bytearray:
    """In pieces, so that a size that the file doesn't have takes no memory."""
    content = bytearray()
    while piece := file.read(min(size - len(content), _PIECE_BYTES)):
        content += piece
    return content


def _elsewhere(entry: Mapping[str, str], folder: Path) -> memoryview:
    path = folder / Path(entry["file"]).name
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(entry["name"]).reshape(-1).view(np.uint8).data
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"Its frozen weights are in {path}, which can't be read ({error}). Keep the two files "
            "together."
        ) from None
