"""What the paths of a folder's tables or images say of their splits, clients and classes."""

import collections
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tff_jax.data._dataset import NOBODY
from tff_jax.data.readers.base import Known
from tff_jax.data.readers.splits import split_in, split_in_file

_SHARD = re.compile(r"(.*\d+-of-\d+.*|part[-._]\d.*)\.parquet")
_NO_ONE = ["", "set", "data", "dataset"]  # What a name such as `test_set` has beside its split.


class File(NamedTuple):
    path: Path
    split: str | None = None
    client: str | int = NOBODY
    constants: Sequence[tuple[str, str]] = ()


def plain_name(path: Path) -> str:
    return re.sub(r"\.(gz|xz|lzma|bz2)$", "", path.name, flags=re.IGNORECASE)


def stem(path: Path) -> str:
    name = plain_name(path)
    return name if name.lower().endswith((".train", ".test")) else name.rpartition(".")[0]


class _Name(NamedTuple):
    """A file's path within the dataset's folder."""

    parts: tuple[str, ...]
    split: str | None  # That it mentions.
    rest: tuple[str, ...]  # Its parts without that.
    is_plain: bool  # A folder or the file is named after that split and nothing else.
    constants: list[tuple[str, str]]


def _name(parts: Sequence[str]) -> _Name:
    *folders, last = parts
    pairs = [tuple(map(urllib.parse.unquote, x.split("=", 1))) for x in folders if "=" in x]
    constants = [(name, x.replace("__HIVE_DEFAULT_PARTITION__", "")) for name, x in pairs]
    constants = [pair for pair in constants if pair[0] != "split" or not split_in(pair[1])[0]]
    parts = [x for x in folders if "=" not in x or x.startswith("split=")] + [last]
    found = [(place, *split_in_file(part)) for place, part in enumerate(parts)]
    mentions = [each for each in found if each[1]]
    plain = [each for each in mentions if each[2].lower() in _NO_ONE]
    if not mentions:
        return _Name(tuple(parts), None, tuple(parts), False, constants)
    plain.sort(key=lambda each: each[1] == "validation")  # In dev/train, dev is a client.
    place, split, rest = plain[0] if plain else mentions[-1]
    others = [*parts[:place], *[rest] * (not plain), *parts[place + 1 :]]
    return _Name(tuple(parts), split, tuple(others), bool(plain), constants)


def of_tables(root: Path, paths: list[Path], known: Known) -> list[File]:
    names = {path: _name([*path.relative_to(root).parent.parts, stem(path)]) for path in paths}
    names = _with_true_splits(_without_repeated_words(names))
    mentioned = {name.split for name in names.values()}
    if {None, "train"} <= mentioned:  # Those may hold the test rows too.
        unread = [path for path, name in names.items() if not name.split]
        names = {path: name for path, name in names.items() if name.split}
        known.note(
            f"{', '.join(map(str, unread[:3]))}{' and others' * (len(unread) > 3)} went unread, "
            "since other files there are named for training and testing. To read a file, give "
            "its name one of those words."
        )
    are_shards = all(
        _SHARD.fullmatch(path.name) or (name.constants and path.suffix == ".parquet")
        for path, name in names.items()
    )
    whole = {path: name.rest[:-1] if are_shards else name.rest for path, name in names.items()}
    for path, name in names.items():
        if name.constants and not are_shards:
            whole[path] = (*(f"{column}={value}" for column, value in name.constants), *name.rest)
    ids = _ids(set(whole.values()))
    if len({name.split for name in names.values()}) == len(names):  # A file for each split.
        ids = dict.fromkeys(ids, NOBODY)
    return [File(path, n.split, ids[whole[path]], n.constants) for path, n in names.items()]


def _without_repeated_words(names: dict[Path, _Name]) -> dict[Path, _Name]:
    """So that train/a_train and test/a_test are one client's."""
    stems = {p: split_in_file(name.rest[-1]) for p, name in names.items() if name.rest}
    if not all(split and split == names[path].split for path, (split, _) in stems.items()):
        return names
    return names | {
        path: names[path]._replace(rest=(*names[path].rest[:-1], rest))
        for path, (_, rest) in stems.items()
    }


def _with_true_splits(names: dict[Path, _Name]) -> dict[Path, _Name]:
    """A client may be called Dev, or Train Station."""
    mentioned = {name.split for name in names.values()}
    are_distinct = len({name.rest for name in names.values()}) == len(names)
    is_one_split = len(mentioned) == 1 and (
        are_distinct or any(n.constants for n in names.values())
    )
    if None not in mentioned and ("train" in mentioned or is_one_split):
        return names
    splits = collections.defaultdict(set)
    for name in names.values():
        splits[name.rest].add(name.split)
        splits[name.parts].add(None)
    plain = {name.split for name in names.values() if name.is_plain}

    def is_true(name: _Name) -> bool:
        if name.is_plain and (name.split == "test" or ("train" in plain and len(plain) > 1)):
            return True
        return bool(name.rest) and len(splits[name.rest]) > 1

    return {
        path: name if is_true(name) else name._replace(split=None, rest=name.parts)
        for path, name in names.items()
    }


def _ids(names: set[tuple[str, ...]]) -> dict[tuple[str, ...], str | int]:
    """The files' own names if those differ, else their folders', else their paths."""
    owned = [name for name in names if name]
    for part in slice(-1, None), slice(-2, -1), slice(None):
        ids: dict[tuple[str, ...], str | int] = {name: "/".join(name[part]) for name in owned}
        if len(set(ids.values()) - {""}) == len(owned):
            break
    return dict.fromkeys(names, NOBODY) | (ids if len(owned) > 1 else {})


def of_images(root: Path, paths: list[Path]) -> list[File]:
    """An image's folder is its class, and any folders above that are its client."""
    names = {path.parent: _name([*path.relative_to(root).parent.parts, ""]) for path in paths}
    is_split = all(name.is_plain for name in names.values())  # Otherwise a class may be trains.
    rests = {folder: (name.rest if is_split else name.parts)[:-1] for folder, name in names.items()}
    ids = _ids({rest[:-1] for rest in rests.values()})

    def file(path: Path) -> File:
        rest, split = rests[path.parent], names[path.parent].split if is_split else None
        return File(path, split, ids[rest[:-1]], [("label", "".join(rest[-1:]))])

    return list(map(file, paths))
