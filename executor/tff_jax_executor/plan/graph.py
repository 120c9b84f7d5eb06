"""The flat dataflow graph of a program, and the JAX code for each of its operations.

A variable is one tensor or one sequence. Structs, placements and lambdas are gone by this point.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tff_jax_executor.modules import groups
from tff_jax_executor.modules.groups import Active, Tensors
from tff_jax_executor.plan import rows
from tff_jax_executor.plan.rows import Rows
from tff_jax_executor.values import arithmetic
from tff_jax_proto import structs
from tff_jax_proto.module import Module


class Unfusable(Exception):
    """The program has no form as XLA loops, and runs on the reference engine. Says why."""


@dataclasses.dataclass(eq=False)
class Var:
    type_signature: fl.TensorType | fl.SequenceType
    # A sequence that the program makes is as long as this input, or has this fixed length.
    length: "Var | int | None" = None
    name: str = ""  # Of an aggregate's result, in the struct that is aggregated.


Vars = Any  # Nested tuples of variables, which stand for a struct.
Env = dict[Var, Any]


def variables(type_spec: fl.Type) -> list[Var]:
    return [Var(leaf) for leaf in structs.leaf_types(type_spec)]


class Tracer(NamedTuple):
    """What differs between one trace of the graph and another."""

    call_module: Callable[[Module, Sequence[Any], Active], Tensors]
    active: Active = None  # Whether this client's result counts, where clients are vectorized.
    ragged: bool = False  # Whether the sequences of vectorized clients differ in length.
    transposed: frozenset[tuple[int, ...]] = frozenset()  # The matrices that loops hold so.
    has_secret_noise: bool = False


@dataclasses.dataclass(eq=False)
class Op:
    label: str
    inputs: list[Var]  # With the variables that its bodies capture.
    outputs: list[Var]

    def trace(self, env: Env, tracer: Tracer) -> Sequence[Any]:
        raise NotImplementedError


def trace(ops: Sequence[Op], env: Env, tracer: Tracer) -> None:
    for op in ops:
        env.update(zip(op.outputs, op.trace(env, tracer)))


@dataclasses.dataclass(eq=False)
class Body:
    parameters: list[Var]
    ops: list[Op]
    results: list[Var]

    def captures(self) -> list[Var]:
        own = {*self.parameters, *(var for op in self.ops for var in op.outputs)}
        used = [*(var for op in self.ops for var in op.inputs), *self.results]
        return list(dict.fromkeys(var for var in used if var not in own))

    def call(self, arguments: Sequence[Any], outer: Env, tracer: Tracer) -> Tensors:
        env = {var: outer[var] for var in self.captures()} | dict(zip(self.parameters, arguments))
        trace(self.ops, env, tracer)
        return [env[var] for var in self.results]

    def step(self, state: Tensors, extra: Sequence[Any], outer: Env, tracer: Tracer) -> Tensors:
        """Calls the body of a loop, whose state XLA needs to keep its shapes."""
        new = self.call([*state, *extra], outer, tracer)
        if [x.shape for x in new] != [x.shape for x in state]:
            raise Unfusable("the state of a reduction changes shape")
        return new


@dataclasses.dataclass(eq=False)
class Apply(Op):
    """Arithmetic of our own, from a list of tensors to another."""

    function: Callable[[Tensors], Sequence[Any]]

    def trace(self, env: Env, tracer: Tracer) -> Sequence[Any]:
        return self.function([env[var] for var in self.inputs])


@dataclasses.dataclass(eq=False)
class Call(Op):
    module: Module

    def trace(self, env: Env, tracer: Tracer) -> Sequence[Any]:
        return tracer.call_module(self.module, [env[var] for var in self.inputs], tracer.active)


def modules(ops: Sequence[Op]) -> Iterator[Module]:
    for op in ops:
        if isinstance(op, Call):
            yield op.module
        elif isinstance(op, Reduce | Map):
            yield from modules(op.body.ops)
        elif isinstance(op, CustomAggregate):
            yield from modules(op.accumulate.ops)


def repeat(count: Any, body: Callable[[Any, Any], Any], state: Any, tracer: Tracer) -> Any:
    """`lax.fori_loop` with an int32 index. A `count` known while tracing keeps it reversible."""
    flipped = jax.tree.map(lambda x: x.shape in tracer.transposed, state)

    def hold(state: Any) -> Any:  # Without the added axis, XLA would undo the transposition.
        flip = lambda x: lax.reshape(x, x.shape[::-1], (1, 0))[None]  # noqa: E731
        return jax.tree.map(lambda x, yes: flip(x) if yes else x, state, flipped)

    def release(held: Any) -> Any:
        return jax.tree.map(lambda x, yes: x[0].T if yes else x, held, flipped)

    def step(index: Array, held: Any) -> Any:
        return hold(body(lax.convert_element_type(index, np.int32), release(held)))

    count = np.int32(count) if isinstance(count, int) else count
    return release(lax.fori_loop(np.int32(0), count, step, hold(state)))


Step = Callable[[Tensors, Any, Tensors, Tracer], Tensors]  # (state, index, element, tracer).


def _loop(sequence: Rows, step: Step, state: Tensors, tracer: Tracer) -> Tensors:
    """Folds `step` over `sequence`.

    A group takes as many steps as its longest sequence has. A client that has finished is no
    longer active, and sees its last element again; `step` must leave its state as it is.
    """
    if sequence.is_empty:
        return state

    def body(index: Array, state: Tensors) -> Tensors:
        active = tracer.active
        if tracer.ragged:
            active = active & (index < sequence.length)
            index = lax.max(lax.min(index, sequence.length - np.int32(1)), np.int32(0))

        def at_element(element: Tensors, active: Active) -> Tensors:
            return step(state, index, element, tracer._replace(active=active))

        return sequence.read(index, at_element, state, active)

    count = sequence.length
    if tracer.active is not None and not isinstance(count, int):
        count = groups.largest(jnp.where(tracer.active, count, np.int32(0)))
    return repeat(count, body, state, tracer)


@dataclasses.dataclass(eq=False)
class Reduce(Op):
    sequence: Var
    initial: list[Var]
    body: Body

    def trace(self, env: Env, tracer: Tracer) -> Sequence[Any]:
        def step(old: Tensors, _: Any, element: Tensors, tracer: Tracer) -> Tensors:
            new = self.body.step(old, element, env, tracer)
            if not tracer.ragged or tracer.active is None:
                return new
            counts = lax.optimization_barrier(tracer.active)  # As in `gpu_rewrites`, to fuse.
            return [lax.select(counts, *pair) for pair in zip(new, old)]

        initial = [env[var] for var in self.initial]
        if tracer.active is not None:
            # Or XLA keeps a second copy of a shared start for each client.
            initial = lax.optimization_barrier(initial)
        return _loop(env[self.sequence], step, initial, tracer)


@dataclasses.dataclass(eq=False)
class Map(Op):
    """A mapped sequence that the program returns. One that is only reduced is never written."""

    sequence: Var
    body: Body

    def trace(self, env: Env, tracer: Tracer) -> Sequence[Any]:
        if len(env[self.sequence].packed.parts) > 1:
            raise Unfusable("it returns a sequence_map over elements of different shapes")
        return [Unwritten(env[self.sequence], self.body, env)]


class Unwritten(NamedTuple):
    """A sequence that a stage gives out. All its clients write their rows to the same arrays."""

    source: Rows
    body: Body | None = None  # Maps the source's elements, in `env`.
    env: Env | None = None

    def _mapped(self, element: Tensors, tracer: Tracer) -> Tensors:
        return element if self.body is None else self.body.call(element, self.env or {}, tracer)

    def example(self, tracer: Tracer) -> Tensors:
        """An element, to learn its shapes from."""
        if self.source.is_empty and self.body is not None:
            return [arithmetic.zeros(var.type_signature) for var in self.body.results]
        return self._mapped(self.source.first(), tracer)

    def write(self, arrays: Tensors, start: Array | np.int32, tracer: Tracer) -> Tensors:
        """`arrays`, with the elements in the rows from `start` on."""

        def step(arrays: Tensors, index: Array, element: Tensors, tracer: Tracer) -> Tensors:
            pairs = zip(arrays, self._mapped(element, tracer))
            if tracer.active is None:
                return [rows.put(array, x[None], start + index) for array, x in pairs]
            row = jnp.where(tracer.active, start + index, np.iinfo(np.int32).max)
            return [rows.put_shared(array, x, row) for array, x in pairs]

        return _loop(self.source, step, arrays, tracer)


@dataclasses.dataclass(eq=False)
class Aggregate(Op):
    """Combines the `values` of every client. Its state is a list of tensors, like its outputs."""

    values: list[Var]

    def start(self, values: Sequence[Any], env: Env) -> Tensors:
        """The state before any client, given the shapes of one client's values."""
        raise NotImplementedError

    def of_no_clients(self, env: Env) -> Tensors:
        return self.start((), env)

    def add(self, state: Tensors, values: Tensors, env: Env, tracer: Tracer) -> Tensors:
        raise NotImplementedError

    def add_group(
        self, state: Tensors, values: Tensors, count: Any, env: Env, tracer: Tracer
    ) -> Tensors:
        """Adds the first `count` of several clients, whose values are stacked."""

        def add(index: Array, state: Tensors) -> Tensors:
            return self.add(state, [rows.pick(x, index) for x in values], env, tracer)

        loop = functools.partial(lax.fori_loop, np.int32(0), count, add, state)
        return groups.marked_as_looped(f"the fold of {self.label}", loop)

    def merge(self, a: Tensors, b: Tensors, env: Env, tracer: Tracer) -> Tensors:
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class CustomAggregate(Aggregate):
    zero: list[Var]
    accumulate: Body
    combine: Body

    def start(self, values: Sequence[Any], env: Env) -> Tensors:
        return [env[var] for var in self.zero]

    def add(self, state: Tensors, values: Tensors, env: Env, tracer: Tracer) -> Tensors:
        return self.accumulate.step(state, values, env, tracer)

    def merge(self, a: Tensors, b: Tensors, env: Env, tracer: Tracer) -> Tensors:
        return self.combine.call([*a, *b], env, tracer)


