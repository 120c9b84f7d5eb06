"""Which of a folder's files hold data, and the split and the client of each."""

import collections
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tff_jax.data._dataset import NOBODY
from tff_jax.data.readers.base import Known
from tff_jax.data.readers.splits import split_in, split_in_file

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
# A folder is in the first of these that it has.
SUFFIXES = [
    (".sqlite", ".db"), (".h5", ".hdf5"), (".parquet",), (".npz",), ("-ubyte",), (".csv", ".tsv"),
    (".jsonl", ".ndjson"), (".data", ".train", ".test", ".dat", ".tab"), (".xlsx", ".xls", ".ods"),
    (".json",), IMAGES, (".txt",),
]  # fmt: skip
_TABLES = [each for each in SUFFIXES if each[0] in ".parquet .csv .jsonl .data .xlsx .txt".split()]
_IN_VERSION_1 = [*SUFFIXES[:6], (".json",), (".txt",)]
_ABOUT = re.compile(r"readme|licen[cs]e|dataset_infos?\.json", re.IGNORECASE)
_SHARD = re.compile(r"(.*\d+-of-\d+.*|part[-._]\d.*)\.parquet")
_NO_ONE = ["", "set", "data", "dataset"]  # What a name such as `test_set` has beside its split.


class File(NamedTuple):
    path: Path
    split: str | None = None
    client: str | int = NOBODY
    constants: Sequence[tuple[str, str]] = ()


def plain_name(path: Path) -> str:
    return re.sub(r"\.(gz|xz|lzma|bz2)$", "", path.name, flags=re.IGNORECASE)


def files_in(root: Path, known: Known, is_like: Callable[[Path, Path], bool]) -> list[File]:
    """`is_like` says whether one table has mostly the columns of another."""
    paths = [path for path in _visible(root) if not _ABOUT.match(path.name)]
    suffixes, found = _first_format(root, paths, SUFFIXES)
    if suffixes == IMAGES:
        return _images(root, found)
    if suffixes not in [*_TABLES, (".npz",)]:
        return _by_last_word(root, found)  # Each file names its own clients.
    others = [p for each in _TABLES if each != suffixes for p in _with_suffixes(paths, each)]
    taken = {path.with_name(_stem(path)) for path in found}
    others = [p for p in others if p.with_name(_stem(p)) not in taken and suffixes in _TABLES]
    # One with other columns, such as a codebook, is no client's.
    others = [path for path in others if is_like(path, found[0])]
    # Beside one that is just called train, a file may be a client's or a sample of submissions.
    for training in [path for path in found if _stem(path).lower() == "train"][:1]:
        found = [p for p in found if split_in_file(_stem(p))[0] or is_like(p, training)]
    return _tables(root, found + others, known)


def files_in_version_1(root: Path) -> list[File]:
    """As a run that began then found them: any split's word made a split."""
    paths = [path for path in _visible(root) if len(path.relative_to(root).parts) <= 3]
    suffixes, found = _first_format(root, paths, _IN_VERSION_1)
    splits = collections.defaultdict(list)
    for file in _by_last_word(root, found):
        splits[file.split or "train"].append(file)
    for files in splits.values():
        if len(files) > 1 and suffixes[0] in (".csv", ".npz", ".txt"):
            by_folder = files[0].path.name == files[1].path.name
            stems = [plain_name(file.path).rpartition(".")[0] for file in files]
            ids = [file.path.parent.name for file in files] if by_folder else stems
            files[:] = [file._replace(client=id) for file, id in zip(files, ids)]
    return [file for files in splits.values() for file in files]


def files_beside(path: Path, suffix: str) -> list[File]:
    paths = sorted(each for each in path.parent.iterdir() if _is_visible(each.name))
    return _by_last_word(path.parent, _with_suffixes(paths, (suffix,)))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$", "__"))


