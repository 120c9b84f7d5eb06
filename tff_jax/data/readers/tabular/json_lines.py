"""JSON Lines: an object for each example, on a line of its own."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_jax.data._dataset import Piece
from tff_jax.data.readers import text
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import arrow, tables
from tff_jax.data.readers.tabular.tables import Batch

_CHARACTERS = 1 << 22


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    def chunks() -> Iterator[dict[int, dict[str, Any]]]:
        with text.open_text(source.path, options.encoding) as file:
            first = 1
            while lines := file.readlines(_CHARACTERS):
                yield {n: _record(n, line) for n, line in enumerate(lines, first) if line.strip()}
                first += len(lines)

    def batches(wanted: list[str]) -> Iterator[Batch]:
        for chunk in filter(None, chunks()):
            columns = {n: arrow.column_of([row.get(n) for row in chunk.values()]) for n in wanted}
            yield Batch(np.array(list(chunk)), columns)

    # A line may leave out what it has no value for, so any of them may bring a new column.
    names = {name: None for chunk in chunks() for row in chunk.values() for name in row}
    return tables.pieces(tables.Table(list(names), batches), source, options)


def _record(number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"Line {number} is damaged, or is not JSON: {error.msg}.") from None
    if not isinstance(record, dict):
        raise ValueError(f'Line {number} must be an object, such as {{"age": 31, "label": "no"}}.')
    return record
