"""Tells the splits, clients and classes of a folder's tables or images from their paths.

A path may name a split in a folder or in a file, as `train/east.csv` and `east_train.csv` do. What
is left of it without that word tells the clients apart.
"""

import collections
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tff_jax.data._dataset import NOBODY
from tff_jax.data.readers.base import Known
from tff_jax.data.readers.compression import plain_name
from tff_jax.data.readers.splits import split_in, split_in_file

Parts = tuple[str, ...]

# The names that Hugging Face and Spark give to the pieces of one table.
_PARQUET_PIECE = re.compile(r"(.*\d+-of-\d+.*|part[-._]\d.*)\.parquet")
_FILLERS = ["", "set", "data", "dataset"]  # What a name such as `test_set` has beside its split.


class File(NamedTuple):
    """A data file, and what its path says. `base.Source` describes the fields."""

    path: Path
    split: str | None = None
    client: str | int = NOBODY
    constants: Sequence[tuple[str, str]] = ()


class _Name(NamedTuple):
    """A file's path within the dataset's folder, taken apart.

    Attributes:
        parts: Its folders and its stem, but for those in `constants`.
        split: The one that it mentions.
        rest: Its parts without that word.
        is_only_split: Whether a folder or the file is named after that split and nothing else.
        constants: The column and the value of each folder such as `site=A`.
    """

    parts: Parts
    split: str | None
    rest: Parts
    is_only_split: bool
    constants: list[tuple[str, str]]


def stem(path: Path) -> str:
    """Returns a file's name without its suffix, unless that names a split as in `adult.test`."""
    name = plain_name(path)
    return name if name.lower().endswith((".train", ".test")) else name.rpartition(".")[0]


def of_tables(root: Path, paths: list[Path], known: Known) -> list[File]:
    """Gives each table its split and its client."""
    names = {path: _parse(path.relative_to(root).parent.parts, stem(path)) for path in paths}
    names = _without_repeated_split(names)
    names = _without_false_splits(names)
    names = _without_unsplit_files(names, known)
    are_pieces = all(_is_piece_of_a_table(path, name) for path, name in names.items())
    owners = {path: _owner(name, are_pieces) for path, name in names.items()}
    ids = _client_ids(set(owners.values()))
    has_one_file_a_split = len({name.split for name in names.values()}) == len(names)
    if has_one_file_a_split:
        ids = dict.fromkeys(ids, NOBODY)
    return [
        File(path, name.split, ids[owners[path]], name.constants) for path, name in names.items()
    ]


def of_images(root: Path, paths: list[Path]) -> list[File]:
    """Gives each image its folder as its class, and any folders above that as its client."""
    folders = {path.parent for path in paths}
    names = {folder: _parse(folder.relative_to(root).parts, "") for folder in folders}
    # Unless every path has a split, a folder `train` is a class, with pictures of trains.
    has_splits = all(name.is_only_split for name in names.values())
    parts = {
        folder: (name.rest if has_splits else name.parts)[:-1] for folder, name in names.items()
    }
    ids = _client_ids({each[:-1] for each in parts.values()})
    files = []
    for path in paths:
        folder_parts = parts[path.parent]
        split = names[path.parent].split if has_splits else None
        label = folder_parts[-1] if folder_parts else ""
        files.append(File(path, split, ids[folder_parts[:-1]], [("label", label)]))
    return files


def _parse(folders: Sequence[str], file_stem: str) -> _Name:
    constants = _partition_columns(folders)
    named = [folder for folder in folders if "=" not in folder or folder.startswith("split=")]
    parts = (*named, file_stem)
    mentions = [split_in_file(part) for part in parts]
    places = [place for place, mention in enumerate(mentions) if mention.split]
    if not places:
        return _Name(parts, None, parts, False, constants)
    bare_places = [place for place in places if mentions[place].rest.lower() in _FILLERS]
    if bare_places:
        # In dev/train, dev is a client.
        place = min(bare_places, key=lambda each: mentions[each].split == "validation")
        rest = (*parts[:place], *parts[place + 1 :])
    else:
        place = places[-1]
        rest = (*parts[:place], mentions[place].rest, *parts[place + 1 :])
    return _Name(parts, mentions[place].split, rest, bool(bare_places), constants)


