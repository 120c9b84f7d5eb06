"""The federated dataset: a table of examples, and which of its rows each client holds."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import numpy as np
from numpy.typing import ArrayLike

from tff_jax._support import checks
from tff_jax.data import _batching, _splits, _table
from tff_jax.data._table import Features, People, Rows
from tff_jax_executor import api

ClientId = str | bytes | int
Examples = Any  # A dict of arrays, or a pair that becomes the features `x` and `y`.

WEIGHT = "example_weight"  # The feature that says how much an example counts.
IGNORED = -100  # The label that doesn't count, as in PyTorch.

_INT32 = fl.TensorType(np.int32)


class Nobody(int):
    """The id that holds central data. It reads as 0, but can be told from a client's."""


NOBODY = Nobody(0)


class FederatedData:
    """Examples that belong to clients. It never changes, and its splits share its storage.

    It reads like a dict from a client's id to that client's examples, which are a dict of arrays.
    Make one with `from_arrays`, `from_clients`, `read` or `load`.

    Attributes:
        ids: The clients' ids: text, bytes or integers. A position in it is a client's index.
        sizes: The number of examples of each client.
    """

    def __init__(self, ids: Sequence[ClientId], sizes: np.ndarray, rows: Rows) -> None:
        self.ids: Sequence[ClientId] = ids if isinstance(ids, range) else tuple(ids)
        self.sizes = np.array(sizes, np.int64)
        self.sizes.flags.writeable = False
        self._rows, self._starts = rows, np.cumsum(self.sizes) - self.sizes
        self._cohort_types: dict[int, fl.StructType] = {}

    @functools.cached_property
    def features(self) -> Mapping[str, tuple[np.dtype, tuple[int, ...]]]:
        """The dtype and the shape of each feature in one example. Text has the dtype `object`, and
        the arrays of a dict have names such as `x/input_ids`."""
        return {name: (c.dtype, c.shape[1:]) for name, c in self._rows.table.columns.items()}

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self.ids)

    def __contains__(self, client: object) -> bool:
        return client in self._indexes

    def __getitem__(self, client: ClientId) -> Features:
        return _table.nested(self._rows_of(np.array([self._index(client)])).read())

    def __repr__(self) -> str:
        features = ", ".join(f"{name} {_table.form(*each)}" for name, each in self.features.items())
        return f"FederatedData({len(self):,} clients, {self.sizes.sum():,} examples of {features})"

    def select(self, clients: Iterable[ClientId]) -> "FederatedData":
        """A dataset of some of the clients.

        Args:
            clients: Their ids, each once.

        Returns:
            Those clients, in that order.
        """
        indexes = np.array([self._index(client) for client in clients], np.int64)
        if len(np.unique(indexes)) < len(indexes):
            raise ValueError("A client is selected twice; a dataset holds each client once.")
        return self._subset(indexes)

    def map(self, function: Callable[[Features], Examples]) -> "FederatedData":
        """Preprocesses each client's examples, once and now.

        Args:
            function: From a client's dict of arrays to another. The number of examples may change.

        Returns:
            A dataset of the same clients, with storage of its own.
        """
        mapped = from_clients((client, function(self[client])) for client in self.ids)
        rows = mapped._rows.leaking(*self._rows.leaks)
        if np.array_equal(mapped.sizes, self.sizes):  # Each client then still has the same people.
            rows = self._rows.moved(rows.table, rows.numbers)
        return FederatedData(mapped.ids, mapped.sizes, rows)

    def split_clients(
        self,
        fraction: float,
        seed: int = 0,
        *,
        independent: bool = False,
        version: int = _splits.VERSION,
    ) -> "tuple[FederatedData, ...]":
        """Holds out whole clients, to test on those that training never saw.

        Args:
            fraction: Of the clients, from 0 to 1.
            seed: Chooses them, together with their ids.
            independent: Choose each client by itself, as a private run needs. The number held out
                is then only about that fraction.
            version: 1 gives the split that a run stored in that version of the format began with.

        Returns:
            The rest, and the clients held out.
        """
        fraction, seed = checks.number("fraction", fraction, "[0, 1]"), checks.seed(seed)
        checks.integer("version", version, 1 + independent, _splits.VERSION)
        held = _splits.clients(self._keys, fraction, seed, independent, version)
        rows = self._rows if independent else self._rows.leaking(_splits.EXACT_COUNT)
        whole = FederatedData(self.ids, self.sizes, rows)
        return whole._subset(np.flatnonzero(~held)), whole._subset(np.flatnonzero(held))

    def split_examples(
        self, fraction: float, seed: int = 0, *, version: int = _splits.VERSION
    ) -> "tuple[FederatedData, ...]":
        """Holds out part of each client's examples, whatever the other clients have.

        Args:
            fraction: From 0 to 1. A client's count is rounded up or down at random.
            seed: Chooses them, together with the client's id.
            version: 1 gives the split that a run stored in that version of the format began with.

        Returns:
            The rest, and the examples held out. Both have all the clients, if only as empty ones.
        """
        fraction, seed = checks.number("fraction", fraction, "[0, 1]"), checks.seed(seed)
        rows = self._rows
        if checks.integer("version", version, 1, _splits.VERSION) == 1 or is_central(self):
            held = _splits.examples_altogether(self.sizes, fraction, seed)
            rows = rows.leaking(_splits.ALTOGETHER) if len(self) > 1 and fraction else rows
        else:
            held = _splits.examples(self.sizes, self._keys, fraction, seed)
        counts = np.bincount(owners(self)[held], minlength=len(self))
        rest = FederatedData(self.ids, self.sizes - counts, rows.at(~held))
        return rest, FederatedData(self.ids, counts, rows.at(held))

    def batch_type(self, batch_size: int) -> fl.Type:
        """The type of a batch, which an algorithm is built for.

        Args:
            batch_size: The examples in a local step. A short batch is padded to it.

        Returns:
            A struct of each numeric feature, in 32 bits at most, and a boolean `mask`.
        """
        size = checks.integer("batch_size", batch_size, 1, _batching.MAX_PLACES)
        if "mask" in self.features:
            raise ValueError("Batches mark their padding with 'mask'. Rename the feature with map.")
        numeric = {name: form for name, form in self.features.items() if form[0] != object}
        fields = {n: (_table.narrow(d), [size, *shape]) for n, (d, shape) in numeric.items()}
        fields["mask"] = np.dtype(bool), [size]
        return api.to_type(
            _table.nested({n: fields[n] for n in sorted(fields, key=_table.path_of)})
        )

    def cohort(
        self,
        indexes: ArrayLike,
        batch_size: int,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> api.ClientArray:
        """A round's input. No example is copied: batches are indexes into the dataset.

        Args:
            indexes: The clients, as positions in `ids`.
            batch_size: That of the algorithm.
            epochs: The passes over each client's examples; by default one.
            steps: Instead, each client's number of batches.
            seed: Such as `(run_seed, round)`, to shuffle each epoch. Without it, none is. A
                client's order depends on its id, and not on the other clients.

        Returns:
            For each client its `batches`, its `index` and its `size`.
        """
        return self._cohort(indexes, batch_size, False, epochs, steps, seed)

    def _cohort(
        self,
        indexes: ArrayLike,
        batch_size: int,
        by_id: bool,
        epochs: Any = None,  # A run may give an array, with a number for each of the cohort.
        steps: int | None = None,
        seed: int | Sequence[int] | None = None,
    ) -> api.ClientArray:
        member, clients = self._cohort_type(batch_size), positions(self, indexes)
        sizes = self.sizes[clients]
        if not (by_id and isinstance(epochs, np.ndarray)):
            work = _batching.checked_work(epochs, steps)
            epochs, steps = work.get("epochs", 1), work.get("steps")
        shuffle = None if seed is None else np.random.SeedSequence(seed)
        keys = self._keys[clients]
        plan = _batching.plan(keys, sizes, batch_size, epochs, steps, shuffle)
        starts = np.repeat(self._starts[clients], plan.steps)[:, None]
        table, rows = self._rows.table, self._rows.numbers[starts + plan.positions].astype(np.int32)
        leaves: list[Any] = [
            plan.mask if name == "mask" else api.Batches(table.narrowed(name), rows)
            for name in sorted([*table.numeric, "mask"], key=_table.path_of)
        ]
        numbers: Any = np.array([keys % 2**31 if by_id else clients, sizes], np.int32)
        columns = [api.Column.of_sequences(member[0], leaves, plan.steps)]
        columns += [api.Column.of_tensors(_INT32, each) for each in numbers]
        return api.client_array(member, len(clients), columns)

    def _digest(self) -> str:
        names = sorted(self._rows.table.numeric)
        hashes = {name: hashlib.sha256(self.sizes.tobytes()) for name in names}
        for piece in self._rows.pieces(*hashes):
            for name, each in hashes.items():
                each.update(piece[name].tobytes())
        return hashlib.sha256(b"".join(each.digest() for each in hashes.values())).hexdigest()[:16]

    def _leaks(self) -> tuple[str, ...]:
        return self._rows.leaks

    def _cohort_type(self, batch_size: int) -> fl.StructType:
        if batch_size not in self._cohort_types:
            self._cohort_types[batch_size] = cohort_type(self.batch_type(batch_size))
        return self._cohort_types[batch_size]

    @functools.cached_property
    def _indexes(self) -> dict[ClientId, int]:
        return {client: index for index, client in enumerate(self.ids)}

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        """For each client, the number behind its random choices."""
        return _keys(self.ids)

    def _index(self, client: ClientId) -> int:
        if client not in self._indexes:
            raise KeyError(f"No client has the id {client!r}; the first are {list(self.ids[:3])}.")
        return self._indexes[client]

    def _rows_of(self, indexes: np.ndarray) -> Rows:
        sizes = self.sizes[indexes]
        return self._rows.at(np.repeat(self._starts[indexes], sizes) + _batching.ranges(sizes))

    def _subset(self, indexes: np.ndarray) -> "FederatedData":
        ids = [self.ids[index] for index in indexes.tolist()]
        return FederatedData(ids, self.sizes[indexes], self._rows_of(indexes))


def _keys(ids: Sequence[ClientId]) -> np.ndarray:
    """A number for each id that depends on no other. An integer is its own."""

    def key(client: ClientId) -> int:
        if isinstance(client, int):
            return client % 2**64
        raw = client.encode(errors="surrogatepass") if isinstance(client, str) else client
        return int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest())

    return np.fromiter(map(key, ids), np.uint64, len(ids))


