"""Describes a dataset's clients and how their labels differ."""

from collections.abc import Iterator

import numpy as np

from tff_jax.data import _dataset, _table
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data.readers import base

_LISTED = 10


def describe(
    data: FederatedData, test: FederatedData | None = None, *, label_column: str | None = None
) -> str:
    """The clients' sizes, the features and the label skew, as `tff-jax inspect` shows them.

    Args:
        data: Such as what `read` or a partitioner gives.
        test: A test set, whose size is added.
        label_column: By default, one with a name such as `label`, `target` or `y`.

    Returns:
        Text, with a table of the first ten clients.
    """
    sizes = data.sizes
    lines = [f"{len(data):,} clients, {sizes.sum():,} examples"]
    if not sizes.any():
        return lines[0]
    if test is not None:
        lines += [f"Test set: {len(test):,} clients, {test.sizes.sum():,} examples"]
    lines += [f"Sizes of clients: {sizes.min():,} to {sizes.max():,}, median {np.median(sizes):g}"]
    features = [f"{name} {_table.form(*each)}" for name, each in data.features.items()]
    lines += [f"Features: {_some(features)}"]
    label = base.label_column(label_column, data.features)
    if label is not None and _holds_classes(data, label):
        return "\n".join([*lines, *_labels(data, label)])
    lines += ["No column of class labels. If there is one, name it with --label-column."]
    lines += [f"  {id!r}: {size:,} examples" for id, size in zip(data.ids[:_LISTED], sizes)]
    return "\n".join(lines)


def _holds_classes(data: FederatedData, label: str) -> bool:
    most = max(int(data.sizes.sum()) // 2, 20)
    return not data.features[label][1] and len(np.unique(rows_of(data).column(label))) <= most


def _labels(data: FederatedData, label: str) -> Iterator[str]:
    values, codes = np.unique(rows_of(data).column(label), return_inverse=True)
    first = values[: _LISTED + 1].tolist()
    shown = [int(x) if isinstance(x, float) and x.is_integer() else x for x in first]
    names = [repr(value)[:30] for value in shown]
    totals = np.bincount(codes)
    listed = _some([f"{name} ({total:,})" for name, total in zip(names, totals)])
    yield f"{len(values):,} labels in {label!r}: {listed}"
    # Only the pairs of client and label that occur, since there may be very many of both.
    pairs, counts = np.unique(_dataset.owners(data) * len(values) + codes, return_counts=True)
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
    if len(data) > _LISTED:
        yield f"and {len(data) - _LISTED:,} more"


def _some(items: list[str]) -> str:
    return ", ".join(items[:_LISTED]) + ", ..." * (len(items) > _LISTED)
