"""The JAX function that runs all the stages of a plan, once for each call of a series."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_jax_executor.kernels import transfers
from tff_jax_executor.kernels.kernels import ChunkInputs, Layout, Partial
from tff_jax_executor.kernels.programs import Plan
from tff_jax_executor.modules.groups import Tensors
from tff_jax_executor.plan import rows
from tff_jax_executor.plan.graph import Env, Var
from tff_jax_executor.plan.rows import Feed
from tff_jax_executor.plan.stages import Stage
from tff_jax_executor.series import packing
from tff_jax_executor.values.devices import Target
from tff_jax_executor.values.pools import SPARE_ROW
from tff_jax_proto import structs

Arrays = dict[int, Any]  # Those of a `Pool`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tap:
    """`PoolRows` as the kernel takes them."""

    rows: Any
    fixed: Arrays  # The values of those of its leaves that the pool holds only once.
    pool: int = dataclasses.field(metadata={"static": True})  # Its place among the launch's pools.
    leaves: tuple[int, ...] = dataclasses.field(metadata={"static": True})


class Inputs(NamedTuple):
    """What the host sends for a launch.

    The clients of all calls are numbered together, call after call and shard after shard.
    """

    arguments: list[Tap | Tensors]  # For each field, a tap, or a tensor or a `Feed` for each leaf.
    results: dict[int, Tap]  # The fields of the result that go to pools, by their places.
    constants: Tensors  # The values of `constants_read`.
    client_index: Feed | None  # Each client's place in its call's cohort, if the plan reads that.
    firsts: Any  # For each call and each shard, the number of its first client.
    counts: Any  # Likewise, how many clients it has.
    calls: Any  # The number of calls. The arrays have room for more.


class Outputs(NamedTuple):
    """What a launch gives."""

    written: list[Arrays]  # The new contents of the pools that get results.
    packed: Any  # A row for each call, with its other results.
    # By a pool's place, a copy of the server's value from the last call. Reading that from the pool
    # would take an accelerator another launch. The host reads a CPU's pool directly.
    latest: dict[int, Arrays]


def constants_read(plan: Plan) -> list[Var]:
    """Returns the constants that are arguments of stages, and so of the kernel."""
    read = (var for stage in plan.stages for var in stage.shared if var in plan.graph.constants)
    return list(dict.fromkeys(read))


def packed_variables(plan: Plan, pooled: Sequence[int]) -> list[Var]:
    """Returns what the host gets of each call: the result's other fields, and then the checks."""
    fields = [field for place, field in enumerate(plan.graph.result) if place not in pooled]
    return [*structs.flatten(tuple(fields)), *(offender for _, offender in plan.graph.checks)]


def run(
    plan: Plan,
    target: Target,
    layout: Layout,
    written: list[Arrays],
    read: list[Arrays],
    sent: Any,
    padded_calls: Any = None,
) -> Outputs:
    """Makes the calls of one launch.

    Args:
        plan: The program.
        target: The device.
        layout: That of every client stage. Its capacity is the most clients in a call.
        written: The pools that get results. They come first in the numbering of pools.
        read: The other pools.
        sent: The `Inputs`, which may be bundled.
        padded_calls: If given, the launch is padded to so many calls, which have no effect.
    """
    inputs: Inputs = transfers.unbundle(sent)
    returned = packed_variables(plan, list(inputs.results))

    def step(number: jax.Array, carry: Any) -> Any:
        written, packed = carry
        call = _Call(plan, target, layout, inputs, lax.convert_element_type(number, np.int32))
        call.bind([*written, *read])
        call.run_stages()
        words = packing.pack([call.env[var] for var in returned])
        return call.stored_in(written), rows.put(packed, words[None], number)

    width = packing.word_count([var.type_signature for var in returned])
    packed = jnp.zeros((len(inputs.counts), width), np.uint32)
    calls = inputs.calls if padded_calls is None else padded_calls
    written, packed = lax.fori_loop(np.int32(0), calls, step, (written, packed))

    latest = {}
    for place, tap in inputs.results.items():
        if not target.is_cpu and not structs.is_per_client(plan.result_type[place]):
            row = rows.pick(tap.rows, inputs.calls - np.int32(1))
            latest[tap.pool] = {leaf: rows.pick(x, row) for leaf, x in written[tap.pool].items()}
    return Outputs(written, packed, latest)


