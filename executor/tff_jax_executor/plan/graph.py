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
    """The program can't be compiled to XLA loops, so it runs on the reference engine.

    The message gives the reason, as a clause that can follow "because".
    """


@dataclasses.dataclass(eq=False)
class Var:
    """One tensor or one sequence in the graph. Variables are compared by identity."""

    type_signature: fl.TensorType | fl.SequenceType
    # Only for a sequence that the program makes: the input that it is as long as, or its length.
    length: "Var | int | None" = None
    name: str = ""  # Only for an aggregate's result: its name in the struct that is aggregated.


Vars = Any  # Nested tuples of variables, which stand for a struct.
Env = dict[Var, Any]  # The traced value of each variable so far.


def variables(type_spec: fl.Type) -> list[Var]:
    """Returns a new variable for each leaf of `type_spec`."""
    return [Var(leaf) for leaf in structs.leaf_types(type_spec)]


class TraceContext(NamedTuple):
    """The settings that differ between one trace of the graph and another."""

    call_module: Callable[[Module, Sequence[Any], Active], Tensors]
    active: Active = None  # Whether this client's result counts, where clients are vectorized.
    ragged: bool = False  # Whether the sequences of vectorized clients differ in length.
    # The shapes of the matrices that a loop's state holds transposed. See `modules.updates`.
    transposed: frozenset[tuple[int, ...]] = frozenset()
    has_secret_noise: bool = False  # See `noise`.


@dataclasses.dataclass(eq=False)
class Op:
    """Base class of the graph's operations."""

    label: str  # Its name in `explain` and `profile`.
    inputs: list[Var]  # These include the variables that its bodies capture.
    outputs: list[Var]

    def trace(self, env: Env, context: TraceContext) -> Sequence[Any]:
        """Computes the values of its outputs with JAX, from those of its inputs in `env`."""
        raise NotImplementedError


def trace(ops: Sequence[Op], env: Env, context: TraceContext) -> None:
    """Traces `ops` in order, and adds their outputs to `env`."""
    for op in ops:
        env.update(zip(op.outputs, op.trace(env, context)))


@dataclasses.dataclass(eq=False)
class Body:
    """A function inside an operation, such as a reduction's step, as a graph of its own."""

    parameters: list[Var]
    ops: list[Op]
    results: list[Var]

    def captures(self) -> list[Var]:
        """Returns the variables that it reads from outside."""
        own = {*self.parameters, *(var for op in self.ops for var in op.outputs)}
        used = [*(var for op in self.ops for var in op.inputs), *self.results]
        return list(dict.fromkeys(var for var in used if var not in own))

    def call(self, arguments: Sequence[Any], outer: Env, context: TraceContext) -> Tensors:
        """Traces it on `arguments`. `outer` has the values of its captures."""
        env = {var: outer[var] for var in self.captures()} | dict(zip(self.parameters, arguments))
        trace(self.ops, env, context)
        return [env[var] for var in self.results]

    def step(
        self, state: Tensors, extra: Sequence[Any], outer: Env, context: TraceContext
    ) -> Tensors:
        """Calls it as the body of a loop, and checks that the state keeps its shapes for XLA."""
        new = self.call([*state, *extra], outer, context)
        if [x.shape for x in new] != [x.shape for x in state]:
            raise Unfusable("the state of a reduction changes shape")
        return new


@dataclasses.dataclass(eq=False)
class Apply(Op):
    """Applies a function of the executor's own, from a list of tensors to another."""

    function: Callable[[Tensors], Sequence[Any]]

    def trace(self, env: Env, context: TraceContext) -> Sequence[Any]:
        return self.function([env[var] for var in self.inputs])


@dataclasses.dataclass(eq=False)
class Call(Op):
    """Calls a stored StableHLO module."""

    module: Module

    def trace(self, env: Env, context: TraceContext) -> Sequence[Any]:
        return context.call_module(self.module, [env[var] for var in self.inputs], context.active)


