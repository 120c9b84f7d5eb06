"""Deal all of a dataset's examples out to new clients. Each example goes to exactly one."""

import numpy as np

from tff_jax._support import checks
from tff_jax.data import _dataset, _quantities
from tff_jax.data._dataset import FederatedData, as_id, group, rows_of, without_empty
from tff_jax.data._splits import VERSION


def partition_iid(data: FederatedData, clients: int, *, seed: int = 0) -> FederatedData:
    """Deals the examples out at random, in sizes that differ by one at most.

    Args:
        data: All its examples are dealt out, whoever had them.
        clients: How many to make.
        seed: Of all that is random.

    Returns:
        The clients 0, 1, ..., which share the storage of `data`.
    """
    rng, count = _start(data, clients, seed)
    return _deal(data, clients, np.arange(count) % clients, rng.permutation(count))


def partition_shards(
    data: FederatedData, clients: int, shards: int = 2, *, label: str = "y", seed: int = 0
) -> FederatedData:
    """Sorts by label, cuts equal shards and gives each client some (McMahan et al., 2017).

    Args:
        data: All its examples are dealt out, whoever had them.
        clients: How many to make.
        shards: For each client, which then has about that many labels.
        label: The feature that holds the labels.
        seed: Of all that is random.

    Returns:
        The clients 0, 1, ..., which share the storage of `data`.
    """
    pieces = checks.integer("clients", clients) * checks.integer("shards", shards)
    rng, count = _start(data, pieces, seed)
    order = rng.permutation(count)
    ranks = np.argsort(np.argsort(_codes(data, label)[1][order], kind="stable"))
    return _deal(data, clients, (rng.permutation(pieces) // shards)[ranks * pieces // count], order)


def partition_dirichlet(
    data: FederatedData,
    clients: int,
    alpha: float,
    *,
    label: str = "y",
    seed: int = 0,
    version: int = VERSION,
) -> FederatedData:
    """Shares each label out among the clients in Dirichlet proportions.

    Each client first gets one random example, so that none is empty. A quantity, such as a
    regression's target, is cut at its deciles, and each tenth counts as a label.

    Args:
        data: All its examples are dealt out, whoever had them.
        clients: How many to make.
        alpha: The concentration. At 0.1 a client has few labels, and at 100 nearly an IID mix.
        label: The feature that holds the labels.
        seed: Of all that is random.
        version: 1 gives the clients that a run stored in that version of the format began with.

    Returns:
        The clients 0, 1, ..., which share the storage of `data`.
    """
    checks.integer("version", version, 1, VERSION)
    checks.number("alpha", alpha, "(0, 1e290]")
    rng, count = _start(data, clients, seed)
    order, owners = rng.permutation(count), np.arange(count)
    values, labels = _codes(data, label)
    counts = np.bincount(labels)
    if version > 1 and values.dtype.kind == "f" and _quantities.are_quantities(values, counts):
        labels = (10 * (np.cumsum(counts) - counts) // count)[labels]
    labels = labels[order][clients:]
    by_label = clients + np.argsort(labels, kind="stable")
    for places in np.split(by_label, np.cumsum(np.bincount(labels))[:-1]):
        owners[places] = rng.choice(clients, len(places), p=rng.dirichlet(np.full(clients, alpha)))
    return _deal(data, clients, owners, order)


def partition_quantity(
    data: FederatedData, clients: int, sigma: float = 1.0, *, seed: int = 0
) -> FederatedData:
    """Deals the examples out at random, in log-normal sizes. No client is empty.

    Args:
        data: All its examples are dealt out, whoever had them.
        clients: How many to make.
        sigma: The standard deviation of a size's logarithm.
        seed: Of all that is random.

    Returns:
        The clients 0, 1, ..., which share the storage of `data`.
    """
    checks.number("sigma", sigma, "[0, 100]")
    rng, count = _start(data, clients, seed)
    logs = rng.normal(0, sigma, clients)
    shares = np.cumsum(np.exp(logs - logs.max()))
    sizes = 1 + np.diff(np.round(shares / shares[-1] * (count - clients)), prepend=0).astype(int)
    return _deal(data, clients, np.repeat(np.arange(clients), sizes), rng.permutation(count))


def partition_by_column(data: FederatedData, column: str) -> FederatedData:
    """Makes a client for each value of a feature.

    Args:
        data: All its examples are dealt out, whoever had them.
        column: A feature with one text or integer for each example.

    Returns:
        Clients with those values as their ids, in sorted order.
    """
    values, owners = _codes(data, column)
    return group([as_id(value) for value in values], owners, rows_of(data))


def like(held: FederatedData, clients: FederatedData, seed: int) -> FederatedData:
    """Deals `held` out to `clients`, so that each gets the mix of labels that it has itself.

    An example goes to the owner of a random one with the same label, or else with the next.
    """
    rng, count = np.random.default_rng([seed, 6]), int(clients.sizes.sum())
    order, draws = np.arange(count), rng.random(held.sizes.sum())
    low, high = np.zeros(len(draws), int), np.full(len(draws), count)
    if all(each.features.get("y", (None, None))[1] in [(), (1,)] for each in (held, clients)):
        known, wanted = (rows_of(each).column("y").ravel() for each in (clients, held))
        order = np.argsort(known, kind="stable")
        low, high = (
            np.searchsorted(known[order], wanted),
            np.searchsorted(known[order], wanted, "right"),
        )
    picks = np.minimum(low + (draws * (high - low)).astype(int), count - 1)
    return without_empty(group(clients.ids, _dataset.owners(clients)[order[picks]], rows_of(held)))


def _start(data: FederatedData, parts: int, seed: int) -> tuple[np.random.Generator, int]:
    count = int(data.sizes.sum())
    if checks.integer("clients", parts) > count:
        raise ValueError(f"Can't cut {count:,} examples into {parts:,} parts. Use fewer clients.")
    return np.random.default_rng([checks.seed(seed), 3]), count


def _codes(data: FederatedData, name: str) -> tuple[np.ndarray, np.ndarray]:
    values = rows_of(data).column(name)
    if values.size != len(values):
        raise ValueError(
            f"Partitioning by {name!r} needs one value for each example, but it has the shape "
            f"{list(values.shape[1:])}. Partition IID or by quantity instead."
        )
    return np.unique(values.ravel(), return_inverse=True)


def _deal(
    data: FederatedData, clients: int, owners: np.ndarray, order: np.ndarray
) -> FederatedData:
    return group(range(clients), owners, rows_of(data).at(order))