class _Call:
    """One traced call.

    It does the same arithmetic as the engine's separate stages. For that it adds up the same shards
    in the same order, and puts a barrier wherever the engine goes from one XLA program to the next.
    """

    def __init__(
        self, plan: Plan, target: Target, layout: Layout, inputs: Inputs, number: jax.Array
    ) -> None:
        self.env: Env = dict(plan.graph.constants)
        self._plan = plan
        self._target = target
        self._layout = layout
        self._inputs = inputs
        self._number = number
        self._counts = rows.pick(inputs.counts, number)
        firsts = rows.pick(inputs.firsts, number)
        self._first = firsts[0]
        self._offsets = firsts - self._first  # Where each shard begins among this call's clients.

    def bind(self, pools: list[Arrays]) -> None:
        """Gives the parameter's variables their values.

        In `env`, a value that differs by client is a `Feed` of this call's clients.
        """
        graph = self._plan.graph
        inputs = self._inputs
        self.env.update(zip(constants_read(self._plan), inputs.constants))
        if inputs.client_index is not None:
            self.env[graph.client_index] = inputs.client_index.after(self._first)
        types = self._plan.function.type_signature.parameter
        for variables, type_spec, given in zip(graph.parameter, types, inputs.arguments):
            is_per_client = structs.is_per_client(type_spec)
            if isinstance(given, Tap):
                values = self._read(given, pools[given.pool], is_per_client)
            elif is_per_client:
                values = [feed.after(self._first) for feed in given]
            else:
                values = given
            self.env.update(zip(structs.flatten(variables), values, strict=True))

    def run_stages(self) -> None:
        total: Partial = []
        for stage in self._plan.stages:
            if stage.at_clients:
                total = self._run_clients(stage)
            else:
                self._run_server(stage, total)

    def stored_in(self, pools: list[Arrays]) -> list[Arrays]:
        """Returns the pools with this call's results in them."""
        pools = [dict(arrays) for arrays in pools]
        for place, tap in self._inputs.results.items():
            arrays = pools[tap.pool]
            is_per_client = structs.is_per_client(self._plan.result_type[place])
            for leaf, var in zip(tap.leaves, structs.flatten(self._plan.graph.result[place])):
                if leaf in tap.fixed:
                    continue
                if is_per_client:
                    arrays[leaf] = arrays[leaf].at[self._client_rows(tap)].set(self._stacked(var))
                else:
                    row = rows.pick(tap.rows, self._number)
                    arrays[leaf] = rows.put(arrays[leaf], jnp.asarray(self.env[var])[None], row)
        return pools

    def _read(self, tap: Tap, arrays: Arrays, is_per_client: bool) -> Tensors:
        leaves = [leaf for leaf in tap.leaves if leaf not in tap.fixed]
        if is_per_client:
            chosen = self._client_rows(tap)
            found = [jnp.take(arrays[leaf], chosen, axis=0, mode="clip") for leaf in leaves]
            return list(map(Feed.of_rows, lax.optimization_barrier(found)))
        row = rows.pick(tap.rows, self._number)
        found = lax.optimization_barrier([rows.pick(arrays[leaf], row) for leaf in leaves])
        by_leaf = dict(zip(leaves, found)) | tap.fixed
        return [by_leaf[leaf] for leaf in tap.leaves]

    def _client_rows(self, tap: Tap) -> Any:
        """Returns the row of each of this call's clients, and then the spare row as padding."""
        places = np.arange(self._layout.capacity, dtype=np.int32)
        own = jnp.take(tap.rows, self._first + places, mode="clip")
        return jnp.where(places < self._counts.sum(), own, np.int32(SPARE_ROW))

    def _stacked(self, var: Var) -> Any:
        """Returns a result for each client. If they all have the same one, it is returned once."""
        value = self.env[var]
        if not isinstance(value, Feed):
            return value
        return jax.vmap(value.at)(np.arange(self._layout.capacity, dtype=np.int32))

    def _run_server(self, stage: Stage, total: Partial) -> None:
        kernels = self._plan.kernels(stage, self._target)
        shared = [self.env[var] for var in stage.shared]
        tensors, _ = kernels.trace_server(Layout(), shared, [total] if stage.aggregates else [])
        self.env.update(zip(stage.tensors, lax.optimization_barrier(tensors)))

    def _run_clients(self, stage: Stage) -> Partial:
        """Runs the shards one after another, and returns their merged aggregates."""
        kernels = self._plan.kernels(stage, self._target)
        layout = self._layout
        shared = [self.env[var] for var in stage.shared]

        def run_shard(shard: Any, carry: tuple[Tensors, Partial]) -> tuple[Tensors, Partial]:
            stored, total = carry
            offset = rows.pick(self._offsets, shard)
            count = rows.pick(self._counts, shard)
            feeds = [self.env[var].after(offset) for var in stage.per_client]
            tensors, _, partial = kernels.trace_clients(
                layout, shared, ChunkInputs(feeds, [], count)
            )
            # The next shard writes over this one's padding.
            stored = [
                rows.put(array, new[: layout.capacity], offset)
                for array, new in zip(stored, tensors)
            ]
            if len(self._counts) > 1:
                merged = kernels.trace_merge(Layout(), shared, [total, partial])
                partial = _select(shard > 0, merged, partial)
            return stored, _select(count > 0, partial, total)

        types = [var.type_signature for var in stage.tensors]
        stored = [jnp.zeros((2 * layout.capacity, *t.shape), t.dtype) for t in types]
        carry = stored, kernels.trace_merge(Layout(), shared, [])
        if len(self._counts) == 1:
            carry = run_shard(np.int32(0), carry)
        else:
            shards = (self._counts > 0).sum(dtype=np.int32)
            carry = lax.fori_loop(np.int32(0), shards, run_shard, carry)
        stored, total = lax.optimization_barrier(carry)
        self.env.update(zip(stage.tensors, map(Feed.of_rows, stored)))
        return total


def _select(condition: Any, a: Partial, b: Partial) -> Partial:
    return jax.tree.map(functools.partial(lax.select, condition), a, b)
