"""The JAX function for each stage, and its compiled form on each device."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_jax_executor import devices
from tff_jax_executor.compiled import graph, rows
from tff_jax_executor.compiled.graph import Env, Tracer
from tff_jax_executor.compiled.rows import Feed, Rows
from tff_jax_executor.compiled.stages import Stage
from tff_jax_executor.devices import Device
from tff_jax_executor.modules import cpu_rewrites, primitive, translation

_log = logging.getLogger("tff_jax")

Partial = list[list[Any]]  # The state of each of a stage's aggregates.


class Layout(NamedTuple):
    """The static sizes of a stage. Each distinct one is compiled."""

    max_length: int = 0  # Of any sequence that the stage writes out.
    capacity: int = 1  # Room for clients in a chunk; a whole number of groups.
    max_group: int = 1  # Clients to vectorize together,
    group_bytes: int | None = None  # or fewer, to keep their working memory under this.


class Kernels:
    """For a device, compiled functions. For `None`, ones to call under the user's own trace."""

    def __init__(self, stage: Stage, device: Device | None) -> None:
        self._stage = stage
        self._tracer = Tracer(primitive.call_differentiably)
        self.run: Callable[..., Any] = self._clients if stage.at_clients else self._server
        self.merge: Callable[..., Any] = self._merge
        if device is not None:
            platform = devices.lowering_platform(device)
            self._tracer = Tracer(functools.partial(translation.call, platform=platform))
            options = None
            if platform == "cpu":
                shapes = map(cpu_rewrites.narrow_weights, graph.modules(stage.ops))
                self._tracer = self._tracer._replace(transposed=frozenset().union(*shapes))
                options = cpu_rewrites.compiler_options(
                    at_clients=stage.at_clients, tensors=len(stage.shared) + len(stage.per_client)
                )
            sharding = jax.sharding.make_single_device_sharding(device)
            jit = functools.partial(
                jax.jit,
                static_argnums=0,
                in_shardings=sharding,
                out_shardings=sharding,
                compiler_options=options,
            )
            self.run, self.merge = jit(self.run), jit(self.merge)

    def _env(self, shared: Sequence[Any]) -> Env:
        values = (value.at(np.int32(0)) if isinstance(value, Feed) else value for value in shared)
        return dict(zip(self._stage.shared, values))

    def _outputs(self, env: Env) -> list[tuple[Any, ...]]:
        """Each output as stacked rows: one for a tensor, and one for each element of a sequence."""
        values = (env[var] for var in self._stage.outputs)
        return [v.packed.parts[0] if isinstance(v, Rows) else (v[None],) for v in values]

    def _merge(self, layout: Layout, shared: Sequence[Any], partials: Sequence[Partial]) -> Partial:
        env, tracer = self._env(shared), self._tracer
        merged = []
        for index, aggregate in enumerate(self._stage.aggregates):
            states = [partial[index] for partial in partials] or [aggregate.of_no_clients(env)]
            merge = functools.partial(aggregate.merge, env=env, tracer=tracer)
            merged.append(functools.reduce(merge, states))
        return merged

    def _server(self, layout: Layout, shared: Sequence[Any], partials: Sequence[Partial]) -> Any:
        """Returns each output: a tensor, or the stacked elements of a sequence."""
        env = self._env(shared)
        for aggregate, state in zip(self._stage.aggregates, self._merge(layout, shared, partials)):
            env.update(zip(aggregate.outputs, state))
        graph.trace(self._stage.ops, env, self._tracer._replace(max_length=layout.max_length))
        values = (env[var] for var in self._stage.outputs)
        return [value.packed.parts[0] if isinstance(value, Rows) else value for value in values]

    def _clients(
        self, layout: Layout, shared: Sequence[Any], feeds: Sequence[Feed], count: Any
    ) -> tuple[list[tuple[Any, ...]], Partial, Any]:
        """Runs the first `count` clients of a chunk.

        Returns the rows of each output, the partial aggregates, and the size of group used.
        """
        stage, env = self._stage, self._env(shared)
        tracer = self._tracer._replace(
            max_length=layout.max_length, vectorized=layout.max_group > 1
        )

        @jax.jit  # So that it is traced once, though called for its shapes first.
        def client(index: Any) -> Any:
            mine = env | {var: feed.at(index) for var, feed in zip(stage.per_client, feeds)}
            graph.trace(stage.ops, mine, tracer)
            return self._outputs(mine), [[mine[v] for v in a.values] for a in stage.aggregates]

        traced = client.trace(np.int32(0))
        output_shapes, value_shapes = traced.out_info
        group = _group_size(client, traced.jaxpr.jaxpr, layout)

        def step(index: Any, carry: Any) -> Any:
            buffers, partial = carry
            first = index * np.int32(group)
            if group == 1:
                outputs, values = client(first)
                partial = [
                    a.add(state, x, env, tracer)
                    for a, state, x in zip(stage.aggregates, partial, values)
                ]
            else:
                # The last group is filled up with copies of its last client, which don't count.
                members = jnp.minimum(first + np.arange(group, dtype=np.int32), count - 1)
                outputs, values = jax.vmap(client)(members)
                outputs = jax.tree.map(lambda x: lax.collapse(x, 0, 2), outputs)
                counted = jnp.minimum(count - first, group)
                partial = [
                    a.add_group(state, x, counted, env, tracer)
                    for a, state, x in zip(stage.aggregates, partial, values)
                ]
            write = lambda buffer, x: rows.put(buffer, x, index * np.int32(len(x)))  # noqa: E731
            return jax.tree.map(write, buffers, outputs), partial

        buffers = jax.tree.map(
            lambda x: jnp.zeros((layout.capacity * x.shape[0], *x.shape[1:]), x.dtype),
            output_shapes,
        )
        partial = [a.start(shapes, env) for a, shapes in zip(stage.aggregates, value_shapes)]
        groups = count if group == 1 else lax.div(count + np.int32(group - 1), np.int32(group))
        buffers, partial = graph.repeat(groups, step, (buffers, partial), tracer)
        return buffers, partial, np.int32(group)


def _group_size(client: Callable[[Any], Any], jaxpr: core.Jaxpr, layout: Layout) -> int:
    group = layout.max_group
    if group > 1 and layout.group_bytes is not None:
        fitting = max(layout.group_bytes // max(_working_bytes(jaxpr), 1), 1)
        group = min(group, 1 << (fitting.bit_length() - 1))
    if group > 1:
        try:
            jax.eval_shape(jax.vmap(client), jax.ShapeDtypeStruct((group,), np.int32))
        except NotImplementedError as error:
            _log.debug("Running clients in a loop: %s", error)
            return 1
    return group


def _working_bytes(jaxpr: core.Jaxpr) -> int:
    """An upper bound on one client's memory: as if XLA fused nothing and reused no buffer."""
    avals: list[Any] = [var.aval for equation in jaxpr.eqns for var in equation.outvars]
    own = sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)
    return own + sum(map(_working_bytes, core.subjaxprs(jaxpr)))