def modules(ops: Sequence[Op]) -> Iterator[Module]:
    """Yields the modules that `ops` call, with those in the bodies that run for each client."""
    for op in ops:
        if isinstance(op, Call):
            yield op.module
        elif isinstance(op, Reduce | Map):
            yield from modules(op.body.ops)
        elif isinstance(op, CustomAggregate):
            yield from modules(op.accumulate.ops)


def repeat(count: Any, body: Callable[[Any, Any], Any], state: Any, context: TraceContext) -> Any:
    """Runs `lax.fori_loop` with an int32 index, holding some matrices of the state transposed.

    JAX can differentiate the loop if `count` is known while tracing.
    """
    is_transposed = jax.tree.map(lambda x: x.shape in context.transposed, state)

    def transpose(x: Array) -> Array:
        # Without the added axis, XLA would undo the transposition.
        return lax.reshape(x, x.shape[::-1], (1, 0))[None]

    def to_carry(state: Any) -> Any:
        return jax.tree.map(lambda x, flag: transpose(x) if flag else x, state, is_transposed)

    def from_carry(carry: Any) -> Any:
        return jax.tree.map(lambda x, flag: x[0].T if flag else x, carry, is_transposed)

    def step(index: Array, carry: Any) -> Any:
        return to_carry(body(lax.convert_element_type(index, np.int32), from_carry(carry)))

    if isinstance(count, int):
        count = np.int32(count)
    return from_carry(lax.fori_loop(np.int32(0), count, step, to_carry(state)))


# Takes the state, an element's index, that element and the context, and returns the next state.
Step = Callable[[Tensors, Any, Tensors, TraceContext], Tensors]


def _loop(sequence: Rows, step: Step, state: Tensors, context: TraceContext) -> Tensors:
    """Folds `step` over `sequence`.

    A group takes as many steps as its longest sequence has. A client that has finished is no
    longer active, and sees its last element again; `step` must leave its state as it is.
    """
    if sequence.is_empty:
        return state

    def body(index: Array, state: Tensors) -> Tensors:
        active = context.active
        if context.ragged:
            active = active & (index < sequence.length)
            index = lax.max(lax.min(index, sequence.length - np.int32(1)), np.int32(0))

        def at_element(element: Tensors, active: Active) -> Tensors:
            return step(state, index, element, context._replace(active=active))

        return sequence.read(index, at_element, state, active)

    count = sequence.length
    if context.active is not None and not isinstance(count, int):
        count = groups.largest(jnp.where(context.active, count, np.int32(0)))
    return repeat(count, body, state, context)


@dataclasses.dataclass(eq=False)
class Reduce(Op):
    """Folds `body` over a sequence, as `sequence_reduce` does."""

    sequence: Var
    initial: list[Var]
    body: Body

    def trace(self, env: Env, context: TraceContext) -> Sequence[Any]:
        def step(old: Tensors, _: Any, element: Tensors, context: TraceContext) -> Tensors:
            new = self.body.step(old, element, env, context)
            if not context.ragged or context.active is None:
                return new
            # A client that has finished keeps its state. As in `gpu_rewrites`, the barrier lets
            # XLA fuse the select into the update.
            active = lax.optimization_barrier(context.active)
            return [lax.select(active, after, before) for after, before in zip(new, old)]

        initial = [env[var] for var in self.initial]
        if context.active is not None:
            # Without this, XLA keeps a second copy of a shared initial state for each client.
            initial = lax.optimization_barrier(initial)
        return _loop(env[self.sequence], step, initial, context)


@dataclasses.dataclass(eq=False)
class Map(Op):
    """Maps `body` over a sequence that the program returns.

    A mapped sequence that is only reduced needs no operation: see `builder.Mapped`.
    """

    sequence: Var
    body: Body

    def trace(self, env: Env, context: TraceContext) -> Sequence[Any]:
        if len(env[self.sequence].packed.parts) > 1:
            raise Unfusable("it returns a sequence_map over elements of different shapes")
        return [LazySequence(env[self.sequence], self.body, env)]


