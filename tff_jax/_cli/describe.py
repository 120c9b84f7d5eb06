"""What `tff-jax inspect` prints."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tff_jax
from tff_jax.data import FederatedData, _table
from tff_jax.data.readers import base
from tff_jax.data.tasks import loading
from tff_jax_proto import files, local, payloads, programs

_LISTED = 10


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


def dataset(source: str, reading: dict[str, Any]) -> Iterator[str]:
    split = reading.pop("split")
    train, test = loading.read_splits(source, base.Options(**reading), split, 0)
    sizes = train.sizes
    yield f"{len(train):,} clients, {sizes.sum():,} examples"
    if test is not None:
        yield f"Test set: {len(test):,} clients, {test.sizes.sum():,} examples"
    yield f"Sizes of clients: {sizes.min():,} to {sizes.max():,}, median {np.median(sizes):g}"
    features = [f"{name} {_table.form(*each)}" for name, each in train.features.items()]
    yield f"Features: {_some(features)}"
    given = reading["label_column"]
    label = base.label_column(given, train.features)
    if label is None or not _holds_classes(train, label):
        yield "No column of class labels. If there is one, name it with --label-column."
        yield from (
            f"  {client!r}: {size:,} examples" for client, size in zip(train.ids[:_LISTED], sizes)
        )
    else:
        yield from _labels(train, label)


def _holds_classes(data: FederatedData, label: str) -> bool:
    most = max(int(data.sizes.sum()) // 2, 20)
    return not data.features[label][1] and len(np.unique(data._column(label))) <= most


def _labels(data: FederatedData, label: str) -> Iterator[str]:
    values, codes = np.unique(data._column(label), return_inverse=True)
    names = [
        repr(int(x) if isinstance(x, float) and x.is_integer() else x)[:30]
        for x in values[:1000].tolist()
    ]
    totals = np.bincount(codes)
    listed = _some([f"{name} ({total:,})" for name, total in zip(names, totals)])
    yield f"{len(values):,} labels in {label!r}: {listed}"
    # Only the pairs of client and label that occur, since there may be very many of both.
    pairs, counts = np.unique(data._owners() * len(values) + codes, return_counts=True)
    owners, labels = np.divmod(pairs, len(values))
    overlap = np.minimum(counts / data.sizes[owners], totals[labels] / totals.sum())
    skews = 1 - np.bincount(owners, overlap, len(data))
    yield (
        f"Label skew: {abs(skews @ data.sizes) / data.sizes.sum():.3f}, the mean total variation "
        "distance of a client's labels from all labels (0 to 1)"
    )
    kinds = np.bincount(owners, minlength=len(data))
    yield f"\n{'client':24} {'examples':>9} {'labels':>7} {'skew':>6}"
    for client, size, kind, skew in zip(data.ids[:_LISTED], data.sizes, kinds, skews):
        yield f"{repr(client)[:24]:24} {size:9,} {kind:7,} {abs(skew) if size else 0:6.3f}"
    yield from [f"and {len(data) - _LISTED:,} more"] * (len(data) > _LISTED)


def _some(items: list[str]) -> str:
    return ", ".join(items[:_LISTED]) + ", ..." * (len(items) > _LISTED)
