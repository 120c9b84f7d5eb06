"""A data frame of pandas, Polars or Arrow, or a dict of columns. It reads as its CSV would."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import arrow, tables
from tff_jax.data.readers.tabular.tables import Batch

_ROWS = 1 << 15


def pieces(frame: Any, source: Source, options: Options) -> Iterator[Piece]:
    columns = _columns(frame)
    whole = {str(name): values for name, values in columns}
    if len(whole) < len(columns):
        raise ValueError("Some of its columns have the same name. Give each its own.")
    lengths = {name: len(values) for name, values in whole.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Its columns must have one length, but they have {lengths}.")
    count = max(lengths.values(), default=0)

    def batches(wanted: list[str]) -> Iterator[Batch]:
        typed = {name: arrow.column_of(whole[name]) for name in wanted}
        for start in range(0, count, _ROWS):
            rows = np.arange(start, min(start + _ROWS, count))
            yield Batch(rows + 1, {name: x[start : start + _ROWS] for name, x in typed.items()})

    return tables.pieces(tables.Table(list(whole), batches), source, options)


def _columns(frame: Any) -> list[tuple[Any, Any]]:
    if not hasattr(frame, "items"):
        table = pa.table(frame)
        return list(zip(table.column_names, table.columns))
    # pandas may hold the client or an id in its index.
    levels = [name for name in getattr(getattr(frame, "index", None), "names", ()) if name]
    indexes = [(name, frame.index.get_level_values(name)) for name in levels if name not in frame]
    return [*indexes, *frame.items()]
