"""Which of a folder's files hold its data."""

import collections
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from tff_jax.data.readers import naming
from tff_jax.data.readers.base import Known
from tff_jax.data.readers.naming import File, plain_name, stem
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
_ABOUT = re.compile(r"readme|licen[cs]e|dataset_infos?", re.IGNORECASE)


def files_in(root: Path, known: Known, is_like: Callable[[Path, Path], bool]) -> list[File]:
    """`is_like` says whether one table has mostly the columns of another."""
    paths = [path for path in _visible(root) if not _ABOUT.fullmatch(path.stem)]
    suffixes, found = _first_format(root, paths, SUFFIXES)
    if suffixes == IMAGES:
        return naming.of_images(root, found)
    if suffixes not in [*_TABLES, (".npz",)]:
        return _by_last_word(root, found)  # Each file names its own clients.
    others = [p for each in _TABLES if each != suffixes for p in _with_suffixes(paths, each)]
    taken = {path.with_name(stem(path)) for path in found}
    for copy in [path for path in others if path.with_name(stem(path)) in taken][:1]:
        known.note(f"{copy} went unread, as do all that have a namesake in {suffixes[0]}.")
    others = [p for p in others if p.with_name(stem(p)) not in taken and suffixes in _TABLES]
    # One with other columns, such as a codebook, is no client's.
    others = [path for path in others if is_like(path, found[0])]
    # Beside one that is just called train, a file may be a client's or a sample of submissions.
    for training in [path for path in found if stem(path).lower() == "train"][:1]:
        found = [p for p in found if split_in_file(stem(p))[0] or is_like(p, training)]
    return naming.of_tables(root, found + others, known)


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
            found.setdefault((path.parent, plain_name(path).replace(".idx", "-idx")), path)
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