@dataclasses.dataclass(eq=False)
class ModularSum(CustomAggregate):
    moduli: Sequence[Var]  # One for each of the values, which are residues.


@dataclasses.dataclass(eq=False)
class Fold(Aggregate):
    """An elementwise sum, minimum or maximum."""

    ufunc: Any  # `jnp.add`, `jnp.minimum` or `jnp.maximum`.

    def _identity(self, shape: Any, dtype: np.dtype, finite: bool = False) -> Any:
        if self.ufunc is jnp.add:
            return jnp.zeros(shape, dtype)
        largest = self.ufunc is jnp.minimum
        return jnp.full(shape, arithmetic.extreme(dtype, largest=largest, finite=finite))

    def start(self, values: Sequence[Any], env: Env) -> Tensors:
        return [self._identity(x.shape, x.dtype) for x in values]

    def of_no_clients(self, env: Env) -> Tensors:
        zeros = [arithmetic.zeros(var.type_signature) for var in self.values]
        return [self._identity(x.shape, x.dtype, finite=True) for x in zeros]

    def add(self, state: Tensors, values: Tensors, env: Env, tracer: Tracer) -> Tensors:
        for a, b in zip(state, values):
            arithmetic.require_same_shape(a, b)
        return list(map(self.ufunc, state, values))

    merge = add  # type: ignore[assignment]

    def add_group(
        self, state: Tensors, values: Tensors, count: Any, env: Env, tracer: Tracer
    ) -> Tensors:
        def reduce(x: Array) -> Any:
            counted = lax.broadcasted_iota(np.int32, x.shape, 0) < count
            kept = lax.select(counted, x, self._identity(x.shape, x.dtype))
            return self.ufunc.reduce(kept, axis=0).astype(x.dtype)

        return self.add(state, list(map(reduce, values)), env, tracer)