def people(data: FederatedData) -> np.ndarray | None:
    """For each example, a number that stands for the id of its person.

    Where no column names the people, they are the clients that the data came with. Central data
    then has none.
    """
    rows = data._rows
    return _keys(rows.people.ids)[rows.people.codes[rows.numbers]] if rows.people else None


def is_as_at_sites(data: FederatedData) -> bool:
    """Whether it is simulated under the rules for what real sites disclose."""
    return data._rows.is_as_at_sites


def only(data: FederatedData, is_kept: np.ndarray) -> FederatedData:
    """The same clients, with the examples that are marked."""
    if is_kept.all():
        return data
    sizes = np.bincount(owners(data)[is_kept], minlength=len(data))
    return FederatedData(data.ids, sizes, data._rows.at(is_kept))


def rows_of(data: FederatedData, indexes: np.ndarray | None = None) -> Rows:
    """The examples of the clients at `indexes`, or of all, client after client."""
    return data._rows if indexes is None else data._rows_of(indexes)


def cohort_by_id(
    data: FederatedData, indexes: ArrayLike, size: int, **work: Any
) -> api.ClientArray:
    """As `data.cohort`, but a client's `index`, and so its random keys, come from its id."""
    return data._cohort(indexes, size, True, **work)


def chances(data: FederatedData, seed: int, stream: int) -> np.ndarray:
    """For each client a number from 0 to below 1, which depends on its id and on no other."""
    return _splits.chances(data._keys, seed, stream)


