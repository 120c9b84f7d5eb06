"""TFF's and FedJAX's SQLite datasets."""

import contextlib
import itertools
import sqlite3
import zlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np

from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source
from tff_jax_proto.schemas import example_pb2

_KINDS = {"texts": object, "floats": np.float32, "integers": np.int64}


@contextlib.contextmanager
def _open(source: Source) -> Iterator[tuple[sqlite3.Connection, set[str]]]:
    uri = f"{source.path.resolve().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        query = "SELECT name FROM sqlite_master WHERE type = 'table'"
        tables = {name for (name,) in database.execute(query)}
        if not tables & {"examples", "federated_data"}:
            raise ValueError(
                "Expected TFF's table `examples` or FedJAX's `federated_data`, found "
                f"{sorted(tables)}. Export another kind of database as CSV or Parquet."
            )
        yield database, tables


def splits(source: Source) -> list[str]:
    with _open(source) as (database, tables):
        if "examples" not in tables:
            return []
        table = "client_metadata" if "client_metadata" in tables else "examples"
        rows = database.execute(f"SELECT DISTINCT split_name FROM {table}")
        return sorted(name for (name,) in rows)


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    with _open(source) as (database, tables):
        if "examples" in tables:
            yield from _tff(database, source.split, "client_metadata" in tables)
        else:
            query = "SELECT client_id, data FROM federated_data ORDER BY rowid"
            for client, data in database.execute(query):
                features = msgpack.unpackb(zlib.decompress(data), ext_hook=_extension)
                yield Piece(features, [client])


def _tff(database: sqlite3.Connection, split: str | None, has_metadata: bool) -> Iterator[Piece]:
    """One scan of the table, since the files that users save have no index."""
    if has_metadata:  # It alone lists the clients that have no examples.
        query = "SELECT client_id FROM client_metadata WHERE split_name = ? ORDER BY rowid"
        yield from (Piece({}, row) for row in database.execute(query, [split]))
    query = (
        "SELECT client_id, serialized_example_proto FROM examples NOT INDEXED WHERE split_name = ?"
    )
    rows = database.execute(query, [split])
    while chunk := list(itertools.islice(rows, 512)):
        examples = [example_pb2.Example.FromString(row[1]).features.by_name for row in chunk]
        names = sorted({name for example in examples for name in example})
        features = {name: _feature(name, [each[name] for each in examples]) for name in names}
        yield Piece(features, [row[0] for row in chunk])


def _feature(name: str, features: list[Any]) -> np.ndarray:
    """Shapes aren't stored: one value becomes a scalar, and several a vector."""
    kind = next((kind for feature in features if (kind := feature.WhichOneof("kind"))), "floats")
    lists = [getattr(feature, kind).values for feature in features]
    lengths = sorted(set(map(len, lists)))
    if len(lengths) > 1:
        raise ValueError(
            f"The feature {name!r} has from {lengths[0]} to {lengths[-1]} values in an example. "
            "Pad it to one length."
        )
    array = np.array([values[:] for values in lists], _KINDS[kind])
    return array[:, 0] if lengths == [1] else array


def _extension(code: int, data: bytes) -> Any:
    """FedJAX's additions to msgpack."""
    parts = msgpack.unpackb(data, raw=True)
    if code in (1, 3):
        shape, name, buffer = parts
        return np.frombuffer(buffer, jnp.dtype(name.decode())).reshape(shape)[()]
    if code == 2:
        return complex(*parts)
    if code == 4:
        return np.array(parts[1], object).reshape(parts[0])
    raise ValueError(f"Unknown msgpack extension {code}.")
