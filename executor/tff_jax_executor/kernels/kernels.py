"""The JAX function for each stage, and its compiled form on each device."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_jax_executor.kernels import budget, footprints, transfers, xla_pool
from tff_jax_executor.kernels.footprints import Footprint
from tff_jax_executor.kernels.transfers import Bundle
from tff_jax_executor.modules import cpu_rewrites, primitive, translation, updates
from tff_jax_executor.modules.groups import Tensors
from tff_jax_executor.plan import graph, rows
from tff_jax_executor.plan.graph import Env, Tracer, Unwritten, Var
from tff_jax_executor.plan.rows import Feed
from tff_jax_executor.plan.stages import Stage, fixed_bytes
from tff_jax_executor.values import host
from tff_jax_executor.values.devices import Target

Partial = list[Tensors]  # The state of each of a stage's aggregates. An empty one doesn't count.
_LARGE_MODEL_BYTES = 64 << 20


class Layout(NamedTuple):
    """The static sizes of a stage. Each distinct one is compiled."""

    rows: tuple[int, ...] = ()  # Room for the elements of each sequence that the stage gives out.
    capacity: int = 1  # Room for clients in a chunk.
    group: int = 1  # Clients to vectorize together.
    ragged: bool = False  # Whether their sequences differ in length.


class ChunkInputs(NamedTuple):
    feeds: list[Feed]  # For each input that differs by client.
    starts: list[Any]  # For each sequence that the stage gives out, each client's first row.
    count: Any  # Of clients.


Inputs = ChunkInputs | Bundle


class Kernels:
    """For a target, compiled functions. For `None`, ones to call under the user's own trace."""

    def __init__(self, stage: Stage, target: Target | None) -> None:
        self._stage = stage
        self._tracer = Tracer(lambda module, xs, _: primitive.call_differentiably(module, xs))
        self._footprints: dict[Any, Footprint] = {}
        self.run: Any = self._clients if stage.at_clients else self._server
        self.merge: Callable[..., Any] = self._merge
        self.largest_group: int | None = None  # Set once a larger one has run out of memory.
        self.turn: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self._moves_onto_pool = False
        self._turns: dict[Layout, threading.Semaphore] = {}
        self._compiling = threading.Lock()
        self._is_large = stage.at_clients and fixed_bytes(stage.shared) >= _LARGE_MODEL_BYTES
        if target is None:
            return
        call = functools.partial(translation.call, platform=target.platform)
        self._tracer = Tracer(call, has_secret_noise=target.has_secret_noise)
        options = None
        if target.is_cpu:
            modules = list(graph.modules([*stage.ops, *stage.aggregates]))
            if any(map(xla_pool.may_wait, modules)):
                self.turn = xla_pool.turn()
            else:
                self._moves_onto_pool = True
            shapes = map(updates.narrow_weights, modules)
            self._tracer = self._tracer._replace(transposed=frozenset().union(*shapes))
            tensors = len(stage.shared) + len(stage.per_client)
            on_one_core = stage.at_clients and not self._is_large
            options = cpu_rewrites.compiler_options(on_one_core=on_one_core, tensors=tensors)
        self.run = target.jit(self.run, options, static_argnums=0)
        self.merge = target.jit(self.merge, options, static_argnums=0)

    def footprint(self, layout: Layout, shared: Tensors, inputs: Inputs) -> Footprint:
        """Traces a client stage without compiling it. A run with these arguments reuses that."""
        leaves, structure = jax.tree.flatten((shared, inputs))
        key = layout, structure, tuple(leaf.shape for leaf in leaves)
        if key not in self._footprints:
            try:
                traced = self.run.trace(layout, shared, inputs)
                found = footprints.of(traced.jaxpr.jaxpr, "client")
            except NotImplementedError as error:
                found = Footprint(refusal=str(error).partition("\n")[0])
            self._footprints[key] = found
        return self._footprints[key]

    def room(self, layout: Layout, shared: Tensors, inputs: Inputs) -> threading.Semaphore:
        """On the CPU, to hold while it runs. The run reuses what is compiled here."""
        with self._compiling:
            if layout not in self._turns:
                compiled = self.run.lower(layout, shared, inputs).compile()
                self._turns[layout] = budget.turns(compiled, self._is_large)
                if self._is_large:
                    host.release_freed_memory()
        return self._turns[layout]

    def _env(self, shared: Tensors) -> Env:
        values = (value.at(np.int32(0)) if isinstance(value, Feed) else value for value in shared)
        return dict(zip(self._stage.shared, values))

    def _merge(self, layout: Layout, shared: Tensors, partials: Sequence[Partial]) -> Partial:
        env, tracer = self._env(shared), self._tracer
        merged = []
        for index, aggregate in enumerate(self._stage.aggregates):
            states = [partial[index] for partial in partials if partial[index]]
            states = states or [aggregate.of_no_clients(env)]
            merge = functools.partial(aggregate.merge, env=env, tracer=tracer)
            merged.append(functools.reduce(merge, states))
        return merged

    def _server(
        self, layout: Layout, shared: Tensors, partials: Sequence[Partial]
    ) -> tuple[Tensors, list[Tensors]]:
        """Returns each tensor that the stage gives out, and the rows of each sequence."""
        stage, env, tracer = self._stage, self._env(shared), self._tracer
        for aggregate, state in zip(stage.aggregates, self._merge(layout, shared, partials)):
            env.update(zip(aggregate.outputs, state))
        graph.trace(stage.ops, env, tracer)
        sequences = [_unwritten(env, var) for var in stage.sequences]
        shapes = [jax.eval_shape(functools.partial(each.example, tracer)) for each in sequences]
        rooms = map(_rooms, shapes, layout.rows)
        written = [each.write(room, np.int32(0), tracer) for each, room in zip(sequences, rooms)]
        return [env[var] for var in stage.tensors], written

    def _clients(
        self, layout: Layout, shared: Tensors, inputs: Inputs
    ) -> tuple[Tensors, list[Tensors], Partial]:
        """Runs the clients of a chunk.

        Returns each tensor that the stage gives out, with a row for each client, the rows of each
        sequence, and the partial aggregates.
        """
        stage, env, group = self._stage, self._env(shared), layout.group
        feeds, starts, count = transfers.unbundle(inputs)
        if self._moves_onto_pool:
            count = xla_pool.move_onto(count, jax.tree.leaves(shared))
        tracer = self._tracer
        if group > 1:
            tracer = tracer._replace(active=np.True_, ragged=layout.ragged)

        def evaluate(index: jax.Array) -> Env:
            mine = env | {var: feed.at(index) for var, feed in zip(stage.per_client, feeds)}
            graph.trace(stage.ops, mine, tracer)
            return mine

        def elements(index: jax.Array) -> list[Tensors]:
            mine = evaluate(index)
            return [_unwritten(mine, var).example(tracer) for var in stage.sequences]

        @jax.jit  # So that it is traced once, though called for its shapes first.
        def client(index: jax.Array, written: list[Tensors]) -> Any:
            mine = evaluate(index)
            written = [
                _unwritten(mine, var).write(arrays, rows.pick(first_rows, index), tracer)
                for var, arrays, first_rows in zip(stage.sequences, written, starts)
            ]
            values = [[mine[var] for var in each.values] for each in stage.aggregates]
            return [mine[var] for var in stage.tensors], written, values

        def step(index: jax.Array, carry: Any) -> Any:
            stacked, written, partial = carry
            first, folds = index * np.int32(group), zip(stage.aggregates, partial)
            if group == 1:
                tensors, written, values = client(first, written)
                tensors = [x[None] for x in tensors]
                partial = [a.add(old, x, env, self._tracer) for (a, old), x in zip(folds, values)]
            else:
                # The last group is filled up with copies of its last client, which don't count.
                members = jnp.minimum(first + np.arange(group, dtype=np.int32), count - 1)
                together = jax.vmap(client, (0, None), (0, None, 0))
                tensors, written, values = together(members, written)
                counted = jnp.minimum(count - first, group)
                partial = [
                    a.add_group(old, x, counted, env, self._tracer)
                    for (a, old), x in zip(folds, values)
                ]
            return [rows.put(*pair, first) for pair in zip(stacked, tensors)], written, partial

        element_shapes = jax.eval_shape(elements, np.int32(0)) if stage.sequences else []
        written = list(map(_rooms, element_shapes, layout.rows))
        tensor_shapes, _, value_shapes = client.trace(np.int32(0), written).out_info
        stacked = _rooms(tensor_shapes, -(-layout.capacity // group) * group)
        partial = [a.start(shapes, env) for a, shapes in zip(stage.aggregates, value_shapes)]
        groups = count if group == 1 else lax.div(count + np.int32(group - 1), np.int32(group))
        return graph.repeat(groups, step, (stacked, written, partial), tracer)


def _unwritten(env: Env, var: Var) -> Unwritten:
    return env[var] if isinstance(env[var], Unwritten) else Unwritten(env[var])


def _rooms(shapes: Sequence[jax.ShapeDtypeStruct], count: int) -> Tensors:
    """For each of `shapes`, an array with `count` rows of it."""
    return [jnp.zeros((count, *x.shape), x.dtype) for x in shapes]
