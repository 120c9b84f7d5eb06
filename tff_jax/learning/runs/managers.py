"""The files that `federated_language.program` logic keeps its state and its results in."""

import asyncio
import itertools
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import federated_language as fl
import jax
import numpy as np
from federated_language import program

from tff_jax._support import checks
from tff_jax._support.aliases import Row, Tree
from tff_jax.learning.models.weights import named_leaves
from tff_jax.learning.runs.folder import logs
from tff_jax.learning.runs.folder.checkpoints import Checkpoint, Checkpoints
from tff_jax.learning.training.scheduling.source import SourceIterator
from tff_jax_executor import api
from tff_jax_proto.files import write_atomically


class StateManager(program.ProgramStateManager):
    """Keeps versions of a `federated_language.program`'s state in files.

    The state is any nest of arrays, numbers, text and `Serializable`s. Nothing is pickled.

    Args:
        folder: Where the files go.
        keep: How many of the latest versions stay; `None` for all.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int | None = 3) -> None:
        kept = None if keep is None else checks.integer("keep", keep)
        self._checkpoints = Checkpoints(Path(folder).expanduser(), kept)

    async def get_versions(self) -> list[int] | None:
        """The versions that are kept, in order, or `None` if there are none."""
        return self._checkpoints.numbers() or None

    async def save(self, program_state: Tree, version: int) -> None:
        """Writes `program_state` as `version`, which must be new."""
        path = self._checkpoints.path(checks.integer("version", version, 0))
        if path.exists():
            raise program.ProgramStateExistsError(version=version, path=str(path))
        arrays: dict[str, np.ndarray] = {}
        facts = {"state": _take_apart(await program.materialize_value(program_state), arrays)}
        await asyncio.to_thread(self._checkpoints.write, version, Checkpoint(arrays, facts))

    async def load(self, version: int, structure: Tree) -> Tree:
        """The state of `version`, in the containers of `structure`."""
        if version not in self._checkpoints.numbers():
            raise program.ProgramStateNotFoundError(version)
        arrays, facts = await asyncio.to_thread(self._checkpoints.read, version)
        return _put_together(facts["state"], structure, arrays)

    async def load_latest(self, structure: Tree) -> tuple[Tree, int]:
        """The latest state, in the containers of `structure`, and its version; or `(None, 0)`.

        It falls back from a damaged version to the one before, with a warning.
        """
        latest = await asyncio.to_thread(self._checkpoints.latest)
        if latest is None:
            return None, 0
        version, (arrays, facts) = latest
        return _put_together(facts["state"], structure, arrays), version


def _take_apart(value: Tree, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Returns a description of `value` that JSON can hold, and adds its arrays to `arrays`."""

    def store(array: np.ndarray) -> str:
        name = str(len(arrays))
        arrays[name] = array
        return name

    if value is None or type(value) in (bool, int, float, str):
        return {"value": value}
    if isinstance(value, bytes | fl.Serializable):
        content = value if isinstance(value, bytes) else value.to_bytes()
        return {"bytes": store(np.frombuffer(content, np.uint8))}
    if node := api.open_node(value):
        children = [_take_apart(child, arrays) for child in node.children]
        return {"names": node.names, "children": children}
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":  # It holds numbers, and neither objects nor text.
        return {"array": store(array)}
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError(
            f"Can't save a {type(value).__name__}; make it a federated_language.Serializable."
        )
    texts = [_take_apart(text, arrays) for text in array.ravel().tolist()]
    return {"shape": array.shape, "texts": texts}


def _put_together(stored: dict[str, Any], like: Tree, arrays: dict[str, np.ndarray]) -> Tree:
    """Undoes `_take_apart`. `like` gives the classes of containers and of serialized objects."""
    if "value" in stored:
        return stored["value"]
    if "array" in stored:
        return arrays[stored["array"]][()]
    if "texts" in stored:
        texts = [_put_together(text, None, arrays) for text in stored["texts"]]
        return np.array(texts, object).reshape(stored["shape"])[()]
    if "bytes" in stored:
        content = arrays[stored["bytes"]].tobytes()
        if isinstance(like, SourceIterator):
            return like.resumed(content)
        return like.from_bytes(content) if isinstance(like, fl.Serializable) else content
    return _container(stored["names"], stored["children"], like, arrays)


def _container(
    names: list[Any], stored: list[dict[str, Any]], like: Tree, arrays: dict[str, np.ndarray]
) -> Tree:
    """Rebuilds a container like `like` if that has the same fields, and else a dict or a list."""
    node = None if like is None else api.open_node(like)
    if node is None or sorted(node.names, key=str) != sorted(names, key=str):
        if node is not None and any(node.names):
            raise ValueError(f"The saved state has the fields {names}, not {list(node.names)}.")
        children = [_put_together(child, None, arrays) for child in stored]
        return dict(zip(names, children)) if any(names) else children
    if all(names):
        by_name = dict(zip(names, stored))
        stored = [by_name[name] for name in node.names]
    children = [_put_together(child, own, arrays) for child, own in zip(stored, node.children)]
    # The builder goes by the outer type alone, so any type will do for the children.
    outer_type = node.struct_type([fl.StructType([])] * len(names))
    return api.builder(outer_type)(children)


class ReleaseManager(program.ReleaseManager):
    """Writes what a `federated_language.program` releases as the rows of a CSV file.

    Args:
        path: The file. It has a column `round`, and one for each leaf of the values released.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        self._lock = threading.Lock()
        self._columns = ["round"]
        self._last_round: int | None = None

    async def release(self, value: Tree, key: int) -> None:
        """Writes the nest `value` as a row, with `key` as its `round`.

        Releasing a key again, as a resumed program does, drops the rows from that key on.
        """
        leaves = _named_leaves(await program.materialize_value(value))
        row = {name or "value": _cell(leaf) for name, leaf in leaves.items()}
        row["round"] = checks.integer("key", key, 0)
        await asyncio.to_thread(self._write, row)

    def _write(self, row: Row) -> None:
        with self._lock:
            follows_the_last = self._last_round is not None and row["round"] > self._last_round
            if follows_the_last and row.keys() <= set(self._columns):
                with open(self._path, "ab") as file:
                    file.write(logs.to_csv([map(row.get, self._columns)]))
            else:
                self._rewrite(row)
            self._last_round = row["round"]

    def _rewrite(self, row: Row) -> None:
        """Writes the file anew, with its rows from before this row's round, and then this row."""
        stored = logs.read_csv(self._path, as_text=True) if self._path.exists() else []
        rows = [old for old in stored if old["round"] < row["round"]]
        rows.append(row)
        self._columns = list(dict.fromkeys(itertools.chain(["round"], *rows)))
        lines = [self._columns, *(map(each.get, self._columns) for each in rows)]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path, logs.to_csv(lines))


def _named_leaves(nest: Tree) -> dict[str, Any]:
    """As `named_leaves`, but the keys of an outer dict keep their order, which JAX would sort."""
    if not isinstance(nest, Mapping):
        return named_leaves(nest)
    leaves = {}
    for key, child in nest.items():
        leaves.update(named_leaves({key: child}))
    return leaves


def _cell(leaf: Any) -> Any:
    plain = np.asarray(jax.device_get(leaf)).tolist()
    if isinstance(plain, list):
        return json.dumps(plain, default=str)
    return plain.decode(errors="replace") if isinstance(plain, bytes) else plain
