"""What all readers share: their inputs, and how the names of columns are understood."""

import dataclasses
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tff_jax._support import checks
from tff_jax.data._dataset import NOBODY
from tff_jax.data._splits import VERSION

CLIENT_NAMES = ["client", "client_id", "client_ids", "writer_id", "character_id", "user", "user_id"]
LABEL_NAMES = ["label", "labels", "target", "targets", "class", "character", "y"]

Column = str | int  # A name, or a position.


@dataclasses.dataclass(frozen=True)
class Source:
    path: Path  # Decompressed, if it was not plain.
    name: Path  # As the user knows it.
    split: str | None = None  # Within the file.
    client: str | int = NOBODY  # Who has the examples if the file does not say.
    constants: Mapping[str, str] = dataclasses.field(default_factory=dict)  # From `site=A/`.


@dataclasses.dataclass
class Known:
    """What a dataset's files have shown so far. Its later files are read to match."""

    order: list[str] = dataclasses.field(default_factory=list)  # The first file's columns.
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # Of all columns, by `key`.
    features: dict[str, None] = dataclasses.field(default_factory=dict)  # Those that are read.
    present: set[str] = dataclasses.field(default_factory=set)  # In the split last read.
    is_text: dict[str, bool] = dataclasses.field(default_factory=dict)
    client: str | None = None
    has_colours: bool | None = None  # Its images.
    # The encoding, decimal mark or delimiter of a run's own data, for a file that shows none.
    habits: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # What the user should be told, in order and once each.
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    def named(self, column: Column) -> str:
        text, count = str(column), len(self.order)
        is_position = re.fullmatch(r"-?\d+", text) and text not in self.order
        return self.order[int(text)] if is_position and -count <= int(text) < count else text

    def note(self, text: str) -> None:
        self.notes[text] = None


class Conventions(NamedTuple):
    """The rules by which files are understood. A stored run keeps those that it began with.

    Attributes:
        no_number: The words, in lower case, that stand for a missing value among numbers. Among
            texts they are values like any other.
        header_by_name: Whether the header is simply the first row that has the name of a client or
            label column, or else the first full row, even if that row looks like data.
        skips_annotations: Whether units under the header, and totals and notes at the end of a
            table, are left out.
        simple_folders: Whether a folder is searched only three levels deep and for one format, and
            a word such as `test` anywhere in a path names the file's split.
        allows_trailing_bytes: Whether an IDX file may be longer than its header says.
    """

    no_number: Sequence[str] = (
        *"- ? na none -- . n.a. <na> nat unknown missing".split(),
        "\N{EN DASH}",
        "\N{EM DASH}",
    )
    header_by_name: bool = False
    skips_annotations: bool = True
    simple_folders: bool = False
    allows_trailing_bytes: bool = False


@dataclasses.dataclass(frozen=True)
class Options:
    client_column: Column | None = None
    label_column: Column | None = None
    ignore_columns: Sequence[Column] = ()
    text_columns: Sequence[Column] = ()
    encoding: str | None = None
    decimal: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    missing: Sequence[str | float] = ()
    version: int = VERSION
    only: Collection[str] | None = None  # The columns that a trained model needs.
    is_raw: bool = False  # For a pretrained model: images stay files, and texts keep their lines.
    person_column: Column | None = None
    known: Known = dataclasses.field(default_factory=Known)
    conventions: Conventions = dataclasses.field(default_factory=Conventions)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}.")
        for name in "ignore_columns", "text_columns", "missing":
            if isinstance(getattr(self, name), str | int | float):
                object.__setattr__(self, name, [getattr(self, name)])

    def columns(self, header: Sequence[str]) -> tuple[str | None, dict[str, str]]:
        """A file's client column, and the features to read, each with its name in the dataset."""
        known, names = self.known, [name for name in header if name]
        known.order = known.order or list(header)
        keys = list(map(key, names))
        are_distinct = len(set(keys)) == len(keys)
        spelled = {name: known.names.setdefault(each, name) for name, each in zip(names, keys)}
        ignored = set(self.among(self.ignore_columns, names))
        if self.client_column is None:
            others = ignored.union(self.among([self.label_column], names))
            client = guess(CLIENT_NAMES, [name for name in names if name not in others])
        elif self.only is None:
            client = find(known.named(self.client_column), names)
        else:
            client = next(iter(self.among([self.client_column], names)), None)
        known.client = known.client or client
        features = {
            name: spelled[name] if are_distinct else name
            for name in names
            if name != client and name not in ignored
        }
        only = set(features.values() if self.only is None else self.only)
        return client, {name: own for name, own in features.items() if own in only}

    def among(self, columns: Iterable[Column | None], names: Collection[str]) -> list[str]:
        """Those of `columns` that `names` has. Another file may have the rest."""
        found = (match(self.known.named(each), names) for each in columns if each is not None)
        return [name for name in found if name is not None]

    def check_columns(self) -> None:
        """That some file had each column that was named."""
        for column in *self.ignore_columns, *self.text_columns:
            find(self.known.named(column), list(self.known.names.values()))


def tidy(text: str) -> str:
    """Without invisible characters and stray spaces, and with accents in one form."""
    visible = re.sub("[\ufeff\u200b\x1a\0]", "", unicodedata.normalize("NFC", text))
    return " ".join(visible.split())


def key(name: str) -> str:
    return re.sub("[ _-]", "", tidy(name).casefold())


def guess(likely: Iterable[str], names: Collection[str]) -> str | None:
    by_key = {key(name): name for name in reversed(list(names))}
    return next((by_key[key(name)] for name in likely if key(name) in by_key), None)


def match(wanted: str, names: Collection[str]) -> str | None:
    """The one of `names` that `wanted` means, whatever its case and spacing."""
    exact = [name for name in (wanted, tidy(wanted).lower()) if name in names]
    return exact[0] if exact else guess([wanted], names)


def find(wanted: str, names: Collection[str]) -> str:
    found = match(wanted, names)
    if found is None:
        raise ValueError(f"There is no column {wanted!r}. {checks.choices(wanted, names)}")
    return found


def label_column(given: str | None, names: Collection[str]) -> str | None:
    return guess(LABEL_NAMES, names) if given is None else find(given, names)
