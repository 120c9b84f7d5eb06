"""Describes a dataset's clients and how their labels differ."""

from collections.abc import Iterator

import numpy as np

from tff_jax.data import _dataset, _table
from tff_jax.data._dataset import FederatedData, rows_of
from tff_jax.data.readers import base
from tff_jax.data.tasks import summary
from tff_jax.data.tasks.columns import labels
from tff_jax.data.tasks.task import Task, details_of
from tff_jax.data.tasks.wording import quoted, some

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
    if data.is_at_sites:
        return f"{len(data):,} sites, which keep their examples: {some(map(str, data))}"
    return "\n".join(_lines(data, test, label_column))


def _lines(
    data: FederatedData, test: FederatedData | None, label_column: str | None
) -> Iterator[str]:
    sizes = data.sizes
    yield f"{len(data):,} clients, {sizes.sum():,} examples"
    if not sizes.any():
        return
    if test is not None:
        yield f"Test set: {len(test):,} clients, {test.sizes.sum():,} examples"
    yield f"Sizes of clients: {sizes.min():,} to {sizes.max():,}, median {np.median(sizes):g}"
    features = [f"{name} {_table.form(*form)}" for name, form in data.features.items()]
    yield f"Features: {some(features, _LISTED)}"

    label = base.label_column(label_column, data.features)
    if label is None:
        yield "No column of labels. If there is one, name it with --label-column."
    else:
        labelled = labels.labelled(data, label, labels.gaps(data, label))
        if labelled.sizes.any() and _holds_classes(labelled, label):
            yield from _label_lines(labelled, label)
            return
    for client, size in zip(data.ids[:_LISTED], sizes):
        yield f"  {client!r}: {size:,} examples"


def _holds_classes(data: FederatedData, label: str) -> bool:
    """Whether a column has single values that repeat enough to be counted."""
    if data.features[label][1]:
        return False
    most = max(int(data.sizes.sum()) // 2, 20)
    return len(np.unique(rows_of(data).column(label))) <= most


def _label_lines(data: FederatedData, label: str) -> Iterator[str]:
    values, codes = np.unique(rows_of(data).column(label), return_inverse=True)
    totals = np.bincount(codes)
    shown = [int(x) if isinstance(x, float) and x.is_integer() else x for x in values.tolist()]
    counted = (f"{quoted(value)} ({total:,})" for value, total in zip(shown, totals))
    yield f"{len(values):,} labels in {label!r}: {some(counted, _LISTED)}"

    # Only the pairs of client and label that occur are counted, since both may be very many.
    pairs, counts = np.unique(_dataset.owners(data) * len(values) + codes, return_counts=True)
    clients, classes = np.divmod(pairs, len(values))
    overlap = np.minimum(counts / data.sizes[clients], totals[classes] / totals.sum())
    skews = 1 - np.bincount(clients, overlap, len(data))
    yield (
        f"Label skew: {abs(skews @ data.sizes) / data.sizes.sum():.3f}, the mean total variation "
        "distance of a client's labels from all labels (0 to 1)"
    )

    label_counts = np.bincount(clients, minlength=len(data))
    yield f"\n{'client':24} {'examples':>9} {'labels':>7} {'skew':>6}"
    for client, size, count, skew in zip(data.ids[:_LISTED], data.sizes, label_counts, skews):
        yield f"{repr(client)[:24]:24} {size:9,} {count:7,} {abs(skew) if size else 0:6.3f}"
    if len(data) > _LISTED:
        yield f"and {len(data) - _LISTED:,} more"
