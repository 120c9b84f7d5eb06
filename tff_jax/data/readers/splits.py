"""The words that name a split."""

import re

_SPLITS = {
    **dict.fromkeys(["training", "train"], "train"),
    **dict.fromkeys(["testing", "test", "t10k"], "test"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
}
_ANY = "|".join(_SPLITS)
# A word by itself, or inside a name such as NETTrain.
_WORD = re.compile(
    rf"(?<![^\W_])(?i:{_ANY})(?![^\W_])|(?:{_ANY.title()})(?![a-z\d])|^(?:{_ANY})(?=[A-Z])"
)


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name such as `x_train` mentions last, and the other words of the name."""
    words = re.findall("[a-z0-9]+", name.lower())
    places = [place for place, word in enumerate(words) if word in _SPLITS]
    if not places:
        return None, name
    return _SPLITS[words.pop(places[-1])], "_".join(words)


def split_in_file(name: str) -> tuple[str | None, str]:
    """As `split_in`, but the rest keeps its spelling, since it may be a client's id."""
    found = list(_WORD.finditer(name))
    if not found:
        return None, name
    before, after = name[: found[-1].start()], name[found[-1].end() :]
    rest = before.rstrip("_-. ") + after if before else after.lstrip("_-. ")
    return _SPLITS[found[-1][0].lower()], rest.removeprefix("split=")
