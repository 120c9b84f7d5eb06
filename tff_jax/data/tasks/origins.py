"""Where a task's examples are in its source, so that a run can store its split as row numbers."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_jax.data._dataset import ClientId, FederatedData, rows_of
from tff_jax.data._table import Rows, Table

Json = dict[str, Any]

_SAMPLED_ROWS = 100


class SourceChanged(ValueError):
    """A source is not what it was when a run began. The message says in which way."""


class Fingerprint(NamedTuple):
    """Recognizes one split of a source. Each digest covers many rows together."""

    rows: int
    layout: str  # A digest of the clients' ids, and of which rows each has.
    sample: str  # A digest of the cells of up to 100 rows.


class Part(NamedTuple):
    """One split of a source, as it was read: its training split, or its own test set."""

    fingerprint: Fingerprint
    client_ids: Sequence[ClientId]


class Located(NamedTuple):
    """Some examples, as rows of a source."""

    part: int  # 0 for the source's training split, and 1 for its test set.
    rows: np.ndarray


class Origins(NamedTuple):
    """How a task was loaded, and from which rows.

    Attributes:
        arguments: Those of `load`, as JSON.
        parts: The source's training split, and its test set if it has one.
        tables: For each table of encoded examples, the source's row behind each of its rows.
    """

    arguments: Json
    parts: list[Part]
    tables: dict[Table, Located]

    def locate(self, data: FederatedData) -> Located:
        """Returns the source's rows of a set whose table is one of `tables`."""
        rows = rows_of(data)
        whole = self.tables[rows.table]
        return Located(whole.part, whole.rows[rows.numbers])


def part_of(data: FederatedData) -> Part:
    """Describes one split of a source, as it was read."""
    numbers = rows_of(data).numbers
    layout = hashlib.sha256(ascii(data.ids).encode())
    layout.update(data.sizes.astype("<i4").tobytes())
    layout.update(numbers.astype("<i4").tobytes())
    fingerprint = Fingerprint(len(numbers), layout.hexdigest()[:16], sample_digest(data))
    return Part(fingerprint, data.ids)


def sample_digest(data: FederatedData) -> str:
    """Recognizes a source under any name, by its size and some of its rows."""
    rows = rows_of(data).as_stored()
    count = len(rows.numbers)
    sample = rows.at(slice(None, None, count // _SAMPLED_ROWS + 1))
    digest = hashlib.sha256(str(count).encode())
    for values in sample.read().values():
        is_text = values.dtype == object
        digest.update(ascii(values.tolist()).encode() if is_text else values.tobytes())
    return digest.hexdigest()[:16]


def source_rows(raw: Rows, encoded: Rows) -> np.ndarray:
    """Returns the source's row behind each row of the table that `raw` was encoded into."""
    rows = np.empty(len(encoded.numbers), np.int32)
    rows[encoded.numbers] = raw.numbers
    return rows
