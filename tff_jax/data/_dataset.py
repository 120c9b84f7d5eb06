"""The federated dataset: a table of examples, and which of its rows each client holds."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import numpy as np

from tff_jax._support import checks
from tff_jax.data import _batching, _table
from tff_jax.data._table import Features, Table
from tff_jax_executor import api

ClientId = str | bytes | int

_INT32 = fl.TensorType(np.int32)


class FederatedData:
    """Examples that belong to clients. It never changes, and its splits share its storage.

    It reads like a dict from a client's id to that client's examples, which are a dict of arrays.
    Make one with `from_arrays`, `from_clients`, `read` or `load`.
    """

    def __init__(self, ids: Sequence[Any], sizes: Any, table: Table, rows: np.ndarray) -> None:
        self.ids: Sequence[ClientId] = ids if isinstance(ids, range) else tuple(ids)
        self.sizes = np.array(sizes, np.int64)  # The number of examples of each client.
        self.sizes.flags.writeable = False
        self._table, self._rows, self._starts = table, rows, np.cumsum(self.sizes) - self.sizes
        self._cohort_types: dict[Any, fl.StructType] = {}

    @functools.cached_property
    def features(self) -> Mapping[str, tuple[np.dtype, tuple[int, ...]]]:
        """The dtype and the shape of each feature in one example. Text has the dtype `object`."""
        return {name: (c.dtype, c.shape[1:]) for name, c in self._table.columns.items()}

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self.ids)

    def __contains__(self, client: object) -> bool:
        return client in self._indexes

    def __getitem__(self, client: ClientId) -> Features:
        return self._table.take(self._rows_of(np.array([self._index(client)])))

    def __repr__(self) -> str:
        features = ", ".join(f"{name} {_table.form(*each)}" for name, each in self.features.items())
        return f"FederatedData({len(self):,} clients, {len(self._rows):,} examples of {features})"

    def select(self, clients: Iterable[ClientId]) -> "FederatedData":
        """The clients with these ids, in this order."""
        indexes = np.array([self._index(client) for client in clients], np.int64)
        if len(np.unique(indexes)) < len(indexes):
            raise ValueError("A client is selected twice; a dataset holds each client once.")
        return self._subset(indexes)

    def map(self, function: Callable[[Features], Mapping[str, Any]]) -> "FederatedData":
        """Preprocesses each client's examples, once and now. Their number may change."""
        return from_clients((client, function(self[client])) for client in self.ids)

    def split_clients(self, fraction: float, seed: int = 0) -> "tuple[FederatedData, ...]":
        """Returns the rest, and a random `fraction` of the clients."""
        count = round(len(self) * checks.number("fraction", fraction, "[0, 1]"))
        held = np.random.default_rng(checks.seed(seed)).permutation(len(self)) < count
        return self._subset(np.flatnonzero(~held)), self._subset(np.flatnonzero(held))

    def split_examples(self, fraction: float, seed: int = 0) -> "tuple[FederatedData, ...]":
        """Returns the rest, and a random `fraction` of each client's examples.

        What rounding takes from one client is carried over to the next.
        """
        checks.number("fraction", fraction, "[0, 1]")
        counts = np.diff(np.floor(np.cumsum(self.sizes) * fraction + 0.5).astype(int), prepend=0)
        shuffled = np.random.default_rng(checks.seed(seed)).permutation(len(self._rows))
        order = shuffled[np.argsort(self._owners()[shuffled], kind="stable")]
        held = np.zeros(len(order), bool)
        held[order] = _batching.ranges(self.sizes) < np.repeat(counts, self.sizes)
        return (
            FederatedData(self.ids, self.sizes - counts, self._table, self._rows[~held]),
            FederatedData(self.ids, counts, self._table, self._rows[held]),
        )

    def batch_type(self, batch_size: int) -> fl.Type:
        """The type of a batch: each numeric feature in 32 bits at most, and a boolean `mask`."""
        size = checks.integer("batch_size", batch_size, 1, _batching.MAX_PLACES)
        if "mask" in self.features:
            raise ValueError("Batches mark their padding with 'mask'. Rename the feature with map.")
        fields = {
            name: (_table.narrow(dtype), [size, *shape])
            for name, (dtype, shape) in self.features.items()
            if dtype != object
        }
        return api.to_type(dict(sorted({**fields, "mask": (np.bool_, [size])}.items())))

    def cohort(
        self,
        indexes: Any,
        batch_size: int,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> api.ClientArray:
        """A round's input for the clients at `indexes`, which are positions in `ids`.

        Each client has its `batches` for some `epochs` (one by default) or `steps`, its `index`
        and its `size`. With a `seed`, such as `(run_seed, round)`, each epoch is shuffled. No
        example is copied: batches are indexes into the dataset.
        """
        if epochs is not None and steps is not None:
            raise ValueError("Count local work in epochs or in steps, not in both.")
        member, clients = self._cohort_type(batch_size), self._positions(indexes)
        sizes = self.sizes[clients]
        plan = _batching.plan(
            clients,
            sizes,
            batch_size,
            checks.integer("epochs", 1 if epochs is None else epochs, 1, _batching.MAX_PLACES),
            None if steps is None else checks.integer("steps", steps, 1, _batching.MAX_PLACES),
            None if seed is None else np.random.SeedSequence(seed),
        )
        starts = np.repeat(self._starts[clients], plan.steps)[:, None]
        rows = self._rows[starts + plan.positions].astype(np.int32)
        leaves: list[Any] = [
            plan.mask if name == "mask" else api.Batches(self._table.narrowed(name), rows)
            for name in sorted([*self._numeric(), "mask"])
        ]
        numbers: Any = np.array([clients, sizes], np.int32)
        columns = [api.Column.of_sequences(member[0], leaves, plan.steps)]
        columns += [api.Column.of_tensors(_INT32, each) for each in numbers]
        return api.client_array(api.Clients(member, len(clients), columns))

    def _cohort_type(self, batch_size: int) -> fl.StructType:
        if batch_size not in self._cohort_types:
            self._cohort_types[batch_size] = cohort_type(self.batch_type(batch_size))
        return self._cohort_types[batch_size]

    def _numeric(self) -> list[str]:
        return [name for name, column in self._table.columns.items() if column.dtype != object]

    def _positions(self, indexes: Any) -> np.ndarray:
        array = np.asarray(indexes)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError("Choose a cohort by a list of positions in data.ids, not by ids.")
        if array.size and not 0 <= array.min() <= array.max() < len(self):
            raise IndexError(f"A cohort's positions must be from 0 to {len(self) - 1}.")
        return array.astype(np.int64)

    @functools.cached_property
    def _indexes(self) -> dict[Any, int]:
        return {client: index for index, client in enumerate(self.ids)}

    def _index(self, client: ClientId) -> int:
        if client not in self._indexes:
            raise KeyError(f"No client has the id {client!r}; the first are {list(self.ids[:3])}.")
        return self._indexes[client]

    def _owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.sizes)

    def _rows_of(self, indexes: np.ndarray) -> np.ndarray:
        sizes = self.sizes[indexes]
        return self._rows[np.repeat(self._starts[indexes], sizes) + _batching.ranges(sizes)]

    def _subset(self, indexes: np.ndarray) -> "FederatedData":
        ids = [self.ids[index] for index in indexes.tolist()]
        return FederatedData(ids, self.sizes[indexes], self._table, self._rows_of(indexes))

    def _pieces(self, *names: str) -> Iterator[Features]:
        """All examples, client after client, a few megabytes at a time."""
        for name in names:
            if name not in self._table.columns:
                raise ValueError(
                    f"The data has no feature {name!r}. {checks.choices(name, self.features)}"
                )
        return self._table.pieces(self._rows, names)

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([piece[name] for piece in self._pieces(name)])

    def _is_in_files(self) -> bool:
        return any(isinstance(column, api.InFile) for column in self._table.columns.values())

    def _read_ahead(self, indexes: np.ndarray) -> None:
        """Brings these clients' examples into the operating system's cache."""
        for _ in self._table.pieces(np.sort(self._rows_of(indexes)), self._numeric()):
            pass

    def _digest(self) -> str:
        """Changes with the clients' sizes, or with any numeric value."""
        digests = {name: hashlib.sha256(self.sizes.tobytes()) for name in sorted(self._numeric())}
        for piece in self._pieces(*digests):
            for name, digest in digests.items():
                digest.update(piece[name].tobytes())
        return hashlib.sha256(b"".join(d.digest() for d in digests.values())).hexdigest()[:16]


