"""Describes a dataset's clients and how their labels differ."""

from collections.abc import Iterator

import numpy as np

from tff_jax.data import _dataset, _table
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data._remote import Remote
from tff_jax.data.readers import base
from tff_jax.data.tasks import summary
from tff_jax.data.tasks.columns import labels
from tff_jax.data.tasks.loading import Task, details_of

_LISTED = 10


def describe(
    data: FederatedData | Task,
    test: FederatedData | None = None,
    *,
    label_column: str | None = None,
) -> str:
    """The clients' sizes, the features and the label skew, as `tff-jax inspect` shows them.

    Args:
        data: Such as what `read` or a partitioner gives. For a `Task`, what became of each column
            comes first.
        test: A test set, whose size is added.
        label_column: By default, one with a name such as `label`, `target` or `y`.

    Returns:
        Text, with a table of the first ten clients.
    """
    if isinstance(data, Task):
        encoding, report, _ = details_of(data)
        return f"{summary.full(encoding, report)}\n\n{describe(data.train, data.test)}"
    if isinstance(data, Remote):
        return f"{len(data):,} sites, which keep their examples: {summary.some(map(str, data))}"
    sizes = data.sizes
    lines = [f"{len(data):,} clients, {sizes.sum():,} examples"]
    if not sizes.any():
        return lines[0]
    if test is not None:
        lines += [f"Test set: {len(test):,} clients, {test.sizes.sum():,} examples"]
    lines += [f"Sizes of clients: {sizes.min():,} to {sizes.max():,}, median {np.median(sizes):g}"]
    features = [f"{name} {_table.form(*each)}" for name, each in data.features.items()]
    lines += [f"Features: {summary.some(features, _LISTED)}"]
    label = base.label_column(label_column, data.features)
    kept = data if label is None else labels.labelled(data, label, labels.gaps(data, label))
    if label is not None and kept.sizes.any() and _holds_classes(kept, label):
        return "\n".join([*lines, *_labels(kept, label)])
    if label is None:
        lines += ["No column of labels. If there is one, name it with --label-column."]
    lines += [f"  {id!r}: {size:,} examples" for id, size in zip(data.ids[:_LISTED], sizes)]
    return "\n".join(lines)


def _holds_classes(data: FederatedData, label: str) -> bool:
    most = max(int(data.sizes.sum()) // 2, 20)
    return not data.features[label][1] and len(np.unique(rows_of(data).column(label))) <= most


def _labels(data: FederatedData, label: str) -> Iterator[str]:
    values, codes = np.unique(rows_of(data).column(label), return_inverse=True)
    shown = [int(x) if isinstance(x, float) and x.is_integer() else x for x in values.tolist()]
    names = map(summary.quoted, shown)
    totals = np.bincount(codes)
    listed = summary.some((f"{name} ({n:,})" for name, n in zip(names, totals)), _LISTED)
    yield f"{len(values):,} labels in {label!r}: {listed}"
    # Only the pairs of client and label that occur, since there may be very many of both.
    pairs, counts = np.unique(_dataset.owners(data) * len(values) + codes, return_counts=True)
    owners, places = np.divmod(pairs, len(values))
    overlap = np.minimum(counts / data.sizes[owners], totals[places] / totals.sum())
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
