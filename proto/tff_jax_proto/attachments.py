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
    """An array that is saved with a computation."""

    content: memoryview
    sha256: str
    place: Place | None = None  # Without one, it follows the proto.


def index(attachments: Sequence[Attachment]) -> bytes:
    """Returns the line of JSON that gives each attachment's checksum and place."""
    entries = []
    for attachment in attachments:
        entry = {"sha256": attachment.sha256}
        if attachment.place:
            entry |= attachment.place._asdict()
        entries.append(entry)
    return json.dumps(entries).encode() + b"\n"


def read(
    line: bytes, types: Sequence[fl.TensorType], file: BinaryIO, folder: Path
) -> Iterator[np.ndarray]:
    """Yields the checked arrays of the index `line`. `file` must be just past the proto."""
    entries = json.loads(line)
    if len(entries) != len(types):
        raise ValueError("Its arrays don't match its type. Save it again.")
    for entry, tensor in zip(entries, types):
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        content = _read_elsewhere(entry, folder) if "file" in entry else _read_next(file, size)
        if len(content) != size or hashlib.sha256(content).hexdigest() != entry["sha256"]:
            where = entry.get("file", "The file")
            raise ValueError(f"{where} was altered or is truncated. Copy or save it again.")
        yield np.frombuffer(content, tensor.dtype).reshape(tensor.shape)
    if file.read(1):
        raise ValueError("The file was altered: it goes on past its end. Copy or save it again.")


def _read_next(file: BinaryIO, size: int) -> bytearray:
    """Reads up to `size` bytes in pieces, so that a false size takes no memory."""
    content = bytearray()
    while piece := file.read(min(size - len(content), _PIECE_BYTES)):
        content += piece
    return content


def _read_elsewhere(entry: Mapping[str, str], folder: Path) -> memoryview:
    """Reads an array's bytes from a safetensors file."""
    path = folder / Path(entry["file"]).name  # Only its name, so that it can't leave the folder.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(entry["name"]).reshape(-1).view(np.uint8).data
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"Its frozen weights are in {path}, which can't be read ({error}). Keep the two files "
            "together."
        ) from None
