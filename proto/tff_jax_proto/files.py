"""Saved computations: a header with a version and a checksum, then the proto."""

import contextlib
import errno
import hashlib
import os
import secrets
import stat
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import federated_language as fl
import numpy as np
from federated_language.proto import computation_pb2 as pb
from google.protobuf import message

from tff_jax_proto import attachments, structs
from tff_jax_proto.attachments import Attachment

VERSION = 2
_PLAIN_VERSION = 1  # A file without attachments is written as this, which older readers take too.
MAX_BYTES = 2**31 - 1  # Protobuf's own limit.
TOO_DEEP = (
    "it is nested past protobuf's limit of 100 levels, which about 14 federated computations "
    "inside one another reach, or deep containers. Compose with plain Python functions, or "
    "flatten the containers."
)

# As in PNG, the first byte is not text, and the line ends show a transfer in text mode.
_NAME = b"TFFJAX"
_MAGIC = b"\x89" + _NAME + b"\r\n\x1a\n\x00"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sIQ32s")  # Magic, version, length, SHA-256.
_OTHER_FORMATS = {
    b"\x1f\x8b": "a gzip archive; decompress it first",
    b"PK\x03\x04": "a zip archive; extract it first",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
# These name an open stream, even if the shell has sent that to a file.
_STREAMS = "/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"


class Saved(NamedTuple):
    """What a file holds: a computation, and perhaps an argument that is attached to it."""

    proto: pb.Computation
    argument: list[np.ndarray] | None = None  # Its tensors, if the file has them too.


def write(
    proto: pb.Computation, path: str | os.PathLike[str], argument: Sequence[Attachment] = ()
) -> None:
    """Replaces `path` in one step, with a file that `read` accepts."""
    try:
        body = proto.SerializeToString(deterministic=True)
        pb.Computation.FromString(body)
    except message.Error as error:
        raise ValueError(f"Can't save the computation: it is over 2 GiB, or {TOO_DEEP}") from error
    version = _PLAIN_VERSION
    if argument:
        version = VERSION
        body = attachments.index(argument) + body
    header = _HEADER.pack(_MAGIC, version, len(body), hashlib.sha256(body).digest())
    arrays = [attachment.content for attachment in argument if not attachment.place]
    write_pieces(Path(path), [header, body, *arrays])


def write_atomically(path: Path, *parts: bytes, is_secret: bool = False) -> None:
    """As `write_pieces`, for parts that are given one by one."""
    write_pieces(path, parts, is_secret=is_secret)


def write_pieces(
    path: Path, parts: Iterable[bytes | memoryview], *, is_secret: bool = False
) -> None:
    """Replaces a file in one step. A pipe or a terminal is written into, and stays what it is."""
    if is_stream(path) and not is_secret:
        _write_into(path, parts)
        return
    with replacing(path, is_secret=is_secret) as temporary, open(temporary, "wb") as file:
        file.writelines(parts)


def is_stream(path: Path) -> bool:
    """Whether a path names something to write into, such as a pipe, and no file to replace."""
    return path.is_fifo() or path.is_char_device() or os.path.abspath(path).startswith(_STREAMS)


def _write_into(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Writes into a pipe, a terminal or another open stream."""
    try:
        # Without O_NONBLOCK, a pipe that nothing reads would hold the program forever.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_NONBLOCK", 0))
    except OSError as error:
        if error.errno != errno.ENXIO or not path.is_fifo():
            raise
        raise OSError(
            f"Can't write {path}: it is a pipe that nothing reads. Start its reader first, or "
            "give a file name."
        ) from None
    with open(descriptor, "wb") as stream:
        if path.is_fifo() or stream.isatty():
            os.set_blocking(descriptor, True)
        stream.writelines(parts)


@contextlib.contextmanager
def replacing(path: Path, *, is_secret: bool = False) -> Iterator[Path]:
    """Gives a file to write, which replaces `path` in one step once it is on the disk.

    It keeps the permissions of the file that it replaces. Only its owner can ever read a secret.
    """
    if path.is_dir():
        raise IsADirectoryError(f"Can't write {path}: it is a folder. Give a file name.")
    if path.exists() and not path.is_file():
        raise OSError(f"Can't write {path}: it is a pipe, a socket or a device. Give a file name.")
    target = path.resolve()  # Through a symbolic link, not over it.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Can't write {path}: the folder {path.parent} does not exist.")
    temporary = target.with_name(f".tff-jax-{secrets.token_hex(8)}.tmp")
    try:
        temporary.touch(0o600 if is_secret else 0o666, exist_ok=False)
        keeps_mode = target.exists() and not is_secret
        mode = stat.S_IMODE((target if keeps_mode else temporary).stat().st_mode)
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        if stat.S_IMODE(temporary.stat().st_mode) != mode:
            temporary.chmod(mode)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def read(
    path: str | os.PathLike[str], keep: Callable[[np.ndarray], np.ndarray] = np.array
) -> Saved:
    """Reads a file from `write`, or a bare `Computation` proto. `keep` copies each tensor."""
    limit = MAX_BYTES + _HEADER.size
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
        magic, version, length, _ = _HEADER.unpack(header.ljust(_HEADER.size))
        if magic == _MAGIC and version == VERSION:
            index, _, body = _checked_body(header + file.read(min(length, limit))).partition(b"\n")
            proto = _parse(body, "The computation in it is damaged")
            parameter = structs.member(fl.Type.from_proto(proto.type).parameter)
            folder = Path(path).resolve().parent
            arrays = attachments.read(index, structs.leaf_types(parameter), file, folder)
            return Saved(proto, [keep(array) for array in arrays])

        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise ValueError(f"It has {size:,} bytes, and a computation can have at most 2 GiB.")
        return Saved(_parse_whole(header + file.read(size or limit)))  # A pipe reports no size.


def _parse_whole(data: bytes) -> pb.Computation:
    """Parses a file without attachments, or says what else the file seems to be."""
    if not data:
        raise ValueError("The file is empty.")
    if data.startswith(_MAGIC) or _MAGIC.startswith(data):
        return _parse(_checked_body(data), "The computation in it is damaged")
    if _NAME in data[: 2 * len(_MAGIC)]:
        raise ValueError(
            "The file's header was altered, as by a text editor or a transfer in text mode. "
            "Copy it again, as binary."
        )
    for start, description in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise ValueError(f"It is {description}.")
    return _parse(data, "It is neither a file from tff_jax.save nor a whole TFF Computation proto")


def _checked_body(data: bytes) -> bytes:
    """Returns what follows the header, once its version, length and checksum are checked."""
    if len(data) < _HEADER.size:
        raise ValueError("The file is truncated: it ends within its header. Copy or save it again.")
    _, version, length, checksum = _HEADER.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"The file has format version {version}, and this tff-jax reads version {VERSION}. "
            "Upgrade tff-jax."
        )
    body = data[_HEADER.size :]
    if len(body) != length:
        problem = "is truncated" if len(body) < length else "was altered"
        raise ValueError(
            f"The file {problem}: expected {length:,} bytes after the header, found {len(body):,}. "
            "Copy or save it again."
        )
    if hashlib.sha256(body).digest() != checksum:
        raise ValueError("The file was altered: its checksum is wrong. Copy or save it again.")
    return body


def _parse(body: bytes, problem: str) -> pb.Computation:
    """Parses a whole computation. If there is none, the error begins with `problem`."""
    try:
        proto = pb.Computation.FromString(body)
    except message.DecodeError as error:
        raise ValueError(f"{problem}, or {TOO_DEEP}") from error
    if not proto.type.HasField("function") or proto.WhichOneof("computation") is None:
        raise ValueError(f"{problem}.")
    return proto