def cohort_type(batch_type: fl.Type) -> fl.StructType:
    """What each client brings to a round."""
    return api.to_type({"batches": fl.SequenceType(batch_type), "index": _INT32, "size": _INT32})


class Piece(NamedTuple):
    """Some examples, as readers give them."""

    features: Mapping[str, Any]
    clients: Sequence[Any]  # One id for each example, or one for them all.


def collect(pieces: Iterable[Piece]) -> FederatedData:
    """Clients come in the order in which they first appear."""
    writer, codes = _table.Writer(), dict[ClientId, int]()
    runs: list[int] = []  # A client's code and its number of examples, in turn.
    owners = []

    def flush() -> None:
        owners.append(np.repeat(np.array(runs[::2], np.int32), np.array(runs[1::2], int)))
        runs.clear()

    for features, clients in pieces:
        count = writer.append(features)
        numbers = [codes.setdefault(client, len(codes)) for client in clients]
        if len(numbers) == 1:
            runs += numbers[0], count
        elif len(numbers) == count:
            flush()
            owners.append(np.array(numbers, np.int32))
        else:
            raise ValueError(f"There are {len(numbers)} client ids for {count} examples.")
    flush()
    return group(list(map(as_id, codes)), np.concatenate(owners), writer.finish())


def group(ids: Sequence[Any], owners: np.ndarray, table: Table, rows: Any = None) -> FederatedData:
    """Gives each of `rows`, by default the whole table, to the client at its place in `owners`."""
    if len(owners) >= 2**31:
        raise ValueError("A dataset can have at most 2**31 - 1 examples.")
    order = np.argsort(owners, kind="stable")
    sizes = np.bincount(owners, minlength=len(ids))
    return FederatedData(ids, sizes, table, order if rows is None else rows[order])


