"""Arguments and results in JSON and NumPy files."""

import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import federated_language as fl
import jax.numpy as jnp
import numpy as np

from tff_jax.data.readers import text
from tff_jax_executor import api
from tff_jax_proto import structs


def read(path: Path, parameter: fl.Type) -> Any:
    """Reads the argument for a parameter of that type. The file's first bytes tell its format."""
    with open(path, "rb") as file:
        head = file.read(6)
    try:
        if head == b"\x93NUMPY":
            return np.load(path, allow_pickle=False)
        if not head.startswith(b"PK"):
            with text.open_text(path, None) as lines:
                return _unwrapped(json.load(lines), parameter)
        with np.load(path, allow_pickle=False) as arrays:
            return _unwrapped(_nest({name: arrays[name] for name in arrays}), parameter)
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise ValueError(f"Can't read {path} as JSON, .npy or .npz: {error}") from error


def _nest(arrays: dict[str, Any]) -> Any:
    """Nests arrays by their names: `a/b` is the field `b` of `a`, and `0` or `arr_0` an item."""
    if "" in arrays:
        return arrays[""]
    groups: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        first, _, rest = name.partition("/")
        groups.setdefault(first.removeprefix("arr_"), {})[rest] = array
    children = {name: _nest(group) for name, group in groups.items()}
    places = list(map(str, range(len(children))))
    return [children[place] for place in places] if children.keys() == set(places) else children


def _unwrapped(value: Any, parameter: fl.Type) -> Any:
    """For a parameter that is no struct, takes the only value out of an .npz or an object."""
    if isinstance(structs.member(parameter), fl.StructType):
        return value
    if isinstance(value, dict) and len(value) == 1:
        return next(iter(value.values()))
    is_one_array = isinstance(value, list) and len(value) == 1 and isinstance(value[0], np.ndarray)
    return value[0] if is_one_array else value


def _plain(value: Any) -> Any:
    """Turns a result into dicts, lists and arrays of the types that NumPy's files can hold."""
    if node := api.open_node(value):
        children = list(map(_plain, node.children))
        return dict(zip(node.names, children)) if children and all(node.names) else children
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


def to_json(value: Any) -> str:
    """Writes a result as JSON. Complex numbers and bytes become texts."""

    def convert(item: Any) -> Any:
        if isinstance(item, complex):
            return str(item)
        if isinstance(item, bytes):
            return item.decode(errors="replace")
        return item.tolist()

    return json.dumps(_plain(value), default=convert)


def to_npz(value: Any) -> bytes:
    """Writes a result as an .npz, in which each array is named by its path."""

    def leaves(path: str, item: Any) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(item, np.ndarray):
            yield path or "result", item.astype(str) if item.dtype == object else item
            return
        for name, child in item.items() if isinstance(item, dict) else enumerate(item):
            yield from leaves(f"{path}/{name}" if path else str(name), child)

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # `np.savez` reserves some names.
        for name, array in leaves("", _plain(value)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()
