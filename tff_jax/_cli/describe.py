"""What `tff-jax inspect` prints."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tff_jax
from tff_jax.data.readers import base
from tff_jax.data.tasks import loading
from tff_jax_proto import files, local, payloads, programs


def is_computation(path: Path) -> bool:
    if not path.is_file() or path.suffix in (".tffjax", ".pb"):
        return path.is_file()
    with open(path, "rb") as file:
        head = file.read(16)
    try:  # A bare proto starts with its first field, the type.
        return b"TFFJAX" in head or (head[:1] == b"\n" and bool(files.read(path)))
    except ValueError:
        return False


def computation(path: str) -> Iterator[str]:
    loaded = tff_jax.load(path)
    yield f"Type: {loaded.type_signature}"
    yield f"\nPlan:\n{tff_jax.explain(loaded)}\n\nPayloads:"
    nodes = [node for node in programs.subcomputations(loaded.to_proto()) if node.HasField("xla")]
    uses = collections.Counter(node.xla.hlo_module.value for node in nodes)
    for content, node in {node.xla.hlo_module.value: node for node in nodes}.items():
        module = local.read(node).module
        kind = "HLO" if node.xla.hlo_module.type_url == payloads.HLO_URL else "StableHLO"
        notes = [f"{len(module.arguments)} tensors in", f"{len(module.results)} out"]
        notes += ["symbolic shapes"] * (not module.is_static) + ["with its VJP"] * bool(module.vjp)
        notes += [f"used {uses[content]} times"] * (uses[content] > 1)
        yield f"  {kind}, {len(content):,} bytes: {', '.join(notes)}"
    yield from ["  none"] * (not nodes)


def dataset(source: str, reading: dict[str, Any]) -> str:
    split = reading.pop("split")
    train, test = loading.read_splits(source, base.Options(**reading), split, 0)
    return tff_jax.data.describe(train, test, label_column=reading["label_column"])
