"""A data frame of pandas, Polars or Arrow. It reads as its CSV would."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tff_jax.data._dataset import Piece
from tff_jax.data.readers import arrow, tables
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tables import Batch

_ROWS = 1 << 15


def pieces(frame: Any, source: Source, options: Options) -> Iterator[Piece]:
    is_pandas = hasattr(frame, "iloc")
    if not is_pandas:
        frame = pa.table(frame)
    elif any(frame.index.names):  # Such as the client, or an id.
        frame = frame.reset_index([name for name in frame.index.names if name not in frame])
    given = list(frame.columns) if is_pandas else frame.column_names
    labels = {str(label): label for label in given}
    if len(labels) < len(given):
        raise ValueError("Some of its columns have the same name. Give each its own.")

    def batches(wanted: list[str]) -> Iterator[Batch]:
        whole = {name: frame[labels[name]] for name in wanted}
        columns = {
            n: arrow.column_of(x) if is_pandas else x.combine_chunks() for n, x in whole.items()
        }
        for start in range(0, len(frame), _ROWS):
            rows = np.arange(start, min(start + _ROWS, len(frame)))
            yield Batch(rows + 1, {name: x[start : start + _ROWS] for name, x in columns.items()})

    return tables.pieces(tables.Table(list(labels), batches), source, options)