def is_central(data: FederatedData) -> bool:
    return len(data) == 1 and isinstance(data.ids[0], Nobody)


def owners(data: FederatedData) -> np.ndarray:
    """For each example, its client's position."""
    return np.repeat(np.arange(len(data)), data.sizes)


def positions(data: FederatedData, indexes: ArrayLike) -> np.ndarray:
    array = np.asarray(indexes)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError("Choose a cohort by a list of positions in data.ids, not by ids.")
    if array.size and not 0 <= array.min() <= array.max() < len(data):
        raise IndexError(f"A cohort's positions must be from 0 to {len(data) - 1}.")
    return array.astype(np.int64)


def position(data: FederatedData, client: ClientId) -> int:
    return data._index(client)


def without_empty(data: FederatedData) -> FederatedData:
    return data if data.sizes.all() else data._subset(np.flatnonzero(data.sizes))


def digest(data: FederatedData) -> str:
    """Changes with the clients' sizes, or with any numeric value."""
    return data._digest()


def leaks_of(data: FederatedData) -> tuple[str, ...]:
    """Each way in which a client's examples depend on other clients."""
    return data._leaks()


def ids_digest(data: FederatedData) -> str:
    return hashlib.sha256(data._keys.tobytes()).hexdigest()[:16]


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
    joined = np.concatenate(owners)
    ids = list(map(as_id, codes))
    are_people = not any(isinstance(client, Nobody) for client in ids[:1])
    rows = Rows(writer.finish(), np.arange(len(joined)))
    return group(ids, joined, rows._replace(people=People(ids, joined)) if are_people else rows)


