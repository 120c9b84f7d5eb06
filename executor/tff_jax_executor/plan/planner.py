"""Turns building blocks into a graph, by running them on variables instead of values.

Placement leaves no trace: a broadcast, a zip or a map just passes its variables on. What depends
on a per-client argument is per client, and everything else is computed once.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import federated_language as fl
import jax.numpy as jnp
import numpy as np

from tff_jax_executor.plan import graph
from tff_jax_executor.plan.builder import (
    INT32,
    SECURE_SUM,
    Builder,
    Graph,
    Mapped,
    like,
    tensors_of,
)
from tff_jax_executor.plan.graph import Unfusable, Var, Vars, variables
from tff_jax_executor.plan.interpreter import Rule
from tff_jax_executor.plan.rows import Rows
from tff_jax_executor.values import arithmetic
from tff_jax_proto import structs


def plan(function: fl.framework.ComputationBuildingBlock) -> Graph:
    builder = Builder(_RULES)
    type_spec = function.type_signature
    parameter = None if type_spec.parameter is None else builder.parameter(type_spec.parameter)
    result = builder.evaluate(function, ChainMap())(parameter)
    result = builder.result(result, type_spec.result)
    inputs = parameter, builder.per_client, builder.client_index, builder.constants
    return Graph(*inputs, builder.ops, builder.checks, result)


def _dtypes(type_spec: fl.Type) -> list[np.dtype]:
    return [leaf.dtype for leaf in structs.leaf_types(type_spec)]


def _wide_dtypes(type_spec: fl.Type) -> list[np.dtype]:
    return list(map(arithmetic.accumulator_dtype, _dtypes(type_spec)))


def _sum(p: Builder, value: Vars, member: fl.Type, label: str = "sum") -> Vars:
    values = p.cast(structs.flatten(value), _wide_dtypes(member))
    totals = p.fold(label, jnp.add, values, structs.leaf_names(member))
    return structs.unflatten(member, p.cast(totals, _dtypes(member)))


def _mean(p: Builder, value: Vars, weight: Var | None, member: fl.Type) -> Vars:
    dtypes = _wide_dtypes(member)
    values = p.cast(structs.flatten(value), dtypes)
    distinct = list(dict.fromkeys(dtypes))
    weights = p.cast([weight or p.constant(np.int32(1), INT32)] * len(distinct), distinct)
    if weight is not None:
        scales = [weights[distinct.index(dtype)] for dtype in dtypes]
        outputs = list(map(like, values, dtypes))
        values = p.apply("weigh", lambda x, scale, _: x * scale, outputs, values, scales)
    names = structs.leaf_names(member) + ["the mean's weight"] * len(weights)
    totals = p.fold("mean", jnp.add, values + weights, names)
    divisors = [totals[len(values) + distinct.index(dtype)] for dtype in dtypes]
    means = p.apply("divide", arithmetic.divide, variables(member), totals[: len(values)], divisors)
    return structs.unflatten(member, means)


def _extreme(label: str, ufunc: Any, p: Builder, value: Vars, type_spec: fl.FunctionType) -> Vars:
    member = type_spec.result.member
    found = p.fold(label, ufunc, structs.flatten(value), structs.leaf_names(member))
    return structs.unflatten(member, found)


def _aggregate(p: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    value, zero, accumulate, merge, report = argument
    member, state = type_spec.parameter[0].member, type_spec.parameter[2].result
    role = "a federated_aggregate"
    values, start = tensors_of(value, role), tensors_of(zero, role)
    add = p.body([state, member], lambda *pair: accumulate(pair), role)
    join = p.body([state, state], lambda *pair: merge(pair), role)
    totals = p.aggregate(values, start, add, join, structs.leaf_names(state))
    return report(structs.unflatten(state, totals))


def _secure_sum(uri: str, p: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    p.check(uri, argument[0], argument[1], type_spec.result.member)
    return _sum(p, argument[0], type_spec.result.member, SECURE_SUM)


def _modular_sum(p: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    p.check("federated_secure_modular_sum", argument[0], argument[1], type_spec.result.member)
    member, values = type_spec.result.member, structs.flatten(argument[0])
    moduli = arithmetic.spread(structs.flatten(argument[1]), values)
    residues = [
        like(x, arithmetic.residue_dtype(x.type_signature.dtype, m.type_signature.dtype))
        for x, m in zip(values, moduli)
    ]
    p.apply("residue", lambda x, m, _: arithmetic.residue(x, m), residues, values, moduli)
    state = fl.StructType([var.type_signature for var in residues])

    def add(a: Sequence[Var], b: Sequence[Var]) -> Vars:
        function = lambda x, y, m, _: arithmetic.add_residues(x, y, m)  # noqa: E731
        return tuple(p.apply("add", function, variables(state), a, b, moduli))

    body = p.body([state, state], add, "a modular sum")
    zero, names = list(_static_zeros(p, state)), structs.leaf_names(member)
    totals = p.aggregate(residues, zero, body, body, names, moduli)
    return structs.unflatten(member, p.cast(totals, _dtypes(member)))


def _static_zeros(p: Builder, type_spec: fl.Type) -> Vars:
    if not all(fl.array_shape_is_fully_defined(t.shape) for t in structs.leaf_types(type_spec)):
        raise Unfusable("a sequence_sum or a modular sum has tensors of unknown shape")
    return p.zeros(type_spec)


def _select(uri: str, p: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    keys, max_key, table, select = argument
    p.check(uri, keys, max_key, INT32)
    (count,) = type_spec.parameter[0].member.shape
    if count is None:
        raise Unfusable("a federated_select has an unknown number of keys")
    sequence = Var(fl.SequenceType(INT32), count)
    p.emit(graph.Apply("keys", [keys], [sequence], lambda part: [Rows.of(tuple(part), count)]))
    return Mapped(sequence, lambda key: select((table, key)))


def _sequence_map(p: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    outer, (source, inner) = argument[0], Mapped.of(argument[1])
    return Mapped(source, lambda element: outer(inner(element)))


def _sequence_sum(p: Builder, sequence: Vars, type_spec: fl.FunctionType) -> Vars:
    element = type_spec.result
    state = fl.StructType(arithmetic.widened(element))

    def add(pair: Vars) -> Vars:
        function = lambda total, x, _: total + arithmetic.widen(x)  # noqa: E731
        return tuple(p.apply("add", function, variables(state), *map(structs.flatten, pair)))

    totals = p.reduce(sequence, _static_zeros(p, state), add, state)
    return structs.unflatten(element, p.cast(list(totals), _dtypes(element)))


def _generic(label: str, function: Callable[[Any, Any, np.dtype], Any]) -> Rule:
    def apply(p: Builder, a: Vars, b: Vars, type_spec: fl.Type) -> Vars:
        type_spec = structs.member(type_spec)
        if isinstance(type_spec, fl.StructType):
            return tuple(map(partial(apply, p), a, b, type_spec))
        return p.apply(label, function, [Var(type_spec)], [a], [b])[0]

    return lambda p, pair, type_spec: apply(p, pair[0], pair[1], type_spec.result)


def _same(p: Builder, value: Vars, type_spec: fl.FunctionType) -> Vars:
    return value


def _call(p: Builder, argument: Vars, type_spec: fl.FunctionType) -> Vars:
    function, value = argument
    return function(value)


_RULES: dict[str, Rule] = {
    "federated_aggregate": _aggregate,
    "federated_apply": _call,
    "federated_broadcast": _same,
    "federated_eval_at_clients": lambda p, f, t: f(None),
    "federated_eval_at_server": lambda p, f, t: f(None),
    "federated_map": _call,
    "federated_map_all_equal": _call,
    "federated_max": partial(_extreme, "max", jnp.maximum),
    "federated_mean": lambda p, x, t: _mean(p, x, None, t.result.member),
    "federated_min": partial(_extreme, "min", jnp.minimum),
    "federated_secure_modular_sum": _modular_sum,
    "federated_secure_select": partial(_select, "federated_secure_select"),
    "federated_secure_sum": partial(_secure_sum, "federated_secure_sum"),
    "federated_secure_sum_bitwidth": partial(_secure_sum, "federated_secure_sum_bitwidth"),
    "federated_select": partial(_select, "federated_select"),
    "federated_sum": lambda p, x, t: _sum(p, x, t.result.member),
    "federated_value_at_clients": _same,
    "federated_value_at_server": _same,
    "federated_weighted_mean": lambda p, x, t: _mean(p, x[0], x[1], t.result.member),
    "federated_zip_at_clients": _same,
    "federated_zip_at_server": _same,
    "generic_divide": _generic("divide", arithmetic.divide),
    "generic_multiply": _generic("multiply", lambda a, b, _: a * b),
    "generic_plus": _generic("add", lambda a, b, _: a + b),
    "sequence_map": _sequence_map,
    "sequence_reduce": lambda p, x, t: p.reduce(x[0], x[1], x[2], t.result),
    "sequence_sum": _sequence_sum,
}
