"""The host's side of a series: whether a program suits one, its arguments, and its results."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import jax
import numpy as np

from tff_jax_executor.kernels import cohort, feeds, strategy, transfers, xla_pool
from tff_jax_executor.kernels.kernels import Layout
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.modules import costs
from tff_jax_executor.plan import graph, stages
from tff_jax_executor.plan.graph import Var
from tff_jax_executor.plan.rows import Feed
from tff_jax_executor.series import kernel
from tff_jax_executor.series.launches import Executables, Launch, executables_of
from tff_jax_executor.values import arguments, buffers
from tff_jax_executor.values.columns import Column
from tff_jax_executor.values.pools import Pool, PoolRows
from tff_jax_executor.values.results import converter
from tff_jax_executor.values.stores import ListStore, Packed
from tff_jax_executor.workers.threads import Threads
from tff_jax_proto import structs

# On a CPU a series runs on one core. A call of more than about this is faster on all of them.
_SMALL_SECONDS = 4e-3
_SECONDS_FOR_A_CLIENT = 1e-4  # What it costs a plain call to return one client's result.
_SMALL_BYTES = 16 << 20  # Reading more weights than this takes longer, whatever is done with them.
_LEAST_CAPACITY = 16
_CPU_CLIENTS = 1 << 12  # On a CPU all small series get this room, and so share compiled code.


class Room(NamedTuple):
    """The sizes that a series is compiled for. If a launch needs more, it compiles again."""

    calls: int  # In a launch. This one is a strict limit.
    cohort: int  # The clients of one call.
    clients: int  # Those of all the calls of a launch.
    elements: int  # Those of all these clients' sequences.
    is_ragged: bool  # Whether the sequences of a call's clients may differ in length.


class Repeated(NamedTuple):
    """An argument at clients that is the same in every call of every launch."""

    clients: Any


def is_possible(plan: Plan, workers: Threads) -> bool:
    """Whether the program can run as a series on these workers.

    It must take and return a struct of tensors of known shapes. Clients may also take sequences.
    """
    target = workers.target
    if target is None or len(set(workers.targets)) > 1:
        return False
    function = plan.function.type_signature
    if not all(isinstance(each, fl.StructType) for each in (function.parameter, function.result)):
        return False
    results = structs.flatten(plan.graph.result)
    tensors = [*results, *_shared_parameters(plan)]
    for stage in plan.stages:
        tensors += [*stage.shared, *stage.outputs]
        tensors += [var for each in stage.aggregates for var in (*each.values, *each.outputs)]
    for var in plan.graph.per_client:
        is_sequence = isinstance(var.type_signature, fl.SequenceType)
        tensors += graph.variables(var.type_signature.element) if is_sequence else [var]
    if not all(map(stages.is_fixed, tensors)):
        return False
    if any(var.type_signature.dtype.kind == "c" for var in results):
        return False
    return not (target.is_cpu and any(map(xla_pool.may_wait, plan.modules)))


class Series:
    """Launches calls of one program, many at a time.

    A launch's arguments are those of one call, with these differences:

    - A value at the clients has the clients of all the calls, one call after another, or it is
      `Repeated`.
    - Any argument may be `PoolRows`, and so differ from call to call or be an earlier result.
    """

    def __init__(self, plan: Plan, type_spec: fl.FunctionType, workers: Threads) -> None:
        """`type_spec` is the plan's type, with Python containers. `is_possible` must hold."""
        assert workers.target
        self.target = workers.target
        self.type_signature = type_spec
        self._plan = plan
        self._workers = workers
        self._room: Room | None = None
        self._layouts: dict[tuple[Room, int], Layout] = {}
        self._repeated: dict[Var, Packed] = {}
        self._converters: dict[tuple[int, ...], Callable[[Iterator[Any]], list[Any]]] = {}

    def grouped_for(self, clients: int) -> int:
        """Returns the size of cohort whose groups a call of so many gets, or 0 if it gets none.

        The calls of one launch must agree in this.
        """
        grouping = self._workers.grouping
        if not strategy.vectorizes(self.target, grouping):
            return 0
        if grouping.usual_cohort:
            return grouping.usual_cohort
        if clients > cohort.MAX_CLIENTS:
            return clients
        return strategy.even_group(clients, cohort.MAX_CLIENTS)

    def suits(self, clients: int, elements: float) -> bool:
        """Whether a series is the faster way to make a call of this size."""
        if not self.target.is_cpu:
            return True
        if any(stages.fixed_bytes(stage.shared) > _SMALL_BYTES for stage in self._plan.stages):
            return False
        seconds = 0.0
        for stage in self._plan.stages:
            for op in [*stage.ops, *stage.aggregates]:
                times: float = clients if stage.at_clients else 1
                if isinstance(op, graph.Reduce):
                    times = elements
                seconds += max(times, 1) * sum(map(costs.seconds, graph.modules([op])))
        fields = filter(structs.is_per_client, self._plan.result_type)
        returns_to_clients = any(structs.leaf_types(field.member) for field in fields)
        return seconds < _SMALL_SECONDS + returns_to_clients * clients * _SECONDS_FOR_A_CLIENT

    def returns_alike(self, place: int) -> bool:
        """Whether this field of the result has the leaves of the argument's, in the same order."""
        given = self.type_signature.parameter[place].member
        returned = self.type_signature.result[place].member
        leaves = structs.leaf_types(given)
        is_in_order = structs.leaf_order(returned, given) == list(range(len(leaves)))
        return is_in_order and structs.leaf_types(returned) == leaves

    def pool(self, place: int, size: int) -> Pool:
        """Makes a pool for a field that the program `returns_alike`."""
        type_spec = self.type_signature.result[place]
        given = structs.flatten(self._plan.graph.parameter[place])
        returned = structs.flatten(self._plan.graph.result[place])
        fixed = []
        if not structs.is_per_client(type_spec):
            fixed = [leaf for leaf, (a, b) in enumerate(zip(given, returned)) if a is b]
        return Pool(type_spec.member, size, self.target, fixed)

    def changing_bytes(self, result: int) -> int:
        """Returns the size of a field of the result, without the server's unchanged arguments."""
        unchanged = _shared_parameters(self._plan)
        returned = structs.flatten(self._plan.graph.result[result])
        return stages.fixed_bytes(var for var in returned if var not in unchanged)

    def prepare(
        self,
        argument: Sequence[Any],
        counts: np.ndarray,
        room: Room,
        results: Mapping[int, PoolRows] | None = None,
    ) -> Launch:
        """Stages a launch, for the caller to start.

        Args:
            argument: The parameter's fields.
            counts: The number of clients in each call.
            room: The sizes that this launch and later ones are expected to need.
            results: Where to leave fields of the result, by their places. All that differ by client
                must be among them.
        """
        results = results or {}
        device = self.target.device
        types = list(self.type_signature.parameter)
        fields = [_read(value, type_spec) for value, type_spec in zip(argument, types, strict=True)]
        columns = self._columns(fields, len(counts))
        room = self._enough(room, counts, columns)
        self._room = room
        order, shard_counts = self._sharded(columns, counts, room)

        written = list(dict.fromkeys(each.part.pool for each in results.values()))
        read = [each.part.pool for each in fields if isinstance(each, PoolRows)]
        pools = list(dict.fromkeys([*written, *read]))

        def tap(given: PoolRows, type_spec: fl.Type) -> kernel.Tap:
            pool, leaves = given.part
            if structs.is_per_client(type_spec):
                rows = feeds.padded(given.rows[order], room.clients)
            else:
                rows = feeds.padded(given.rows, room.calls)
            fixed = {
                leaf: feeds.placed(pool.fixed[leaf], device)
                for leaf in leaves
                if leaf in pool.fixed
            }
            return kernel.Tap(rows, fixed, pools.index(pool), leaves)

        def staged(value: Any, type_spec: fl.Type, variables: Any) -> Any:
            if isinstance(value, PoolRows):
                return tap(value, type_spec)
            if not structs.is_per_client(type_spec):
                return [feeds.placed(tensor, device) for tensor in structs.flatten(value)]
            is_repeated = isinstance(value, Repeated)
            return [
                self._feed(var, columns[var], order, room, is_repeated)
                for var in structs.flatten(variables)
            ]

        plan = self._plan
        constants = plan.placed_constants(self.target)
        shard_ends = np.cumsum(shard_counts, dtype=np.int32).reshape(shard_counts.shape)
        inputs = kernel.Inputs(
            arguments=list(map(staged, fields, types, plan.graph.parameter)),
            results={i: tap(each, self.type_signature.result[i]) for i, each in results.items()},
            constants=[constants[var, device] for var in kernel.constants_read(plan)],
            client_index=self._client_index(order, counts, room),
            firsts=shard_ends - shard_counts,
            counts=shard_counts,
            calls=np.int32(len(counts)),
        )
        launch = Launch(
            executables=self._executables,
            to_python=self._converter(tuple(results)),
            pooled=results,
            written=written,
            read=pools[len(written) :],
            sent=inputs if self.target.is_cpu else transfers.bundle(inputs),
            calls=len(counts),
        )
        launch.layout = self._layout(launch, room, int(counts.max()))
        return launch

    @functools.cached_property
    def _executables(self) -> Executables:
        return executables_of(self._plan, self.target)

    def _converter(self, pooled: tuple[int, ...]) -> Callable[[Iterator[Any]], list[Any]]:
        if pooled not in self._converters:
            result = enumerate(self.type_signature.result)
            types = [structs.member(field) for place, field in result if place not in pooled]
            converters = [converter(each, tensor=lambda tensor: tensor) for each in types]
            self._converters[pooled] = lambda leaves: [
                convert(structs.unflatten(each, leaves)) for each, convert in zip(types, converters)
            ]
        return self._converters[pooled]

    def _columns(self, fields: Sequence[Any], calls: int) -> dict[Var, Column]:
        """Returns each input that the host has for every client of every call."""
        columns: dict[Var, Column] = {}
        for value, variables in zip(fields, self._plan.graph.parameter):
            clients = value
            if isinstance(value, Repeated):
                clients = value.clients.take(np.tile(np.arange(value.clients.count), calls))
            columns |= dict(zip(structs.flatten(variables), getattr(clients, "columns", ())))
        return columns

    def _enough(self, wanted: Room, counts: np.ndarray, columns: Mapping[Var, Column]) -> Room:
        """Returns room for this launch. It never shrinks, so that later ones compile nothing."""
        had = self._room or wanted
        largest = int(counts.max())
        capacity = had.cohort if largest <= had.cohort else buffers.bucket(largest)
        clients = max(had.clients, int(counts.sum()))
        stores = [column.store for column in columns.values() if column.lengths is not None]
        elements = max([had.elements, *map(_row_count, stores)])
        is_cpu = self.target.is_cpu
        return wanted._replace(
            cohort=buffers.bucket(capacity, _LEAST_CAPACITY) if is_cpu else capacity,
            clients=buffers.bucket(clients, _CPU_CLIENTS if is_cpu else 1),
            elements=buffers.bucket(elements),
        )

    def _sharded(
        self, columns: Mapping[Var, Column], counts: np.ndarray, room: Room
    ) -> tuple[np.ndarray, np.ndarray]:
        """Divides each call's cohort as the engine would.

        Returns all the clients in the kernel's order, and the size of each shard of each call.
        """
        threads = len(self._workers.targets)
        read = [column for var, column in columns.items() if var in self._plan.client_inputs]
        work = cohort.work(read, int(counts.sum()))
        sizes = np.zeros((room.calls, threads), np.int32)
        order = [np.zeros(0, np.int64)]
        known: dict[bytes, list[np.ndarray]] = {}  # Many calls have clients of the same sizes.
        first = 0
        for call, count in enumerate(counts.tolist()):
            own = work[first : first + count]
            key = own.tobytes()
            if key not in known:
                known[key] = cohort.balance(own, min(threads, count))
            for number, shard in enumerate(known[key]):
                order.append(first + shard)
                sizes[call, number] = len(shard)
            first += count
        return np.concatenate(order), sizes

    def _feed(
        self, var: Var, column: Column, order: np.ndarray, room: Room, is_repeated: bool
    ) -> Feed:
        """Makes a feed of the column's whole store, with its clients in this order."""
        store = column.store
        assert isinstance(store, ListStore)
        device = self.target.device
        count = _row_count(store)
        if not is_repeated:
            capacity = room.clients if column.lengths is None else room.elements
            if column.lengths is not None and self.target.is_cpu:
                capacity = feeds.row_capacity(store, capacity, self.target)
            packed = store.pack(np.arange(count), (0,), capacity, device)
        elif var in self._repeated:
            packed = self._repeated[var]
        else:  # It goes to the device once.
            capacity = buffers.resident_rows(count, store.copied_bytes())
            with jax.enable_x64(True):
                packed = jax.device_put(
                    store.pack(np.arange(count), (0,), capacity, device), device
                )
            self._repeated[var] = packed
        starts = feeds.padded(column.starts[order], room.clients)
        if column.lengths is None:
            return Feed(packed, starts, None)
        lengths = feeds.padded(column.lengths[order], room.clients)
        return Feed(packed, np.where(lengths > 0, starts, np.int32(0)), lengths)

    def _client_index(self, order: np.ndarray, counts: np.ndarray, room: Room) -> Feed | None:
        if self._plan.graph.client_index not in self._plan.client_inputs:
            return None
        places = order - np.repeat(np.cumsum(counts) - counts, counts)
        return Feed.of_rows(feeds.padded(places, room.clients))

    def _layout(self, launch: Launch, room: Room, largest: int) -> Layout:
        """Chooses the size of a group, for a launch whose largest call has so many clients."""
        ungrouped = Layout(capacity=room.cohort)
        clients = self.grouped_for(largest)
        if not clients:
            return ungrouped
        grouping = self._workers.grouping
        usual = cohort.even_chunk(clients, len(self._workers.targets))
        if (room, usual) not in self._layouts:
            ungrouped = ungrouped._replace(ragged=room.is_ragged)
            layout, _ = strategy.grouped(
                ungrouped, usual, None, self.target, grouping, launch.footprint
            )
            self._layouts[room, usual] = layout
        return self._layouts[room, usual]


def _shared_parameters(plan: Plan) -> set[Var]:
    return set(structs.flatten(plan.graph.parameter)) - set(plan.graph.per_client)


def _read(value: Any, type_spec: fl.Type) -> Any:
    """Returns a field of the argument in columnar form."""
    if isinstance(value, PoolRows):
        return value
    if isinstance(value, Repeated):
        return Repeated(arguments.ingest(value.clients, type_spec))
    return arguments.ingest(value, type_spec)


def _row_count(store: Any) -> int:
    return len(store.leaves[0])