def group(ids: Sequence[ClientId], owners: np.ndarray, rows: Rows) -> FederatedData:
    """Gives each of `rows` to the client at its place in `owners`."""
    if len(owners) >= 2**31:
        raise ValueError("A dataset can have at most 2**31 - 1 examples.")
    sizes = np.bincount(owners, minlength=len(ids))
    return FederatedData(ids, sizes, rows.at(np.argsort(owners, kind="stable")))


def as_id(value: Any) -> ClientId:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and abs(value) >= 2**53:
        raise ValueError(f"The id {value!r} has been rounded. Read its column as text.")
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | bytes | int):
        raise ValueError(f"A client's id must be text, bytes or an integer, got {value!r}.")
    return value


def _as_features(examples: Examples) -> dict[str, Any]:
    if isinstance(examples, tuple) and len(examples) == 2:
        return _table.flattened(dict(zip("xy", examples)))
    if not hasattr(examples, "keys"):
        raise TypeError(
            f"Expected a dict of arrays or a pair (x, y), got a {type(examples).__name__}."
        )
    names = examples.keys()  # A DataFrame is no mapping.
    return _table.flattened({name: examples[name] for name in names})


def from_arrays(examples: Examples, client_ids: Any = None) -> FederatedData:
    """A dataset from arrays that have a row for each example.

    Args:
        examples: A dict of arrays, or a pair that becomes the features `x` and `y`. A feature
            may itself be a dict of arrays, such as a tokenizer gives.
        client_ids: An id for each example. Without it the data is central: one client, 0, to
            partition or to test on.

    Returns:
        A copy of the examples, with the clients in the order in which they first appear.

    Example:
        >>> from tff_jax import data
        >>> data.from_arrays(([0.5, 1.5, 2.5], [0, 1, 1]), ["east", "west", "east"])["east"]["y"]
        array([0, 1])
    """
    arrays = _as_features(examples)
    for name, values in arrays.items():
        if not isinstance(values, np.ndarray) or not values.ndim:
            arrays[name] = _table.as_column(name, values)
    ids = client_ids.tolist() if hasattr(client_ids, "tolist") else client_ids
    lengths = {name: len(array) for name, array in arrays.items()}
    lengths |= {} if ids is None else {"client_ids": len(ids)}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"Expected arrays with one number of examples, got {lengths}.")
    step = _table.rows_in_a_piece(sum(array[:1].nbytes for array in arrays.values()))

    def piece(start: int) -> Piece:
        features = {name: array[start : start + step] for name, array in arrays.items()}
        return Piece(features, [NOBODY] if ids is None else ids[start : start + step])

    return collect(map(piece, range(0, max(lengths.values()) or 1, step)))


def from_clients(
    clients: Mapping[Any, Examples] | Iterable[tuple[ClientId, Examples]],
) -> FederatedData:
    """A dataset from each client's own examples.

    Args:
        clients: `{id: examples}`, or an iterable of such pairs, which is read once. A client's
            examples are a dict of arrays or a pair `(x, y)`.

    Returns:
        A copy of the examples, which goes to scratch files if it is too large for memory.

    Example:
        >>> from tff_jax import data
        >>> data.from_clients({"east": {"x": [0.5, 2.5]}, "west": {"x": [1.5]}})
        FederatedData(2 clients, 3 examples of x float64)
    """
    pairs = clients.items() if isinstance(clients, Mapping) else clients
    return collect(Piece(_as_features(examples), [client]) for client, examples in pairs)
