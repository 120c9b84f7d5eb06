"""Builds a graph, one operation at a time. `planner` calls it for each intrinsic."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import federated_language as fl
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.modules.groups import Tensors
from tff_jax_executor.plan import graph, noise
from tff_jax_executor.plan.graph import Body, Op, Unfusable, Var, Vars, variables
from tff_jax_executor.plan.interpreter import Interpreter, Rule
from tff_jax_executor.values import arithmetic
from tff_jax_proto import structs
from tff_jax_proto.local import LocalComputation

INT32 = fl.TensorType(np.int32)
# Real sites recognize these two kinds of fold by their labels.
CHECK = "check"
SECURE_SUM = "secure_sum"


@dataclasses.dataclass
class Graph:
    """A whole program, as a list of operations on variables."""

    parameter: Vars
    per_client: list[Var]  # The parameter's variables that differ by client, and `client_index`.
    client_index: Var  # Each client's index in the cohort, which the engine supplies.
    constants: dict[Var, Any]
    ops: list[Op]
    checks: list[tuple[str, Var]]  # Each check's name, and the first client that fails it.
    result: Vars


class Mapped(NamedTuple):
    """A mapped sequence, whose function will be applied inside whichever loop reads it."""

    source: Var
    function: Callable[[Vars], Vars]

    @classmethod
    def of(cls, sequence: "Var | Mapped") -> "Mapped":
        """Treats a plain sequence as one that is mapped by the identity."""
        return sequence if isinstance(sequence, Mapped) else cls(sequence, lambda x: x)


def with_dtype(var: Var, dtype: np.dtype) -> Var:
    """Returns a new variable with the shape of `var`."""
    return Var(fl.TensorType(dtype, var.type_signature.shape))


def tensors_of(value: Vars, role: str) -> list[Var]:
    """Returns the variables of `value`, and refuses those that XLA can't hold.

    `role` names the value in that refusal.
    """
    leaves = structs.flatten(value)
    for leaf in leaves:
        type_spec = getattr(leaf, "type_signature", None)
        if not isinstance(type_spec, fl.TensorType) or structs.is_string(type_spec):
            raise Unfusable(f"{role} holds a string, a sequence or a function")
    return leaves


class Builder(Interpreter):
    """Interprets building blocks on variables, and records the operations in `ops`."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        super().__init__(rules)
        self.ops: list[Op] = []
        self.constants: dict[Var, Any] = {}
        self.checks: list[tuple[str, Var]] = []
        self.client_index = Var(INT32)
        self.per_client = [self.client_index]
        self._depth = 0  # The number of bodies that are being built, one inside another.

    def parameter(self, type_spec: fl.Type) -> Vars:
        """Makes the variables of the program's parameter."""
        member = structs.member(type_spec)
        if isinstance(member, fl.StructType):
            value: Vars = tuple(map(self.parameter, member))
        elif isinstance(member, fl.TensorType | fl.SequenceType):
            value = Var(member)
        else:
            raise Unfusable("it takes a function or a placement")
        if structs.is_per_client(type_spec):
            self.per_client += structs.flatten(value)
        return value

    def result(self, value: Vars, type_spec: fl.Type) -> Vars:
        """Returns the variables of the program's result, and emits its mapped sequences."""
        type_spec = structs.member(type_spec)
        if isinstance(type_spec, fl.StructType):
            return tuple(map(self.result, value, type_spec))
        if isinstance(value, Var):
            return value
        if not isinstance(value, Mapped):
            raise Unfusable("it returns a function or a placement")
        source = value.source
        body = self.body([source.type_signature.element], value.function, "a mapped sequence")
        output = Var(type_spec, source if source.length is None else source.length)
        op = graph.Map("sequence_map", [source, *body.captures()], [output], source, body)
        return self.emit(op)[0]

    def constant(self, value: Any, type_spec: fl.TensorType) -> Var:
        var = Var(type_spec)
        self.constants[var] = value
        return var

    def emit(self, op: Op) -> list[Var]:
        """Appends `op` to the graph, and returns its outputs."""
        if self._depth and isinstance(op, graph.Aggregate):
            raise Unfusable("it aggregates inside a loop")
        self.ops.append(op)
        return op.outputs

    def apply(
        self, label: str, function: Callable[..., Any], outputs: list[Var], *inputs: Sequence[Var]
    ) -> list[Var]:
        """Emits one operation that applies `function` leaf by leaf.

        Output `i` is `function(inputs[0][i], inputs[1][i], ..., dtype)`, with that output's dtype.
        """

        def each(tensors: Tensors) -> Tensors:
            return [
                function(*tensors[i :: len(outputs)], output.type_signature.dtype)
                for i, output in enumerate(outputs)
            ]

        flat_inputs = [var for group in inputs for var in group]
        return self.emit(graph.Apply(label, flat_inputs, outputs, each))

    def cast(self, values: list[Var], dtypes: Sequence[np.dtype]) -> list[Var]:
        """Casts `values` to `dtypes`. It emits nothing if they all have those already."""
        if [var.type_signature.dtype for var in values] == list(dtypes):
            return values
        outputs = list(map(with_dtype, values, dtypes))
        return self.apply("cast", lambda x, dtype: x.astype(dtype), outputs, values)

    def body(self, types: Sequence[fl.Type], function: Callable[..., Any], role: str) -> Body:
        """Calls `function` on new variables of these types, and returns its graph."""
        parameters = [variables(type_spec) for type_spec in types]
        outer_ops = self.ops
        self.ops = []
        self._depth += 1
        results = tensors_of(function(*map(structs.unflatten, types, parameters)), role)
        self._depth -= 1
        body = Body([var for group in parameters for var in group], self.ops, results)
        self.ops = outer_ops
        return body

    def call_local(self, computation: LocalComputation, argument: Vars) -> Vars:
        def emit(module: Any, inputs: list[Var]) -> list[Var]:
            outputs = [Var(fl.TensorType(*tensor)) for tensor in module.results]
            return self.emit(graph.Call("xla", inputs, outputs, module))

        result = computation.call(emit, argument)
        if op := noise.recognized(computation.type_signature, argument, result):
            return structs.unflatten(computation.type_signature.result, self.emit(op))
        return result

    def reduce(
        self, sequence: Var | Mapped, zero: Vars, op: Callable[[Vars], Vars], state_type: fl.Type
    ) -> Vars:
        """Emits a loop that folds `op` over `sequence`, and returns its final state."""
        source, function = Mapped.of(sequence)
        role = "the state of a sequence_reduce"
        initial = tensors_of(zero, role)
        types = [state_type, source.type_signature.element]
        body = self.body(types, lambda state, element: op((state, function(element))), role)
        inputs = [source, *initial, *body.captures()]
        outputs = variables(state_type)
        self.emit(graph.Reduce("sequence_reduce", inputs, outputs, source, initial, body))
        return structs.unflatten(state_type, outputs)

    def fold(self, label: str, ufunc: Any, values: list[Var], names: list[str]) -> list[Var]:
        """Emits an elementwise sum, minimum or maximum over the clients."""
        outputs = [Var(var.type_signature, name=name) for var, name in zip(values, names)]
        return self.emit(graph.Fold(label, values, outputs, values, ufunc))

    def aggregate(
        self,
        values: list[Var],
        zero: list[Var],
        accumulate: Body,
        merge: Body,
        names: list[str],
        moduli: Sequence[Var] = (),
    ) -> list[Var]:
        """Emits an aggregate with functions of its own. With `moduli`, it is a modular sum."""
        inputs = [*values, *zero, *accumulate.captures(), *merge.captures()]
        outputs = [Var(var.type_signature, name=n) for var, n in zip(accumulate.results, names)]
        fields: dict[str, Any] = {
            "inputs": inputs,
            "outputs": outputs,
            "values": values,
            "zero": zero,
            "accumulate": accumulate,
            "combine": merge,
        }
        if moduli:
            return self.emit(graph.ModularSum("modular_sum", moduli=moduli, **fields))
        return self.emit(graph.CustomAggregate("aggregate", **fields))

    def check(self, uri: str, value: Vars, bounds: Vars, member: fl.Type) -> None:
        """Emits the intrinsic's check of each client's `value` against `bounds`.

        Compiled code can't raise, so it finds the first client that fails, for the engine to name.
        """
        values = structs.flatten(value)
        limits = structs.flatten(bounds)
        count = len(values)

        def offender(tensors: Tensors) -> Tensors:
            client, *rest = tensors
            return [arithmetic.first_offender(uri, client, rest[:count], rest[count:])]

        inputs = [self.client_index, *values, *limits]
        offenders = self.emit(graph.Apply("check", inputs, [Var(INT32)], offender))
        (first,) = self.fold(CHECK, jnp.minimum, offenders, [uri])
        self.checks.append((arithmetic.check_name(uri, member), first))
