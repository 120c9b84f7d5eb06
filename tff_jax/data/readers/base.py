"""What all readers share: their inputs, and how names of columns and splits are understood."""

import dataclasses
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from tff_jax._support import checks
from tff_jax.data._dataset import NOBODY

CLIENT_NAMES = ["client", "client_id", "client_ids", "writer_id", "character_id", "user", "user_id"]
LABEL_NAMES = ["label", "labels", "target", "targets", "class", "character", "y"]
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
}


@dataclasses.dataclass(frozen=True)
class Source:
    path: Path  # Decompressed, if it was not plain.
    name: Path  # As the user knows it.
    split: str | None = None  # Within the file.
    client: str | int = NOBODY  # Who has the examples if the file does not say.


@dataclasses.dataclass(frozen=True)
class Options:
    client_column: str | None = None
    label_column: str | None = None
    ignore_columns: Sequence[str] = ()
    text_columns: Sequence[str] = ()
    encoding: str | None = None
    decimal: str | None = None

    def columns(self, names: Collection[str]) -> tuple[str | None, list[str]]:
        """The client column, and the features to read."""
        ignored = {find(name, names) for name in self.ignore_columns}
        if self.client_column is not None:
            client: str | None = find(self.client_column, names)
        else:
            label = self.label_column and find(self.label_column, names)
            client = guess(CLIENT_NAMES, [n for n in names if n not in ignored and n != label])
        return client, [name for name in names if name != client and name not in ignored]


def tidy(text: str) -> str:
    """Without invisible characters and stray spaces, and with accents in one form."""
    visible = re.sub("[\ufeff\u200b\x1a]", "", unicodedata.normalize("NFC", text))
    return " ".join(visible.split())


def key(name: str) -> str:
    return re.sub("[ _-]", "", tidy(name).casefold())


def guess(likely: Iterable[str], names: Collection[str]) -> str | None:
    by_key = {key(name): name for name in reversed(list(names))}
    return next((by_key[key(name)] for name in likely if key(name) in by_key), None)


def find(wanted: str, names: Collection[str]) -> str:
    """The one of `names` that `wanted` means, whatever its case and spacing."""
    exact = [name for name in (wanted, tidy(wanted).lower()) if name in names]
    found = exact[0] if exact else guess([wanted], names)
    if found is None:
        raise ValueError(f"There is no column {wanted!r}. {checks.choices(wanted, names)}")
    return found


def label_column(given: str | None, names: Collection[str]) -> str | None:
    return guess(LABEL_NAMES, names) if given is None else find(given, names)


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name such as `x_train` mentions last, and the rest of the name."""
    words = re.findall("[a-z0-9]+", name.lower())
    places = [place for place, word in enumerate(words) if word in _SPLITS]
    if not places:
        return None, name
    return _SPLITS[words.pop(places[-1])], "_".join(words)