def _partition_columns(folders: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the column and the value of each of Hive's folders, but for such as `split=train`."""
    columns = []
    for folder in folders:
        if "=" not in folder:
            continue
        column, value = map(urllib.parse.unquote, folder.split("=", 1))
        value = value.replace("__HIVE_DEFAULT_PARTITION__", "")
        if column != "split" or not split_in(value).split:
            columns.append((column, value))
    return columns


def _without_repeated_split(names: dict[Path, _Name]) -> dict[Path, _Name]:
    """Makes train/a_train and test/a_test one client's, if all the files repeat their split."""
    repeats = {path: split_in_file(name.rest[-1]) for path, name in names.items() if name.rest}
    if not all(again.split and again.split == names[p].split for p, again in repeats.items()):
        return names
    return names | {
        path: names[path]._replace(rest=(*names[path].rest[:-1], again.rest))
        for path, again in repeats.items()
    }


def _without_false_splits(names: dict[Path, _Name]) -> dict[Path, _Name]:
    """Takes a split's word for a part of a client's name where it is one, as in Train Station."""
    mentioned = {name.split for name in names.values()}
    are_distinct = len({name.rest for name in names.values()}) == len(names)
    has_constants = any(name.constants for name in names.values())
    is_one_split = len(mentioned) == 1 and (are_distinct or has_constants)
    if None not in mentioned and ("train" in mentioned or is_one_split):
        return names

    splits_by_client = collections.defaultdict(set)
    for name in names.values():
        splits_by_client[name.rest].add(name.split)
        splits_by_client[name.parts].add(None)
    bare_splits = {name.split for name in names.values() if name.is_only_split}
    has_train_and_another = "train" in bare_splits and len(bare_splits) > 1

    def is_true_split(name: _Name) -> bool:
        if name.is_only_split and (name.split == "test" or has_train_and_another):
            return True
        # Otherwise the same client must have a file in another split.
        return bool(name.rest) and len(splits_by_client[name.rest]) > 1

    return {
        path: name if is_true_split(name) else name._replace(split=None, rest=name.parts)
        for path, name in names.items()
    }


def _without_unsplit_files(names: dict[Path, _Name], known: Known) -> dict[Path, _Name]:
    """Beside training files, leaves out those that name no split. They may hold test rows too."""
    unsplit = [path for path, name in names.items() if not name.split]
    if not unsplit or not any(name.split == "train" for name in names.values()):
        return names
    listed = ", ".join(map(str, unsplit[:3]))
    if len(unsplit) > 3:
        listed += " and others"
    known.note(
        f"{listed} went unread, since other files there are named for training and testing. To "
        "read a file, give its name one of those words."
    )
    return {path: name for path, name in names.items() if name.split}


def _is_piece_of_a_table(path: Path, name: _Name) -> bool:
    is_partitioned = bool(name.constants) and path.suffix == ".parquet"
    return is_partitioned or bool(_PARQUET_PIECE.fullmatch(path.name))


def _owner(name: _Name, is_piece: bool) -> Parts:
    """Returns the parts of a path that say whose file it is. A piece's own name says nothing."""
    if is_piece:
        return name.rest[:-1]
    return (*(f"{column}={value}" for column, value in name.constants), *name.rest)


def _client_ids(owners: set[Parts]) -> dict[Parts, str | int]:
    """Names each owner by its last part if those differ, else by the one before, else by all."""
    ids: dict[Parts, str | int] = dict.fromkeys(owners, NOBODY)
    named = [parts for parts in owners if parts]
    if len(named) < 2:
        return ids
    for chosen in slice(-1, None), slice(-2, -1), slice(None):
        candidates = {parts: "/".join(parts[chosen]) for parts in named}
        if len(set(candidates.values()) - {""}) == len(named):
            break
    ids.update(candidates)
    return ids
