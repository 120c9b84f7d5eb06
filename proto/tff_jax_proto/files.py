"""Saved computations: a header with a version and a checksum, then the proto."""

import hashlib
import os
import secrets
import struct
from collections.abc import Iterable
from pathlib import Path

from federated_language.proto import computation_pb2 as pb
from google.protobuf import message

VERSION = 1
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


def write(proto: pb.Computation, path: str | os.PathLike[str]) -> None:
    """Replaces `path` in one step, with a file that `read` accepts."""
    try:
        body = proto.SerializeToString(deterministic=True)
        pb.Computation.FromString(body)
    except message.Error as error:
        raise ValueError(f"Can't save the computation: it is over 2 GiB, or {TOO_DEEP}") from error
    header = _HEADER.pack(_MAGIC, VERSION, len(body), hashlib.sha256(body).digest())
    write_atomically(Path(path), header, body)


def write_atomically(path: Path, *parts: bytes) -> None:
    write_pieces(path, parts)


def write_pieces(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Replaces `path` in one step, once all are on the disk."""
    target = path.resolve()  # Through a symbolic link, not over it.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Can't write {path}: the folder {path.parent} does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"Can't write {path}: it is a folder. Give a file name.")
    temporary = target.with_name(f".tff-jax-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> pb.Computation:
    """Reads a file from `write`, or a bare `Computation` proto."""
    limit = MAX_BYTES + _HEADER.size
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise ValueError(f"It has {size:,} bytes, and a computation can have at most 2 GiB.")
        data = file.read(size or limit)  # A pipe reports no size.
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
    try:
        proto = pb.Computation.FromString(body)
    except message.DecodeError as error:
        raise ValueError(f"{problem}, or {TOO_DEEP}") from error
    if not proto.type.HasField("function") or proto.WhichOneof("computation") is None:
        raise ValueError(f"{problem}.")
    return proto