class LazySequence(NamedTuple):
    """A sequence that a stage outputs, whose elements are computed only as they are written.

    All the clients of a chunk write their rows to the same arrays.
    """

    source: Rows
    body: Body | None = None  # The function to map over the source's elements, if there is one.
    env: Env | None = None  # The values of the body's captures.

    def _mapped(self, element: Tensors, context: TraceContext) -> Tensors:
        return element if self.body is None else self.body.call(element, self.env or {}, context)

    def example(self, context: TraceContext) -> Tensors:
        """Returns an element, from which to learn the shapes of all."""
        if self.source.is_empty and self.body is not None:
            return [arithmetic.zeros(var.type_signature) for var in self.body.results]
        return self._mapped(self.source.first(), context)

    def write(self, arrays: Tensors, start: Array | np.int32, context: TraceContext) -> Tensors:
        """Returns `arrays` with the elements written in the rows from `start` on."""

        def step(arrays: Tensors, index: Array, element: Tensors, context: TraceContext) -> Tensors:
            pairs = zip(arrays, self._mapped(element, context))
            if context.active is None:
                return [rows.put(array, x[None], start + index) for array, x in pairs]
            # A client that isn't active writes past the end, which changes nothing.
            row = jnp.where(context.active, start + index, np.iinfo(np.int32).max)
            return [rows.put_shared(array, x, row) for array, x in pairs]

        return _loop(self.source, step, arrays, context)


@dataclasses.dataclass(eq=False)
class Aggregate(Op):
    """Base class of operations that combine the `values` of every client.

    Its state is a list of tensors, like its outputs. A client stage adds a chunk's clients to one
    state, and the next server stage merges those states.
    """

    values: list[Var]

    def start(self, values: Sequence[Any], env: Env) -> Tensors:
        """Returns the state before any client, given the shapes of one client's values."""
        raise NotImplementedError

    def of_no_clients(self, env: Env) -> Tensors:
        """Returns the result for an empty cohort."""
        return self.start((), env)

    def add(self, state: Tensors, values: Tensors, env: Env, context: TraceContext) -> Tensors:
        """Adds one client's values to `state`."""
        raise NotImplementedError

    def add_group(
        self, state: Tensors, values: Tensors, count: Any, env: Env, context: TraceContext
    ) -> Tensors:
        """Adds the first `count` of several clients, whose values are stacked."""

        def add(index: Array, state: Tensors) -> Tensors:
            return self.add(state, [rows.pick(x, index) for x in values], env, context)

        loop = functools.partial(lax.fori_loop, np.int32(0), count, add, state)
        return groups.marked_as_looped(f"the fold of {self.label}", loop)

    def merge(self, a: Tensors, b: Tensors, env: Env, context: TraceContext) -> Tensors:
        """Combines the states of two sets of clients."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class CustomAggregate(Aggregate):
    """A `federated_aggregate`, with the program's own functions to accumulate and to merge."""

    zero: list[Var]
    accumulate: Body
    combine: Body

    def start(self, values: Sequence[Any], env: Env) -> Tensors:
        return [env[var] for var in self.zero]

    def add(self, state: Tensors, values: Tensors, env: Env, context: TraceContext) -> Tensors:
        return self.accumulate.step(state, values, env, context)

    def merge(self, a: Tensors, b: Tensors, env: Env, context: TraceContext) -> Tensors:
        return self.combine.call([*a, *b], env, context)


@dataclasses.dataclass(eq=False)
class ModularSum(CustomAggregate):
    """A `federated_secure_modular_sum`. It keeps its moduli, which real sites need for masking."""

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

    def add(self, state: Tensors, values: Tensors, env: Env, context: TraceContext) -> Tensors:
        for a, b in zip(state, values):
            arithmetic.require_same_shape(a, b)
        return list(map(self.ufunc, state, values))

    merge = add  # type: ignore[assignment]

    def add_group(
        self, state: Tensors, values: Tensors, count: Any, env: Env, context: TraceContext
    ) -> Tensors:
        def reduce(x: Array) -> Any:
            counted = lax.broadcasted_iota(np.int32, x.shape, 0) < count  # The rest are padding.
            kept = lax.select(counted, x, self._identity(x.shape, x.dtype))
            return self.ufunc.reduce(kept, axis=0).astype(x.dtype)

        return self.add(state, list(map(reduce, values)), env, context)