def as_id(value: Any) -> ClientId:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | bytes | int):
        raise ValueError(f"A client's id must be text, bytes or an integer, got {value!r}.")
    return value


def _as_features(examples: Any) -> dict[str, Any]:
    if isinstance(examples, tuple) and len(examples) == 2:
        return dict(zip("xy", examples))
    if not hasattr(examples, "keys"):
        raise TypeError(
            f"Expected a dict of arrays or a pair (x, y), got a {type(examples).__name__}."
        )
    return {name: examples[name] for name in examples.keys()}  # noqa: SIM118, for a DataFrame.


def from_arrays(examples: Any, client_ids: Any = None) -> FederatedData:
    """A dataset from a dict of arrays, or from a pair that becomes the features `x` and `y`.

    `client_ids` has an id for each example. Without it there is one client, 0, to partition.
    """
    arrays = {
        name: values
        if isinstance(values, np.ndarray) and values.ndim
        else _table.as_column(name, values)
        for name, values in _as_features(examples).items()
    }
    ids = client_ids.tolist() if hasattr(client_ids, "tolist") else client_ids
    lengths = {name: len(array) for name, array in arrays.items()}
    lengths |= {} if ids is None else {"client_ids": len(ids)}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"Expected arrays with one number of examples, got {lengths}.")
    step = _table.rows_in_a_piece(sum(array[:1].nbytes for array in arrays.values()))
    slices = (slice(i, i + step) for i in range(0, max(lengths.values()) or 1, step))
    return collect(
        Piece(
            {name: array[part] for name, array in arrays.items()}, [0] if ids is None else ids[part]
        )
        for part in slices
    )


def from_clients(clients: Mapping[Any, Any] | Iterable[tuple[Any, Any]]) -> FederatedData:
    """A dataset from `{id: examples}`, or from an iterable of such pairs, which is read once.

    A client's examples are a dict of arrays or a pair `(x, y)`.
    """
    pairs = clients.items() if isinstance(clients, Mapping) else clients
    return collect(Piece(_as_features(examples), [client]) for client, examples in pairs)
