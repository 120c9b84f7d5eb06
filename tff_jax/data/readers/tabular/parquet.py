"""Parquet, with a row for each example, as on Hugging Face."""

from collections.abc import Iterator

import numpy as np
import pyarrow.parquet

from tff_jax.data import _table
from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import tables
from tff_jax.data.readers.tabular.tables import Batch


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    with pyarrow.parquet.ParquetFile(source.path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        row_bytes = sum(g.total_byte_size for g in groups) // max(file.metadata.num_rows, 1)
        size = min(_table.rows_in_a_piece(row_bytes), 4096)  # Decoding can make a row far larger.

        def batches(wanted: list[str]) -> Iterator[Batch]:
            first = 1
            for batch in file.iter_batches(size, columns=wanted, use_threads=False):
                yield Batch(first + np.arange(len(batch)), {name: batch[name] for name in wanted})
                first += len(batch)

        yield from tables.pieces(tables.Table(names, batches, is_typed=True), source, options)
