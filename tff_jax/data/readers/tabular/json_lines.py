"""Reads JSON Lines: an object for each example, on a line of its own."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_jax.data._dataset import Piece
from tff_jax.data.readers import text
from tff_jax.data.readers.base import Options, Source
from tff_jax.data.readers.tabular import arrow, tables
from tff_jax.data.readers.tabular.tables import Batch

_BATCH_CHARACTERS = 1 << 22

Record = dict[str, Any]


def pieces(source: Source, options: Options) -> Iterator[Piece]:
    def batches(wanted: list[str]) -> Iterator[Batch]:
        for records in _chunks(source, options):
            columns = {
                name: arrow.column_of([record.get(name) for record in records.values()])
                for name in wanted
            }
            yield Batch(np.array(list(records)), columns)

    # A line may leave out what it has no value for, so a first pass gathers the names of all.
    names = dict.fromkeys(
        name for records in _chunks(source, options) for row in records.values() for name in row
    )
    return tables.pieces(tables.Table(list(names), batches), source, options)


def _chunks(source: Source, options: Options) -> Iterator[dict[int, Record]]:
    """Yields some of the records at a time, by the numbers of their lines."""
    with text.open_text(source.path, options.encoding) as file:
        first = 1
        while lines := file.readlines(_BATCH_CHARACTERS):
            records = {n: _record(n, line) for n, line in enumerate(lines, first) if line.strip()}
            if records:
                yield records
            first += len(lines)


def _record(number: int, line: str) -> Record:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"Line {number} is damaged, or is not JSON: {error.msg}.") from None
    if not isinstance(record, dict):
        raise ValueError(f'Line {number} must be an object, such as {{"age": 31, "label": "no"}}.')
    return record