def _visible(root: Path) -> list[Path]:
    paths, seen = [], set()
    for folder, inner, names in os.walk(root, followlinks=True):
        is_new = os.path.realpath(folder) not in seen  # A link may lead back.
        is_new &= not ("config.json" in names and "checkpoints" in inner)  # A run's own folder.
        seen.add(os.path.realpath(folder))
        inner[:] = sorted(filter(_is_visible, inner)) if is_new else []
        paths += [Path(folder, name) for name in names if is_new and _is_visible(name)]
    return sorted(paths)


def _with_suffixes(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    found: dict[tuple[Path, str], Path] = {}
    for path in paths:
        if plain_name(path).lower().endswith(suffixes):  # A file beside its archive counts once.
            found.setdefault((path.parent, plain_name(path).replace(".", "-")), path)
    return list(found.values())


def _first_format(
    root: Path, paths: list[Path], formats: list[tuple[str, ...]]
) -> tuple[tuple[str, ...], list[Path]]:
    for suffixes in formats:
        if found := _with_suffixes(paths, suffixes):
            return suffixes, found
    listed = ", ".join(suffixes[0] for suffixes in formats)
    raise ValueError(f"{root} has no data files; their names end in such as {listed}.")


def _by_last_word(root: Path, paths: list[Path]) -> list[File]:
    files = [File(path, split_in(str(path.relative_to(root)))[0]) for path in paths]
    # Beside files that name a split, others are such as LEAF's `all_data`.
    has_training = any(file.split == "train" for file in files)
    return [file for file in files if file.split or not has_training]


def _stem(path: Path) -> str:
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
    *folders, stem = parts
    pairs = [tuple(map(urllib.parse.unquote, x.split("=", 1))) for x in folders if "=" in x]
    constants = [(name, x.replace("__HIVE_DEFAULT_PARTITION__", "")) for name, x in pairs]
    constants = [pair for pair in constants if pair[0] != "split" or not split_in(pair[1])[0]]
    parts = [x for x in folders if "=" not in x or x.startswith("split=")] + [stem]
    found = [(place, *split_in_file(part)) for place, part in enumerate(parts)]
    mentions = [each for each in found if each[1]]
    plain = [each for each in mentions if each[2].lower() in _NO_ONE]
    if not mentions:
        return _Name(tuple(parts), None, tuple(parts), False, constants)
    plain.sort(key=lambda each: each[1] == "validation")  # In dev/train, dev is a client.
    place, split, rest = plain[0] if plain else mentions[-1]
    others = [*parts[:place], *[rest] * (not plain), *parts[place + 1 :]]
    return _Name(tuple(parts), split, tuple(others), bool(plain), constants)


def _tables(root: Path, paths: list[Path], known: Known) -> list[File]:
    names = {path: _name([*path.relative_to(root).parent.parts, _stem(path)]) for path in paths}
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
    if None not in mentioned and ("train" in mentioned or len(mentioned) == 1):
        return names
    splits = collections.defaultdict(set)
    for name in names.values():
        splits[name.rest].add(name.split)
        splits[name.parts].add(None)
    plain = {name.split for name in names.values() if name.is_plain}

    def is_true(name: _Name) -> bool:
        is_paired = len(splits[name.rest]) > 1 and (
            name.rest or name.split == "test" or "train" in plain
        )
        if name.split == "test":
            return bool(is_paired) or name.is_plain
        return bool(is_paired) or (name.is_plain and "train" in plain and len(plain) > 1)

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


def _images(root: Path, paths: list[Path]) -> list[File]:
    """An image's folder is its class, and any folders above that are its client."""
    names = {path.parent: _name([*path.relative_to(root).parent.parts, ""]) for path in paths}
    is_split = all(name.is_plain for name in names.values())  # Otherwise a class may be trains.
    rests = {folder: (name.rest if is_split else name.parts)[:-1] for folder, name in names.items()}
    ids = _ids({rest[:-1] for rest in rests.values()})

    def file(path: Path) -> File:
        rest, split = rests[path.parent], names[path.parent].split if is_split else None
        return File(path, split, ids[rest[:-1]], [("label", "".join(rest[-1:]))])

    return list(map(file, paths))
