"""Parquet, with a row for each example, as on Hugging Face."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_jax._support import checks
from tff_jax.data import _table
from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    parquet = checks.extra("pyarrow.parquet", "parquet", "Reading Parquet")
    with parquet.ParquetFile(source.path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
        client, features = options.columns(names)
        wanted, first = [*features, *([client] if client else [])], 1
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        row_bytes = sum(g.total_byte_size for g in groups) // max(file.metadata.num_rows, 1)
        size = min(_table.rows_in_a_piece(row_bytes), 4096)  # Decoding can make a row far larger.
        for batch in file.iter_batches(size, columns=wanted, use_threads=False):
            columns = {name: _array(name, batch[name], first) for name in wanted}
            yield Piece(columns, columns.pop(client).tolist() if client else [source.client])
            first += len(batch)


def _array(name: str, column: Any, first: int, per_row: int = 1) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute

    def refuse(item: int, problem: str) -> ValueError:
        return ValueError(f"Row {first + item // per_row}, column {name!r} {problem}.")

    kind = column.type
    if column.null_count:
        empty = column.is_null().index(True).as_py()
        raise refuse(empty, "is empty. Fill it in, remove the row, or ignore the column")
    if pa.types.is_dictionary(kind):
        return _array(name, column.dictionary_decode(), first, per_row)
    if isinstance(column, pa.ExtensionArray):
        array = _array(name, column.storage, first, per_row)
        return array.reshape(len(array), *getattr(kind, "shape", array.shape[1:]))
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        images = list(map(_image, column.field("bytes").to_pylist()))
        for item, image in enumerate(images):
            if image is None or image.shape != getattr(images[0], "shape", None):
                raise refuse(item, "is no readable image of the first one's size and colours")
        return np.array(images)
    if hasattr(column, "value_lengths") or pa.types.is_fixed_size_list(kind):
        lengths = pa.compute.list_value_length(column).to_numpy()
        length = int(lengths[0]) if len(lengths) else 0
        for item in np.flatnonzero(lengths != length)[:1]:
            raise refuse(item, f"has {lengths[item]} values, not {length}. Pad them to one length")
        inner = _array(name, column.flatten(), first, per_row * max(length, 1))
        return inner.reshape(len(column), length, *inner.shape[1:])
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        column = column.cast(pa.string() if pa.types.is_temporal(kind) else pa.float64())
    return column.to_numpy(zero_copy_only=False)


def _image(encoded: bytes | None) -> np.ndarray | None:
    pillow = checks.extra("PIL.Image", "parquet", "Reading images")
    try:
        with pillow.open(io.BytesIO(encoded or b"")) as image:
            return np.asarray(image.convert("RGB") if image.mode == "P" else image)
    except OSError:
        return None
