"""Finds the words that name a split, in the name of a file, an array or a sheet."""

import re
from typing import NamedTuple

_SPLITS = {
    **dict.fromkeys(["training", "train"], "train"),
    **dict.fromkeys(["testing", "test", "t10k"], "test"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
}
_ANY = "|".join(_SPLITS)
_WORD = re.compile(
    rf"(?<![^\W_])(?i:{_ANY})(?![^\W_])"  # By itself, as in my_train.
    rf"|(?:{_ANY.title()})(?![a-z\d])"  # With a capital, as in NETTrain.
    rf"|^(?:{_ANY})(?=[A-Z])"  # Before a capital, as in trainSet.
)


class Mention(NamedTuple):
    split: str | None  # "train", "test" or "validation", if the name mentions one.
    rest: str  # The name without that word.


def split_in(name: str) -> Mention:
    """Returns the split that a name such as `X_train` mentions last. The rest is in lower case."""
    words = re.findall("[a-z0-9]+", name.lower())
    places = [place for place, word in enumerate(words) if word in _SPLITS]
    if not places:
        return Mention(None, name)
    word = words.pop(places[-1])
    return Mention(_SPLITS[word], "_".join(words))


def split_in_file(name: str) -> Mention:
    """Does what `split_in` does, but the rest keeps its spelling, since it may be a client's id."""
    matches = list(_WORD.finditer(name))
    if not matches:
        return Mention(None, name)
    word = matches[-1]
    before = name[: word.start()]
    after = name[word.end() :]
    rest = before.rstrip("_-. ") + after if before else after.lstrip("_-. ")
    return Mention(_SPLITS[word[0].lower()], rest.removeprefix("split="))
