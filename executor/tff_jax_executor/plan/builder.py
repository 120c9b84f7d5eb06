"""Adds operations to a graph."""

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
CHECK, SECURE_SUM = "check", "secure_sum"  # The labels of folds that real sites treat apart.


@dataclasses.dataclass
class Graph:
    parameter: Vars
    per_client: list[Var]  # Those of the parameter that differ by client, and `client_index`.
    client_index: Var
    constants: dict[Var, Any]
    ops: list[Op]
    checks: list[tuple[str, Var]]  # An intrinsic, and the first client that fails its check.
    result: Vars


class Mapped(NamedTuple):
    """A sequence whose function is applied in whichever loop comes to read it."""

    source: Var
    function: Callable[[Vars], Vars]

    @classmethod
    def of(cls, sequence: "Var | Mapped") -> "Mapped":
        return sequence if isinstance(sequence, Mapped) else cls(sequence, lambda x: x)


def like(var: Var, dtype: np.dtype) -> Var:
    return Var(fl.TensorType(dtype, var.type_signature.shape))


def tensors_of(value: Vars, role: str) -> list[Var]:
    """The variables of `value`, which must be ones that XLA can hold."""
    leaves = structs.flatten(value)
    for leaf in leaves:
        type_spec = getattr(leaf, "type_signature", None)
        if not isinstance(type_spec, fl.TensorType) or structs.is_string(type_spec):
            raise Unfusable(f"{role} holds a string, a sequence or a function")
    return leaves


class Builder(Interpreter):
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        super().__init__(rules)
        self.ops: list[Op] = []
        self.constants: dict[Var, Any] = {}
        self.checks: list[tuple[str, Var]] = []
        self.client_index = Var(INT32)
        self.per_client = [self.client_index]
        self._depth = 0

    def parameter(self, type_spec: fl.Type) -> Vars:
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
        if self._depth and isinstance(op, graph.Aggregate):
            raise Unfusable("it aggregates inside a loop")
        self.ops.append(op)
        return op.outputs

    def apply(
        self, label: str, function: Callable[..., Any], outputs: list[Var], *inputs: Sequence[Var]
    ) -> list[Var]:
        """Emits `function` for each of `outputs`, on the matching variable of every input."""

        def each(tensors: Tensors) -> Tensors:
            return [
                function(*tensors[i :: len(outputs)], output.type_signature.dtype)
                for i, output in enumerate(outputs)
            ]

        return self.emit(graph.Apply(label, [v for group in inputs for v in group], outputs, each))

    def cast(self, values: list[Var], dtypes: Sequence[np.dtype]) -> list[Var]:
        if [var.type_signature.dtype for var in values] == list(dtypes):
            return values
        outputs = list(map(like, values, dtypes))
        return self.apply("cast", lambda x, dtype: x.astype(dtype), outputs, values)

    def body(self, types: Sequence[fl.Type], function: Callable[..., Any], role: str) -> Body:
        """Plans `function` on new variables of the given types."""
        parameters = [variables(type_spec) for type_spec in types]
        outer, self.ops = self.ops, []
        self._depth += 1
        results = tensors_of(function(*map(structs.unflatten, types, parameters)), role)
        self._depth -= 1
        ops, self.ops = self.ops, outer
        return Body([var for group in parameters for var in group], ops, results)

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
        source, function = Mapped.of(sequence)
        role = "the state of a sequence_reduce"
        initial = tensors_of(zero, role)
        types = [state_type, source.type_signature.element]
        body = self.body(types, lambda state, element: op((state, function(element))), role)
        inputs, outputs = [source, *initial, *body.captures()], variables(state_type)
        self.emit(graph.Reduce("sequence_reduce", inputs, outputs, source, initial, body))
        return structs.unflatten(state_type, outputs)

    def fold(self, label: str, ufunc: Any, values: list[Var], names: list[str]) -> list[Var]:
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
        inputs = [*values, *zero, *accumulate.captures(), *merge.captures()]
        outputs = [Var(var.type_signature, name=n) for var, n in zip(accumulate.results, names)]
        parts = inputs, outputs, values, zero, accumulate, merge
        if moduli:
            return self.emit(graph.ModularSum("modular_sum", *parts, moduli))
        return self.emit(graph.CustomAggregate("aggregate", *parts))

    def check(self, uri: str, value: Vars, bounds: Vars, member: fl.Type) -> None:
        values, limits = structs.flatten(value), structs.flatten(bounds)

        def offender(tensors: Tensors) -> Tensors:
            (client, *rest), count = tensors, len(values)
            return [arithmetic.first_offender(uri, client, rest[:count], rest[count:])]

        inputs = [self.client_index, *values, *limits]
        offenders = self.emit(graph.Apply("check", inputs, [Var(INT32)], offender))
        (first,) = self.fold(CHECK, jnp.minimum, offenders, [uri])
        self.checks.append((arithmetic.check_name(uri, member), first))
